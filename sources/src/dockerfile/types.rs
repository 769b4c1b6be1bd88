//! The parts of a parsed Dockerfile.

use forkling_archive::layer::Chmod;
use forkling_protocol::Choice;
use serde::{Deserialize, Serialize};

use super::mount::Mount;
use crate::digest::Digest;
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
    Run(Command, RunFlags),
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

/// The flags of a RUN.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunFlags {
    /// The value of each `--mount`. See [`RunFlags::parsed_mounts`].
    pub mounts: Vec<String>,
    /// `--network=none`.
    pub is_offline: bool,
}

/// The arguments of COPY or ADD.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Copy {
    /// Paths with wildcards, and for ADD also URLs.
    pub sources: Vec<String>,
    /// Here-documents, which are sources too.
    pub inline: Vec<InlineFile>,
    /// May be relative to the working folder. A last `/` matters.
    pub destination: String,
    /// A stage's name or number, or an image. See [`Dockerfile::stage`].
    pub from: Option<String>,
    /// The value of `--chown`: a user, perhaps with a group after a colon.
    pub chown: Option<String>,
    /// The value of `--chmod`.
    pub chmod: Option<String>,
    /// The value of `--checksum`, for a URL.
    pub checksum: Option<String>,
    /// `--parents`: each source keeps its path.
    pub parents: bool,
    /// The values of `--exclude`.
    pub exclude: Vec<String>,
    /// Whether it is an ADD.
    pub is_add: bool,
    /// `--unpack`: whether a source that is a tar stands for its contents. By default an ADD's local ones do.
    pub unpack: Option<bool>,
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

/// Whether a word is as it will be after expansion.
fn is_final(word: &&String) -> bool {
    !word.contains(['$', '"', '\''])
}

impl RunFlags {
    /// The mounts of a step that has been expanded.
    pub fn parsed_mounts(&self) -> Vec<Mount> {
        self.mounts.iter().filter_map(|text| Mount::parse(text).ok()?).collect()
    }

    /// Before expansion, this passes over what may yet change.
    pub(super) fn check(&self, is_expanded: bool) -> Result<(), String> {
        let mut known = self.mounts.iter().filter(|word| is_expanded || is_final(word));
        known.try_for_each(|text| Mount::parse(text).map(drop))
    }
}

impl Copy {
    /// Whether a source is to be downloaded.
    pub fn is_url(source: &str) -> bool {
        source.starts_with("http://") || source.starts_with("https://")
    }

    /// What it takes from a context or a stage.
    pub fn choice(&self) -> Choice {
        Choice { sources: self.sources.clone(), parents: self.parents, exclude: self.exclude.clone() }
    }

    /// Before expansion, this passes over what may yet change.
    pub(super) fn check(&self, is_expanded: bool) -> Result<(), String> {
        let is_known = |word: &&String| is_expanded || is_final(word);
        for source in &self.sources {
            let is_url = Self::is_url(source);
            let is_git = is_url && source.split(['#', '?']).next().is_some_and(|path| path.ends_with(".git"));
            if is_git || !is_url && (source.contains("://") || self.is_add && source.starts_with("git@")) {
                return Err(format!(
                    "only files and http(s) addresses of files can be added; fetch {source} in a RUN step"
                ));
            }
            if is_url && !self.is_add {
                return Err(format!("COPY takes only local files; use ADD for {source}"));
            }
        }
        if let Some(mode) = self.chmod.as_ref().filter(is_known) {
            mode.parse::<Chmod>().map_err(|error| format!("--chmod: {error}"))?;
        }
        if let Some(checksum) = self.checksum.as_ref().filter(is_known) {
            checksum.parse::<Digest>().map_err(|error| format!("--checksum: {error}"))?;
        }
        let is_one_url = matches!(&self.sources[..], [only] if Self::is_url(only) || !is_known(&only));
        if self.checksum.is_some() && !is_one_url {
            return Err("--checksum needs one source, which is an http(s) address".into());
        }
        Ok(())
    }
}
