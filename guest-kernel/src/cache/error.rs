//! Why a cached build failed, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use super::MissingTool;

/// A failure to build a kernel or a disk image.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {operation} {}", path.display())]
    Io { operation: &'static str, path: PathBuf, source: io::Error },
    #[error("{}", describe_missing(.0))]
    MissingTools(Vec<MissingTool>),
    #[error("{step} failed ({status}); the log is {}, and it ends:\n{tail}", log.display())]
    Step { step: &'static str, status: ExitStatus, log: PathBuf, tail: String },
    #[error(
        "/usr/src has no source of Linux 6.1 or later; run `sudo apt-get install linux-source`, or name a source tarball"
    )]
    NoKernelSource,
    #[error("{} cannot make a guest kernel: {reason}", path.display())]
    UnsuitableKernelSource { path: PathBuf, reason: String },
}

impl Error {
    /// For `map_err`: names the operation and the file.
    pub fn io(operation: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { operation, path: path.to_owned(), source }
    }
}

fn describe_missing(tools: &[MissingTool]) -> String {
    let (names, mut packages): (Vec<_>, Vec<_>) =
        tools.iter().map(|missing| (missing.tool, missing.package)).unzip();
    packages.dedup();
    format!("cannot find {}; run `sudo apt-get install {}`", names.join(", "), packages.join(" "))
}
