//! What can go wrong with layers, checkpoints and guest memory.

use std::io;
use std::path::{Path, PathBuf};

/// A result whose error is this crate's by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns the error unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $error:expr $(,)?) => {
        if !$condition {
            return Err($error);
        }
    };
}

/// A failure to read, write or map snapshots.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The operating system refused an operation on a file.
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        /// The operation, as a verb such as "open".
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },
    /// A stored file fails its checksum, or holds what no writer produces.
    #[error("{} is damaged: {reason}", path.display())]
    Damaged {
        /// The file, or the URL of an object in a bucket.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A file is in a version of its format that this build cannot read.
    #[error(
        "{} has format version {found}, and this Forkling reads none after {known}; use a newer Forkling",
        path.display()
    )]
    UnknownVersion {
        /// The file.
        path: PathBuf,
        /// The version in its header.
        found: u32,
        /// The latest version that this build reads.
        known: u32,
    },
    /// A system call failed that concerns no named file.
    #[error("cannot {action}: {cause}")]
    System {
        /// The operation, as a phrase such as "map guest memory".
        action: &'static str,
        /// The operating system's error.
        cause: io::Error,
    },
    /// The bucket failed, and trying again later may help.
    #[error("{0}")]
    Unavailable(String),
    /// A stream is not an export, or is a damaged one. Holds the reason.
    #[error("it is not a sound export of Forkling's: {0}")]
    BadExport(String),
    /// A range is not whole pages inside a guest's disk or memory.
    #[error("{count} pages from page {first} do not fit in {pages} pages")]
    OutOfRange {
        /// The range's first page.
        first: u64,
        /// The range's length in pages.
        count: u64,
        /// The size of the disk or memory in pages.
        pages: u32,
    },
}

impl Error {
    pub(crate) fn cut_short(path: &Path) -> Self {
        Self::damaged(path, "it is cut short")
    }

    pub(crate) fn damaged(path: &Path, reason: impl Into<String>) -> Self {
        Self::Damaged { path: path.to_owned(), reason: reason.into() }
    }
}

/// Names the operation that an operating system error came from.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T>;
    fn on_file(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::System { action, cause: cause.into() })
    }

    fn on_file(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::File { action, path: path.to_owned(), cause: cause.into() })
    }
}
