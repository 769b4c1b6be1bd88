//! What can go wrong with a machine or its worker, and why a worker is gone.

use std::io;

use serde::{Deserialize, Serialize};

/// A result whose error is this crate's by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to build, run, save or restore a machine.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A system call or a request to KVM failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// The operation, as a phrase such as "create a vCPU".
        action: &'static str,
        /// The operating system's error.
        cause: io::Error,
    },
    /// The file to boot is no kernel. Holds the reason.
    #[error("it is not an x86-64 kernel (a vmlinux or a bzImage): {0}")]
    NotAKernel(String),
    /// A saved guest needs something that this host's processor lacks. Holds what that is.
    #[error(
        "this machine's processor cannot run the saved guest: {0}; `resume --reboot` and `fork --reboot` give back its files"
    )]
    UnsuitableCpu(String),
    /// This host cannot provide the chosen [`Baseline`](crate::Baseline). Holds the missing features.
    #[error("this machine's processor is below the CPU baseline: it lacks {0}")]
    BeyondHost(String),
    /// A machine's size or saved state is not one that can run.
    #[error("the saved machine state is invalid: {0}")]
    InvalidState(String),
    /// The devices could not be created, run or restored.
    #[error(transparent)]
    Devices(#[from] forkling_devices::Error),
    /// The guest's memory or disk could not be read, mapped or sealed.
    #[error(transparent)]
    Snapshot(#[from] forkling_snapshot::Error),
    /// The guest cannot be stopped while it waits for a bucket that fails. Holds the bucket's error.
    #[error("its guest is waiting for a page: {0}")]
    Waiting(String),
    /// The worker is gone.
    #[error("{0}")]
    Ended(End),
}

/// The reason for a worker's exit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum End {
    /// The guest turned its machine off.
    #[error("the guest powered off")]
    PowerOff,
    /// The guest asked for a reboot, as Linux also does after a panic.
    #[error("the guest shut down")]
    Reset,
    /// The guest broke its processor. Holds the cause.
    #[error("the guest crashed on {0}")]
    Crashed(String),
    /// The host's side failed, or the worker was killed. Holds the cause.
    #[error("{0}")]
    Failed(String),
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
