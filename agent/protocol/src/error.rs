//! The ways in which a conversation with the other side fails.

use std::io;

use crate::Failure;
use crate::frame::MAX_PAYLOAD;

/// Why an operation did not finish. The text may quote the guest: escape it before showing it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the connection to the guest ended early: the sandbox was paused, removed or stopped")]
    Disconnected,
    #[error("cannot talk to the guest's agent")]
    Io(#[source] io::Error),
    #[error("a message of {0} bytes is over the limit of {MAX_PAYLOAD}")]
    TooLarge(usize),
    #[error("malformed message: {0}")]
    Malformed(String),
    #[error("the guest's agent sent an answer that does not fit the request")]
    Unexpected,
    /// The host could not read what it was to send, or store what it received.
    #[error(transparent)]
    Local(io::Error),
    /// The agent understood the request and could not carry it out.
    #[error(transparent)]
    Failed(#[from] Failure),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, NotConnected, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionAborted | ConnectionReset | NotConnected | UnexpectedEof => {
                Self::Disconnected
            }
            _ => Self::Io(error),
        }
    }
}
