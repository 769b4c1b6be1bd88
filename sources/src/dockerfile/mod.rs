//! Dockerfiles as stages and steps.
//!
//! Parsing leaves words as they were written, with quotes and variables, since their values depend on
//! the base image. [`Dockerfile::expand`] gives a step's final form when its turn comes.
#![allow(unused)]
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Result;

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
        todo!()
    }

    /// The values of the ARGs before the first FROM, and of Docker's own, such as `TARGETARCH`.
    /// `given` overrides their defaults.
    pub fn global_args(&self, given: &Variables) -> Result<Variables> {
        todo!()
    }

    /// What a stage starts from, expanded. Fails if it asks for a platform other than linux/amd64.
    pub fn base(&self, stage: &Stage, global_args: &Variables) -> Result<String> {
        todo!()
    }

    /// The index of the stage with this name or number, among the first `before`.
    pub fn stage(&self, name: &str, before: usize) -> Option<usize> {
        todo!()
    }

    /// The step's instruction without quotes and variables. Commands are left for the shell to expand.
    pub fn expand(&self, step: &Step, variables: &Variables) -> Result<Instruction> {
        todo!()
    }
}

impl Command {
    /// The program and its arguments. An empty `shell` means `/bin/sh -c`.
    pub fn argv(&self, shell: &[String]) -> Vec<String> {
        todo!()
    }
}

impl Copy {
    /// The permissions that `--chmod` asks for, once expanded.
    pub fn mode(&self) -> Option<u32> {
        todo!()
    }
}
