//! From the syntax that `parse-dockerfile` reads to steps, refusing what cannot be built.

use parse_dockerfile::{self as syntax, Flag, Instruction as Parsed, Source, UnescapedString};

use super::mount::boolean;
use super::types::{Command, Copy, Dockerfile, InlineFile, Instruction, RunFlags, Stage, Step, at};
use super::words;
use super::words::{logical_line, markers};
use crate::error::{Error, Result};

/// The result for one instruction. Its error has yet to be given the line.
type InLine<T> = Result<T, String>;

const MAX_BYTES: usize = 1 << 20;

/// Runs its first argument as a program, for a here-document that starts with `#!`.
const RUN_SCRIPT: &str =
    r#"f=/dev/shm/here-document.$$; printf %s "$1" >$f && chmod +x $f && $f; s=$?; rm -f $f; exit $s"#;

impl Dockerfile {
    /// Parses UTF-8 text of at most 1 MiB, and refuses instructions and flags that cannot be built.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() <= MAX_BYTES, "it is over the limit of 1 MiB");
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let Some(text) = text else { bail!("it is not UTF-8 text; save it as that") };
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let mut file = Self { escape: escape(&text), args: Vec::new(), stages: Vec::new() };

        // The crate takes the here-document of `RUN cat <<EOF` for instructions. So each RUN that has one
        // is read here, and the crate starts over on a copy in which that RUN is a run of empty comments.
        let mut rest = text.clone();
        let mut read_up_to = 0;
        'anew: loop {
            let copy = std::mem::take(&mut rest);
            for parsed in syntax::parse_iter(&copy).map_err(|error| explain(&error, &text))? {
                let parsed = parsed.map_err(|error| explain(&error, &text))?;
                let Some(start) = start(&parsed) else { bail!("it has an unknown instruction") };
                if start < read_up_to {
                    continue;
                }
                let line = text[..start].matches('\n').count() + 1;
                let (joined, line_end) = logical_line(&text, start, file.escape);
                let mut reader = Reader { text: &text, escape: file.escape, end: line_end };
                if let Parsed::From(from) = &parsed {
                    file.stages.push(stage(from, line, &file.stages).map_err(at(line))?);
                } else {
                    let instruction = reader.instruction(&parsed).map_err(at(line))?;
                    let steps = file.stages.last_mut().map_or(&mut file.args, |stage| &mut stage.steps);
                    let text = joined.split_whitespace().collect::<Vec<_>>().join(" ");
                    steps.push(Step { line, text, instruction });
                }
                read_up_to = start + 1;
                if reader.end > line_end {
                    let blank = |byte| if byte == b'\n' { '\n' } else { '#' };
                    let blanks: String = text[start..reader.end].bytes().map(blank).collect();
                    rest = [&copy[..start], &blanks, &copy[reader.end..]].concat();
                    continue 'anew;
                }
            }
            ensure!(!file.stages.is_empty(), "it has no FROM");
            return Ok(file);
        }
    }
}

/// The crate shows directives only for a file that it can read whole, so it is given just the head.
fn escape(text: &str) -> char {
    let head: String =
        text.split_inclusive('\n').take_while(|line| line.trim_start().starts_with('#')).collect();
    let head = head + "\nFROM scratch";
    let directive = syntax::parse(&head).ok().and_then(|file| file.parser_directives.escape);
    directive.map_or('\\', |escape| escape.value.value)
}

fn explain(error: &syntax::Error, text: &str) -> Error {
    match error.line().checked_sub(1).and_then(|index| text.lines().nth(index)) {
        Some(line) => at(error.line())(format!("{error:#}: {:.80}", line.trim())),
        None => Error::Invalid(format!("it is malformed: {error}")),
    }
}

fn start(parsed: &Parsed) -> Option<usize> {
    let keyword = match parsed {
        Parsed::Add(it) => &it.add,
        Parsed::Arg(it) => &it.arg,
        Parsed::Cmd(it) => &it.cmd,
        Parsed::Copy(it) => &it.copy,
        Parsed::Entrypoint(it) => &it.entrypoint,
        Parsed::Env(it) => &it.env,
        Parsed::Expose(it) => &it.expose,
        Parsed::From(it) => &it.from,
        Parsed::Healthcheck(it) => &it.healthcheck,
        Parsed::Label(it) => &it.label,
        Parsed::Maintainer(it) => &it.maintainer,
        Parsed::Onbuild(it) => &it.onbuild,
        Parsed::Run(it) => &it.run,
        Parsed::Shell(it) => &it.shell,
        Parsed::Stopsignal(it) => &it.stopsignal,
        Parsed::User(it) => &it.user,
        Parsed::Volume(it) => &it.volume,
        Parsed::Workdir(it) => &it.workdir,
        _ => return None,
    };
    Some(keyword.span.start)
}

fn stage(from: &syntax::FromInstruction, line: usize, earlier: &[Stage]) -> InLine<Stage> {
    let platform = Flags::of("FROM", &from.options, &["platform"])?.value("platform")?;
    let name = from.as_.as_ref().map(|(_, name)| name.value.to_lowercase());
    if let Some(twin) = earlier.iter().find(|stage| name.is_some() && stage.name == name) {
        return Err(format!("the stage on line {} has this name already", twin.line));
    }
    Ok(Stage { line, from: owned(&from.image), platform, name, steps: Vec::new() })
}

struct Flags<'a>(&'a [Flag<'a>]);

impl<'a> Flags<'a> {
    /// Refuses a flag that is not `known`.
    fn of(keyword: &str, given: &'a [Flag<'a>], known: &[&str]) -> InLine<Self> {
        match given.iter().find(|flag| !known.contains(&&*flag.name.value)) {
            Some(unknown) => Err(format!("{keyword} --{} is not supported", unknown.name.value)),
            None => Ok(Self(given)),
        }
    }

    fn values(&self, name: &str) -> InLine<Vec<String>> {
        let value =
            |flag: &Flag| flag.value.as_ref().map(owned).ok_or_else(|| format!("expected --{name}=VALUE"));
        self.0.iter().filter(|flag| flag.name.value == name).map(value).collect()
    }

    fn value(&self, name: &str) -> InLine<Option<String>> {
        Ok(self.values(name)?.pop())
    }

    fn switch(&self, name: &str) -> InLine<Option<bool>> {
        let Some(flag) = self.0.iter().rfind(|flag| flag.name.value == name) else { return Ok(None) };
        let value = flag.value.as_ref().map_or(Some(true), |value| boolean(&value.value));
        value.map(Some).ok_or_else(|| format!("--{name} is true or false"))
    }

    /// `--link` only changes how Docker caches layers.
    fn of_copy(&self) -> InLine<Copy> {
        Ok(Copy {
            from: self.value("from")?,
            chown: self.value("chown")?,
            chmod: self.value("chmod")?,
            checksum: self.value("checksum")?,
            parents: self.switch("parents")?.unwrap_or(false),
            exclude: self.values("exclude")?,
            unpack: self.switch("unpack")?,
            ..Copy::default()
        })
    }

    /// Every step has all of root's rights in its guest, so `--security` changes nothing.
    fn of_run(&self) -> InLine<RunFlags> {
        let is_offline = match self.value("network")?.as_deref() {
            Some("none") => true,
            None | Some("default" | "host") => false,
            Some(other) => return Err(format!("--network is default, host or none, not {other}")),
        };
        let flags = RunFlags { mounts: self.values("mount")?, is_offline };
        flags.check(false).map(|()| flags)
    }
}

fn owned(text: &UnescapedString) -> String {
    text.value.to_string()
}

struct Reader<'a> {
    text: &'a str,
    escape: char,
    /// Where the instruction ends. A RUN's here-documents move it.
    end: usize,
}

impl Reader<'_> {
    fn instruction(&mut self, parsed: &Parsed) -> InLine<Instruction> {
        Ok(match parsed {
            Parsed::Run(run) => {
                let flags = Flags::of("RUN", &run.options, &["mount", "network", "security"])?.of_run()?;
                Instruction::Run(self.run(run)?, flags)
            }
            Parsed::Cmd(cmd) => Instruction::Cmd(self.command(&cmd.arguments)),
            Parsed::Entrypoint(entrypoint) => Instruction::Entrypoint(self.command(&entrypoint.arguments)),
            Parsed::Copy(copy) => {
                let known = ["from", "chown", "chmod", "link", "parents", "exclude"];
                self.copy(Flags::of("COPY", &copy.options, &known)?.of_copy()?, &copy.src, &copy.dest)?
            }
            Parsed::Add(add) => {
                let known = ["chown", "chmod", "link", "exclude", "checksum", "unpack"];
                let copy = Copy { is_add: true, ..Flags::of("ADD", &add.options, &known)?.of_copy()? };
                self.copy(copy, &add.src, &add.dest)?
            }
            Parsed::Env(env) => Instruction::Env(self.pairs(&env.arguments.value)?),
            Parsed::Arg(arg) => {
                let pair = |word: &str| match word.split_once('=') {
                    Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
                    None => (word.to_owned(), None),
                };
                let words = words::split(&arg.arguments.value, self.escape);
                Instruction::Arg(words.into_iter().map(pair).collect())
            }
            Parsed::Workdir(workdir) => Instruction::Workdir(owned(&workdir.arguments)),
            Parsed::User(user) => Instruction::User(owned(&user.arguments)),
            Parsed::Shell(shell) => Instruction::Shell(shell.arguments.iter().map(owned).collect()),
            Parsed::Onbuild(_) => return Err("ONBUILD is not supported".into()),
            _ => Instruction::NoEffect,
        })
    }

    fn command(&self, command: &syntax::Command) -> Command {
        match command {
            syntax::Command::Exec(argv) => Command::Exec(argv.value.iter().map(owned).collect()),
            syntax::Command::Shell(script) => {
                Command::Shell(logical_line(self.text, script.span.start, self.escape).0)
            }
            _ => Command::Exec(Vec::new()),
        }
    }

    fn run(&mut self, run: &syntax::RunInstruction) -> InLine<Command> {
        if let syntax::Command::Exec(_) = run.arguments {
            return Ok(self.command(&run.arguments));
        }
        let after_flags = run.options.last().map_or(run.run.span.end, |flag| flag.span().end);
        let (command, _) = logical_line(self.text, after_flags, self.escape);
        if command.is_empty() {
            return Err("RUN needs a command".into());
        }
        let start = self.end;
        let mut only_body = None;
        for marker in markers(&command) {
            let (body, length) = match marker.read(&self.text[self.end..]) {
                Err(_) if marker.is_spaced => continue,
                read => read?,
            };
            self.end += length;
            only_body = Some(body)
                .filter(|_| words::split(&command, '\\').len() == 1 + usize::from(marker.is_spaced));
        }
        Ok(match only_body {
            Some(body) if body.starts_with("#!") => {
                Command::Exec(["/bin/sh", "-c", RUN_SCRIPT, "sh", &body].map(str::to_owned).into())
            }
            Some(body) => Command::Shell(body),
            None if self.end == start => Command::Shell(command),
            None => Command::Shell(format!("{command}\n{}", &self.text[start..self.end])),
        })
    }

    fn copy(&self, mut copy: Copy, sources: &[Source], destination: &UnescapedString) -> InLine<Instruction> {
        copy.destination = owned(destination);
        for source in sources {
            match source {
                Source::Path(path) => copy.sources.push(owned(path)),
                Source::HereDoc(document) if copy.from.is_none() => {
                    let name =
                        self.text[document.span.end..].lines().next().unwrap_or_default().trim().to_owned();
                    let contents = document.value.to_string();
                    copy.inline.push(InlineFile { name, contents, expand: document.expand });
                }
                _ => return Err("with --from, the sources must be paths".into()),
            }
        }
        copy.check(false)?;
        Ok(Instruction::Copy(copy))
    }

    /// `NAME=VALUE…`, or the older `NAME the rest of the line`.
    fn pairs(&self, text: &str) -> InLine<Vec<(String, String)>> {
        let words = words::split(text, self.escape);
        let pair = |(name, value): (&str, &str)| (name.to_owned(), value.trim_start().to_owned());
        if words.first().is_some_and(|first| !first.contains('=')) {
            return Ok(vec![pair(text.trim().split_once(char::is_whitespace).ok_or("ENV needs a value")?)]);
        }
        let split = |word: &str| {
            word.split_once('=').map(pair).ok_or_else(|| format!("expected NAME=VALUE, not {word}"))
        };
        words.into_iter().map(split).collect()
    }
}
