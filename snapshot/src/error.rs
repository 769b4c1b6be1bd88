//! What can go wrong with layers, checkpoints and guest memory.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{} is damaged: {reason}", path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error(
        "{} has format version {found}, and this Forkling reads only version {known}; use a newer Forkling",
        path.display()
    )]
    UnknownVersion { path: PathBuf, found: u32, known: u32 },
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
    /// The bucket failed, and trying again later may help.
    #[error("{0}")]
    Unavailable(String),
    #[error("it is not a sound export of Forkling's: {0}")]
    BadExport(String),
    #[error("{count} pages from page {first} do not fit in {pages} pages")]
    OutOfRange { first: u64, count: u64, pages: u32 },
}

impl Error {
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
