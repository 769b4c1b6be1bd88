//! Why a cached build failed, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

/// A program or file that a build needs, and the Debian package that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MissingTool {
    /// The program's name, or the file's absolute path.
    pub tool: &'static str,
    /// What to give `apt-get install`.
    pub package: &'static str,
}

/// A failure to build a kernel or a disk image.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The operating system refused an operation on a file.
    #[error("cannot {operation} {}", path.display())]
    Io {
        /// The operation, as a verb such as "create".
        operation: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The operating system's error.
        source: io::Error,
    },
    /// The build cannot start until these are installed.
    #[error("{}", describe_missing(.0))]
    MissingTools(Vec<MissingTool>),
    /// A tool ran and failed.
    #[error("{step} failed ({status}); the log is {}, and it ends:\n{tail}", log.display())]
    Step {
        /// The step's name, as in [`Progress`](crate::Progress).
        step: &'static str,
        /// How the tool ended.
        status: ExitStatus,
        /// The file with all that the build printed.
        log: PathBuf,
        /// The last lines that the tool printed.
        tail: String,
    },
    #[error(
        "/usr/src has no source of Linux 6.1 or later; install one that `apt-cache search '^linux-source-[0-9]'` lists, or name a source tarball"
    )]
    /// No tarball was named, and the distribution's source package is not installed.
    NoKernelSource,
    /// The tarball is not Linux, is too old, or lacks something that guests need.
    #[error("{} cannot make a guest kernel: {reason}", path.display())]
    UnsuitableKernelSource {
        /// The tarball.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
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
