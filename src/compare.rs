//! `diff` and `each`.

use std::io::{IsTerminal, stdout};
use std::num::NonZero;

use anyhow::Result;
use forkling_engine::{ChangeKind, Diff, DiffOptions, EachOptions, FileChange, ProcessInfo, Trial};

use crate::duration::parse_ms;
use crate::output::{or_dash, print, print_json, printable, table_without_empty};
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
    /// Also show how text files changed; with --relative, print only a patch that `git apply` takes
    #[arg(short, long)]
    patch: bool,
    /// Give paths from the one PATH, which is a folder
    #[arg(long, requires = "paths")]
    relative: bool,
    #[command(flatten)]
    omissions: Omissions,
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
struct Omissions {
    /// Leave out what matches, as in a .gitignore; may be repeated
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Leave out .git, and the untracked files that Git ignores
    #[arg(long)]
    gitignore: bool,
}

impl Omissions {
    fn under(self, paths: Vec<String>) -> DiffOptions {
        let mut options = DiffOptions::default();
        (options.paths, options.exclude, options.gitignore) = (paths, self.exclude, self.gitignore);
        options
    }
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
    /// Run this in the fork of each command that succeeds; the last line that it prints is the score
    #[arg(long, value_name = "CMD", allow_hyphen_values = true)]
    score: Option<String>,
    /// Keep the fork with the highest score
    #[arg(long, requires = "score", conflicts_with = "keep_first")]
    keep_best: bool,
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
    #[command(flatten)]
    omissions: Omissions,
    /// Do not look for changed files
    #[arg(long, conflicts_with = "paths")]
    no_diff: bool,
    /// With the whole output and every changed file
    #[arg(long)]
    json: bool,
}

pub fn diff(session: &Session, arguments: DiffArguments) -> Result<u8> {
    let DiffArguments { from, to, paths, patch, relative, omissions, json } = arguments;
    let client = session.client_for(&from)?;
    let mut options = omissions.under(paths);
    (options.patches, options.relative) = (patch, relative);
    let diff = progress::during("comparing", || client.diff(&from, &to, &options))?;
    match diff.patch.as_deref().map(|patch| patch.strip_suffix('\n')) {
        _ if json => return print_json(&diff),
        None => lines(&diff).into_iter().try_for_each(print)?,
        Some(patch) if stdout().is_terminal() => {
            patch.iter().flat_map(|it| it.split('\n')).map(harmless).try_for_each(print)?
        }
        // Any escape would change the files that it makes.
        Some(patch) => patch.into_iter().try_for_each(print)?,
    }
    Ok(0)
}

/// Tabs and the ends of lines stay, so that a patch of ordinary text still applies.
fn harmless(line: &str) -> String {
    let (text, end) = line.strip_suffix('\r').map_or((line, ""), |text| (text, "\r"));
    Vec::from_iter(text.split('\t').map(printable)).join("\t") + end
}

pub fn summary(FileChange { path, change, folder, .. }: &FileChange) -> String {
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
    let patches = files.iter().flat_map(|file| &file.patch);
    lines.extend(patches.flat_map(|patch| patch.split_terminator('\n')).map(harmless));
    lines
}

pub fn each(session: &Session, arguments: EachArguments) -> Result<u8> {
    let client = session.client_for(&arguments.source)?;
    let diff = arguments.omissions.under(arguments.paths);
    let mut options = EachOptions::default();
    options.commands = arguments.commands;
    options.parallel = arguments.parallel;
    options.keep_first = arguments.keep_first;
    options.keep_best = arguments.keep_best;
    options.score = arguments.score;
    options.timeout_ms = arguments.timeout;
    options.user = arguments.user;
    options.workdir = arguments.workdir;
    options.diff = (!arguments.no_diff).then_some(diff);
    let trials = progress::during("trying each command", || client.each(&arguments.source, &options))?;
    let has_succeeded =
        |trial: &Trial| trial.exit_code == Some(0) && trial.score.is_some() == options.score.is_some();
    let code = u8::from(!trials.iter().any(has_succeeded));
    if arguments.json {
        return print_json(&trials).map(|_| code);
    }
    for Trial { command, error, .. } in &trials {
        error.as_ref().inspect(|error| eprintln!("forkling: {}: {}", cell(command), printable(error)));
    }
    print(table_of(&trials)).map(|()| code)
}

pub fn table_of(trials: &[Trial]) -> String {
    let header = ["COMMAND", "EXIT", "SCORE", "TIME", "LAST OUTPUT", "FILES", "KEPT"];
    table_without_empty(&["SCORE"], header, trials.iter().map(row))
}

fn cell(text: &str) -> String {
    let shown = printable(text);
    shown.char_indices().nth(CELL).map_or_else(|| shown.clone(), |(end, _)| format!("{}…", &shown[..end]))
}

fn row(
    Trial { command, exit_code, error, stdout, stderr, seconds, files, kept, score, .. }: &Trial,
) -> [String; 7] {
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
    [
        cell(command),
        exit,
        or_dash(score.map(|score| score.to_string())),
        format!("{seconds:.2} s"),
        last,
        files,
        kept,
    ]
}
