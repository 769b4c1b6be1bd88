//! What can go wrong with a machine or its worker.

use std::io;

use crate::End;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
    #[error("it is not an x86-64 kernel (a vmlinux or a bzImage): {0}")]
    NotAKernel(String),
    #[error("this machine's processor cannot run the saved guest: {0}")]
    UnsuitableCpu(String),
    #[error("this machine's processor is below the CPU baseline: it lacks {0}")]
    BeyondHost(String),
    #[error("the saved machine state is invalid: {0}")]
    InvalidState(String),
    #[error(transparent)]
    Devices(#[from] forkling_devices::Error),
    #[error(transparent)]
    Snapshot(#[from] forkling_snapshot::Error),
    #[error("its guest is waiting for a page: {0}")]
    Waiting(String),
    #[error("{0}")]
    Ended(End),
}

/// Names the operation that an operating system error came from.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::System { action, cause: cause.into() })
    }
}

/// For a library's error that is not an operating system's.
pub(crate) fn other(cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(cause.to_string())
}
