//! Dockerfiles as stages and steps.
//!
//! Parsing leaves words as they were written, with quotes and variables, since their values depend on
//! the base image. [`Dockerfile::expand`] gives a step's final form when its turn comes.

mod lines;
mod parse;
mod words;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::words::Expander;
use crate::{Error, Result};

/// The ARGs that Docker defines before the first FROM.
const PLATFORM: [(&str, &str); 4] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];

/// The variables that words can use: a stage's ARGs, overridden by its ENV.
pub type Variables = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dockerfile {
    /// `\`, unless the escape directive says otherwise.
    pub escape: char,
    /// The ARGs before the first FROM.
    pub args: Vec<Step>,
    /// At least one.
    pub stages: Vec<Stage>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stage {
    pub line: usize,
    /// An image, an earlier stage or `scratch`. See [`Dockerfile::base`].
    pub from: String,
    pub platform: Option<String>,
    /// In lower case.
    pub name: Option<String>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub line: usize,
    /// On one line, for logs.
    pub text: String,
    pub instruction: Instruction,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Instruction {
    Run(Command),
    /// COPY or ADD.
    Copy(Copy),
    Env(Vec<(String, String)>),
    /// Names, each with its default.
    Arg(Vec<(String, Option<String>)>),
    /// May be relative to the one before.
    Workdir(String),
    User(String),
    Cmd(Command),
    Entrypoint(Command),
    Shell(Vec<String>),
    /// LABEL, EXPOSE, MAINTAINER, VOLUME, STOPSIGNAL or HEALTHCHECK.
    NoEffect,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Shell(String),
    Exec(Vec<String>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Copy {
    /// Paths with wildcards.
    pub sources: Vec<String>,
    /// Here-documents, which are sources too.
    pub inline: Vec<InlineFile>,
    /// May be relative to the working folder. A last `/` matters.
    pub destination: String,
    /// A stage's name or number, or an image. See [`Dockerfile::stage`].
    pub from: Option<String>,
    pub chown: Option<String>,
    /// Octal digits. See [`Copy::mode`].
    pub chmod: Option<String>,
    /// For ADD: a source that is a tar stands for its contents.
    pub unpack: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InlineFile {
    pub name: String,
    pub contents: String,
    /// Whether variables in the contents are yet to be expanded.
    pub expand: bool,
}

impl Dockerfile {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        parse::parse(bytes)
    }

    /// The values of the ARGs before the first FROM, and of Docker's own, such as `TARGETARCH`.
    /// `given` overrides their defaults.
    pub fn global_args(&self, given: &Variables) -> Result<Variables> {
        let mut values = Variables::new();
        for (name, value) in PLATFORM {
            values.extend(["BUILD", "TARGET"].map(|side| (format!("{side}{name}"), value.to_owned())));
        }
        for step in &self.args {
            let Instruction::Arg(args) = self.expand(step, &values)? else { continue };
            for (name, default) in args {
                let value = given.get(&name).cloned().or(default);
                values.extend(value.map(|value| (name, value)));
            }
        }
        Ok(values)
    }

    /// What a stage starts from, expanded. Fails if it asks for a platform other than linux/amd64.
    pub fn base(&self, stage: &Stage, global_args: &Variables) -> Result<String> {
        let expander = Expander { escape: self.escape, variables: global_args };
        let word = |word| expander.word(word).map_err(at(stage.line));
        let platform = stage.platform.as_deref().map(word).transpose()?.unwrap_or_default();
        if !matches!(
            &*platform.to_lowercase(),
            "" | "linux" | "amd64" | "linux/amd64" | "linux/amd64/v1" | "linux/x86_64"
        ) {
            return Err(at(stage.line)(format!("sandboxes are linux/amd64, not {platform}")));
        }
        match word(&stage.from)? {
            base if base.is_empty() => Err(at(stage.line)(format!("FROM {} comes out empty", stage.from))),
            base => Ok(base),
        }
    }

    /// The index of the stage with this name or number, among the first `before`.
    pub fn stage(&self, name: &str, before: usize) -> Option<usize> {
        let name = name.to_lowercase();
        let named = self.stages.iter().take(before).position(|stage| stage.name.as_ref() == Some(&name));
        named.or(name.parse().ok().filter(|&index| index < before.min(self.stages.len())))
    }

    /// The step's instruction without quotes and variables. Commands are left for the shell to expand.
    pub fn expand(&self, step: &Step, variables: &Variables) -> Result<Instruction> {
        expand(step.instruction.clone(), &Expander { escape: self.escape, variables }).map_err(at(step.line))
    }
}

fn expand(mut instruction: Instruction, expander: &Expander) -> Result<Instruction, String> {
    let words: Vec<&mut String> = match &mut instruction {
        Instruction::Copy(Copy { sources, inline, destination, from, chown, chmod, unpack: _ }) => {
            for file in inline.iter_mut().filter(|file| file.expand) {
                (file.contents, file.expand) = (expander.here_document(&file.contents)?, false);
            }
            sources.iter_mut().chain([destination]).chain(from).chain(chown).chain(chmod).collect()
        }
        Instruction::Env(pairs) => pairs.iter_mut().flat_map(|(name, value)| [name, value]).collect(),
        Instruction::Arg(pairs) => {
            pairs.iter_mut().flat_map(|(name, value)| value.iter_mut().chain([name])).collect()
        }
        Instruction::Workdir(word) | Instruction::User(word) => vec![word],
        _ => Vec::new(),
    };
    for word in words {
        *word = expander.word(word)?;
    }
    match &instruction {
        Instruction::Copy(copy) => copy.check()?,
        Instruction::Env(pairs) => {
            if let Some((name, _)) = pairs.iter().find(|(name, _)| name.is_empty() || name.contains('=')) {
                return Err(format!("{name:?} cannot be a variable's name"));
            }
        }
        Instruction::Workdir(word) | Instruction::User(word) if word.is_empty() => {
            return Err("the argument comes out empty".into());
        }
        _ => {}
    }
    Ok(instruction)
}

fn at(line: usize) -> impl Fn(String) -> Error {
    move |message| Error::Dockerfile { line, message }
}

impl Command {
    /// The program and its arguments. An empty `shell` means `/bin/sh -c`.
    pub fn argv(&self, shell: &[String]) -> Vec<String> {
        match self {
            Self::Exec(argv) => argv.clone(),
            Self::Shell(script) if shell.is_empty() => vec!["/bin/sh".into(), "-c".into(), script.clone()],
            Self::Shell(script) => shell.iter().chain([script]).cloned().collect(),
        }
    }
}

impl Copy {
    /// The permissions that `--chmod` asks for, once expanded.
    pub fn mode(&self) -> Option<u32> {
        u32::from_str_radix(self.chmod.as_ref()?, 8).ok().filter(|&mode| mode <= 0o7777)
    }

    /// Passes over what still holds a variable, so that it serves before expansion too.
    fn check(&self) -> Result<(), String> {
        if let Some(url) = self
            .sources
            .iter()
            .find(|source| source.contains("://") || (self.unpack && source.starts_with("git@")))
        {
            return Err(format!("only local files can be copied; fetch {url} in a RUN step"));
        }
        match &self.chmod {
            Some(mode) if self.mode().is_none() && !mode.contains(['$', '"', '\'']) => {
                Err(format!("--chmod takes an octal mode such as 755, not {mode:?}"))
            }
            _ => Ok(()),
        }
    }
}
