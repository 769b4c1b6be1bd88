//! The parts of a parsed Dockerfile.

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// A parsed Dockerfile, with its words as they were written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dockerfile {
    /// `\`, unless the escape directive says otherwise.
    pub escape: char,
    /// The ARGs before the first FROM.
    pub args: Vec<Step>,
    /// The stages in the file's order. There is at least one.
    pub stages: Vec<Stage>,
}

/// A FROM and the instructions up to the next one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stage {
    /// The line of its FROM, counted from 1.
    pub line: usize,
    /// An image, an earlier stage or `scratch`. See [`Dockerfile::base`].
    pub from: String,
    /// The value of `--platform`.
    pub platform: Option<String>,
    /// The name after `AS`, in lower case.
    pub name: Option<String>,
    /// The instructions after the FROM, in order.
    pub steps: Vec<Step>,
}

/// One instruction and its place in the file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    /// The line on which it starts, counted from 1.
    pub line: usize,
    /// The instruction's text on one line, for logs.
    pub text: String,
    /// What it asks for, before expansion.
    pub instruction: Instruction,
}

/// Any instruction but FROM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Instruction {
    /// RUN: a command to run during the build.
    Run(Command),
    /// COPY or ADD.
    Copy(Copy),
    /// ENV: names and their values.
    Env(Vec<(String, String)>),
    /// ARG: names, each with its default.
    Arg(Vec<(String, Option<String>)>),
    /// WORKDIR: a folder, which may be relative to the one before.
    Workdir(String),
    /// USER: a name or number, perhaps with a group after a colon.
    User(String),
    /// CMD: the image's default command, or the arguments of its entry point.
    Cmd(Command),
    /// ENTRYPOINT: the program that the image starts.
    Entrypoint(Command),
    /// SHELL: the program and arguments that run later commands in shell form.
    Shell(Vec<String>),
    /// LABEL, EXPOSE, MAINTAINER, VOLUME, STOPSIGNAL or HEALTHCHECK.
    NoEffect,
}

/// The argument of RUN, CMD or ENTRYPOINT.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// The shell form: a script.
    Shell(String),
    /// The JSON form: a program and its arguments.
    Exec(Vec<String>),
}

/// The arguments of COPY or ADD.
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
    /// The value of `--chown`: a user, perhaps with a group after a colon.
    pub chown: Option<String>,
    /// Octal digits. See [`Copy::mode`].
    pub chmod: Option<String>,
    /// For ADD: a source that is a tar stands for its contents.
    pub unpack: bool,
}

/// A here-document that a COPY or ADD makes into a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InlineFile {
    /// The word that ends the here-document, which is also the file's name.
    pub name: String,
    /// The lines before that word.
    pub contents: String,
    /// Whether variables in the contents are yet to be expanded.
    pub expand: bool,
}

pub(super) fn at(line: usize) -> impl Fn(String) -> Error {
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
    pub(super) fn check(&self) -> Result<(), String> {
        let is_url = |source: &&String| source.contains("://") || (self.unpack && source.starts_with("git@"));
        if let Some(url) = self.sources.iter().find(is_url) {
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
