//! What differs between the languages: the program that runs the cells, and how it is given one.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use forkling_protocol::frame::{self, Kind};
use forkling_protocol::{FailureKind, Language};
use parking_lot::Mutex;
use serde::Serialize;

use crate::answer::{Context, Result, failure};
use crate::boot::RUN;
use crate::child::PATH;

/// Environment variables.
pub type Env = BTreeMap<String, String>;

/// A runner's word that a notebook's cell has got far enough for `SIGINT` not to be lost. A runner
/// that may have missed the signal since says it again, and an interrupted cell is then signalled anew.
pub const INTERRUPTIBLE: Kind = Kind(255);

macro_rules! files {
    ($($name:literal),+) => { &[$(($name, include_str!($name))),+] };
}

struct Runner {
    name: &'static str,
    /// The one that is started, and then others that it needs.
    programs: &'static [&'static str],
    /// The arguments before and after the first file's path.
    arguments: (&'static [&'static str], &'static [&'static str]),
    files: &'static [(&'static str, &'static str)],
}

fn runner(language: Language) -> Runner {
    match language {
        Language::Python => Runner {
            name: "Python",
            programs: &["python3"],
            arguments: (&[], &[]),
            files: files![
                "interpreter.py",
                "_forkling/__init__.py",
                "_forkling/cells.py",
                "_forkling/channel.py",
                "_forkling/charts.py",
                "_forkling/errors.py",
                "_forkling/generators.py",
                "_forkling/imports.py",
                "_forkling/pictures.py",
                "_forkling/results.py"
            ],
        },
        Language::Javascript => Runner {
            name: "JavaScript",
            programs: &["node"],
            arguments: (&["--openssl-config=/run/forkling/openssl.cnf"], &[]),
            files: files!["interpreter.js"],
        },
        Language::Typescript => {
            let javascript = runner(Language::Javascript);
            let arguments = (javascript.arguments.0, &["--typescript"][..]);
            Runner { name: "TypeScript", programs: &["node", "esbuild"], arguments, ..javascript }
        }
        Language::R => Runner {
            name: "R",
            programs: &["sh", "Rscript"],
            arguments: (&["-c", r#"exec Rscript "$0" 3<&0 </dev/null"#], &[]),
            files: files!["interpreter.R"],
        },
        Language::Java => Runner {
            name: "Java",
            programs: &["java", "jshell"],
            arguments: (&["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"], &[]),
            files: files!["Interpreter.java"],
        },
        Language::Bash => Runner {
            name: "Bash",
            programs: &["bash"],
            arguments: (&["--noediting", "--rcfile"], &["-i"]),
            files: files!["interpreter.sh"],
        },
    }
}

pub fn name(language: Language) -> &'static str {
    runner(language).name
}

/// The path of the language's program, on the sandbox's `PATH` or else the usual one.
pub fn find(language: Language, env: &Env) -> Result<String> {
    let Runner { name, programs, .. } = runner(language);
    let image = crate::defaults::get();
    let own = env.get("PATH").or(image.env.get("PATH")).map(String::as_str);
    let locate = |program: &&str| {
        let folders = own.into_iter().chain([PATH]).flat_map(|path| path.split(':'));
        let found =
            folders.map(|folder| format!("{folder}/{program}")).find(|path| Path::new(path).is_file());
        let lack =
            || format!("{name} needs `{program}`, which this sandbox lacks; use a template that has it");
        found.ok_or_else(|| failure(FailureKind::ProgramNotFound, lack()))
    };
    Ok(programs.iter().map(locate).collect::<Result<Vec<_>>>()?.swap_remove(0))
}

/// Puts the runner's files in place, and returns its command line.
pub fn install(language: Language, env: &Env) -> Result<Vec<String>> {
    // No interpreter may start from a file that another context's thread is still writing.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let Runner { arguments: (before, after), files, .. } = runner(language);
    let program = find(language, env)?;
    for (name, text) in files {
        let path = Path::new(RUN).join(name);
        if !fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
            let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
            folder.and_then(|()| fs::write(&path, text)).context(path.display())?;
        }
    }
    let script = format!("{RUN}/{}", files[0].0);
    Ok([&[&*program], before, &[&*script], after].concat().into_iter().map(str::to_owned).collect())
}

#[derive(Serialize)]
pub struct Cell<'a> {
    pub code: &'a str,
    pub reseed: bool,
    #[serde(skip_serializing_if = "Env::is_empty")]
    pub lasting_env: Env,
    /// Present, if empty, in just the cells of a notebook.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env: Option<&'a Env>,
}

impl Cell<'_> {
    pub fn encode(&self, language: Language) -> Result<Vec<u8>> {
        match language {
            Language::Python | Language::Javascript | Language::Typescript => frame::encode_message(self),
            Language::R | Language::Java => self.as_fields(),
            Language::Bash => self.as_script(),
        }
    }

    /// For languages that have no JSON parser: a seed or nothing, the code, and the two sets of variables. A text starts
    /// with its length and a set with its size, each in 32 bits.
    fn as_fields(&self) -> Result<Vec<u8>> {
        let number = |number: usize| u32::try_from(number).expect("a request is small").to_le_bytes();
        let text = |text: &str| [&number(text.len()), text.as_bytes()].concat();
        let seed = if self.reseed { fresh_seed()?.to_string() } else { String::new() };
        let mut bytes = [text(&seed), text(self.code)].concat();
        for set in [&self.lasting_env, self.env.unwrap_or(&Env::new())] {
            bytes.extend(number(set.len()));
            bytes.extend(set.iter().flat_map(|(name, value)| [text(name), text(value)].concat()));
        }
        Ok(bytes)
    }

    fn as_script(&self) -> Result<Vec<u8>> {
        let lasting: String = assignments(&self.lasting_env).map(|each| format!("export {each}; ")).collect();
        let passing: String = self.env.into_iter().flat_map(assignments).map(|each| each + " ").collect();
        // Sourced code runs as a script's would, without notices about jobs.
        let source = format!("{passing}source /dev/fd/63 63<<<{} </dev/null", quote(self.code));
        let reseed = if self.reseed { format!("RANDOM={}; ", fresh_seed()?) } else { String::new() };
        Ok(format!("{{ {lasting}{reseed}__forkling_begin; }} 2>/dev/null; {source}\n").into_bytes())
    }
}

fn fresh_seed() -> Result<u64> {
    Ok(crate::sys::random().context("cannot draw a seed")? >> 33)
}

/// Whether a cell seeds the generator of Bash or R, which cannot tell by themselves.
pub fn seeds(language: Language, code: &str) -> bool {
    let words = match language {
        Language::Bash => "RANDOM=",
        Language::R => "set.seed(",
        _ => return false,
    };
    let is_in_a_name = |character: char| character == '_' || character.is_alphanumeric();
    code.match_indices(words).any(|(at, _)| !code[..at].ends_with(is_in_a_name))
}

/// Refuses what cannot be put to the language's runner.
pub fn check(language: Language, code: &str, env: &Env) -> Result<()> {
    let is_bash = language == Language::Bash;
    for (name, value) in env {
        let is_name = !name.is_empty() && !name.contains(['=', '\0']) && (!is_bash || is_identifier(name));
        let is_fit = is_name && !value.contains('\0');
        ensure!(is_fit, Invalid, "{name:?} cannot be an environment variable, or has a NUL in its value");
    }
    let takes_nul = !is_bash && language != Language::R;
    ensure!(takes_nul || !code.contains('\0'), Invalid, "{} code cannot hold a NUL", name(language));
    Ok(())
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte == b'_' || byte.is_ascii_alphanumeric())
}

fn assignments(env: &Env) -> impl Iterator<Item = String> {
    env.iter().filter(|(name, _)| is_identifier(name)).map(|(name, value)| format!("{name}={}", quote(value)))
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
