//! `diff` and `each`.

use std::num::NonZero;

use anyhow::Result;
use forkling_engine::{ChangeKind, Diff, DiffOptions, EachOptions, FileChange, ProcessInfo, Trial};

use crate::duration::parse_ms;
use crate::output::{or_dash, print, print_json, printable, table_with};
use crate::progress;
use crate::session::Session;

const CELL: usize = 48;

#[derive(clap::Args)]
pub struct DiffArguments {
    #[arg(value_name = "A")]
    from: String,
    #[arg(value_name = "B")]
    to: String,
    /// Look only at these absolute paths, which is quicker [default: the whole disk]
    #[arg(value_name = "PATH")]
    paths: Vec<String>,
    /// Also show how text files changed
    #[arg(short, long)]
    patch: bool,
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct EachArguments {
    #[arg(value_name = "SB|CP")]
    source: String,
    /// A shell command; give one for each fork
    #[arg(long = "cmd", value_name = "CMD", required = true, allow_hyphen_values = true)]
    commands: Vec<String>,
    /// How many run at a time [default: the host's processors]
    #[arg(short = 'j', long, value_name = "N")]
    parallel: Option<NonZero<usize>>,
    /// Keep the fork of the first command that succeeds, in the order given, and give up on those after it
    #[arg(long)]
    keep_first: bool,
    /// Kill each command after this long
    #[arg(long, value_name = "DURATION", value_parser = parse_ms)]
    timeout: Option<u64>,
    /// Run as this name or uid [default: root]
    #[arg(short, long)]
    user: Option<String>,
    /// Run in this folder [default: the user's home]
    #[arg(short, long, value_name = "FOLDER")]
    workdir: Option<String>,
    /// Look for changed files only here, which is quicker; may be repeated [default: the whole disk]
    #[arg(long = "path", value_name = "PATH")]
    paths: Vec<String>,
    /// Do not look for changed files
    #[arg(long, conflicts_with = "paths")]
    no_diff: bool,
    /// With the whole output and every changed file
    #[arg(long)]
    json: bool,
}

pub fn diff(session: &Session, DiffArguments { from, to, paths, patch, json }: DiffArguments) -> Result<u8> {
    let client = session.client_for(&from)?;
    let mut options = DiffOptions::default();
    options.paths = paths;
    options.patches = patch;
    let diff = progress::during("comparing", || client.diff(&from, &to, &options))?;
    if json { print_json(&diff) } else { lines(&diff).into_iter().try_for_each(print).map(|()| 0) }
}

fn summary(FileChange { path, change, folder, .. }: &FileChange) -> String {
    let letter = match change {
        ChangeKind::Added => 'A',
        ChangeKind::Removed => 'D',
        _ => 'M',
    };
    format!("{letter} {}{}", printable(path), if *folder && path != "/" { "/" } else { "" })
}

pub fn lines(Diff { files, started, ended, .. }: &Diff) -> Vec<String> {
    let mut lines: Vec<_> = files.iter().map(summary).collect();
    for (verb, processes) in [("started", started), ("ended", ended)] {
        let line = |process: &ProcessInfo| format!("{verb} {} {}", process.pid, printable(&process.command));
        lines.extend(processes.iter().map(line));
    }
    // Tabs and the ends of lines stay, so that the patch still applies.
    let shown = |line: &str| {
        let (text, end) = line.strip_suffix('\r').map_or((line, ""), |text| (text, "\r"));
        Vec::from_iter(text.split('\t').map(printable)).join("\t") + end
    };
    let patches = files.iter().flat_map(|file| &file.patch);
    lines.extend(patches.flat_map(|patch| patch.split_terminator('\n')).map(shown));
    lines
}

pub fn each(session: &Session, arguments: EachArguments) -> Result<u8> {
    let client = session.client_for(&arguments.source)?;
    let mut diff = DiffOptions::default();
    diff.paths = arguments.paths;
    let mut options = EachOptions::default();
    options.commands = arguments.commands;
    options.parallel = arguments.parallel;
    options.keep_first = arguments.keep_first;
    options.timeout_ms = arguments.timeout;
    options.user = arguments.user;
    options.workdir = arguments.workdir;
    options.diff = (!arguments.no_diff).then_some(diff);
    let trials = progress::during("trying each command", || client.each(&arguments.source, &options))?;
    let code = u8::from(trials.iter().all(|trial| trial.exit_code != Some(0)));
    if arguments.json {
        return print_json(&trials).map(|_| code);
    }
    for Trial { command, error, .. } in &trials {
        error.as_ref().inspect(|error| eprintln!("forkling: {}: {}", cell(command), printable(error)));
    }
    let header = ["COMMAND", "EXIT", "TIME", "LAST OUTPUT", "FILES", "KEPT"];
    print(table_with(header, trials.iter().map(row))).map(|()| code)
}

fn cell(text: &str) -> String {
    let shown = printable(text);
    shown.char_indices().nth(CELL).map_or_else(|| shown.clone(), |(end, _)| format!("{}…", &shown[..end]))
}

fn row(Trial { command, exit_code, error, stdout, stderr, seconds, files, kept, .. }: &Trial) -> [String; 6] {
    let exit = exit_code
        .map_or_else(|| if error.is_some() { "error" } else { "given up" }.into(), |code| code.to_string());
    let streams = if *exit_code == Some(0) { [stdout, stderr] } else { [stderr, stdout] };
    let last = streams.iter().find_map(|text| text.trim_end().lines().next_back()).map(cell);
    let files = match files.as_deref().unwrap_or_default() {
        [] => None,
        [only] => Some(cell(&summary(only))),
        [first, more @ ..] => Some(format!("{} and {} more", cell(&summary(first)), more.len())),
    };
    let [last, files, kept] = [last, files, kept.as_ref().map(ToString::to_string)].map(or_dash);
    [cell(command), exit, format!("{seconds:.2} s"), last, files, kept]
}
