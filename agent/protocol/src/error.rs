//! The ways in which a conversation with the other side fails.

use std::io;

use serde::{Deserialize, Serialize};

/// The hard limit on a frame's payload, checked before anything is allocated for it.
pub const MAX_PAYLOAD: usize = 4 << 20;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Why an operation did not finish. The text may quote the guest: escape it before showing it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The other side closed the connection.
    #[error("the connection to the guest ended early: the sandbox was paused, removed or stopped")]
    Disconnected,
    /// The stream failed in another way.
    #[error("cannot talk to the guest's agent")]
    Io(#[source] io::Error),
    /// A frame has this many bytes, which is over the limit.
    #[error("a message of {0} bytes is over the limit of {MAX_PAYLOAD}")]
    TooLarge(usize),
    /// A message does not parse.
    #[error("malformed message: {0}")]
    Malformed(String),
    /// A reply does not belong to the request.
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
        let ends = [BrokenPipe, ConnectionAborted, ConnectionReset, NotConnected, UnexpectedEof];
        if ends.contains(&error.kind()) { Self::Disconnected } else { Self::Io(error) }
    }
}

/// Why the agent could not carry a request out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The cause, for programs.
    pub kind: FailureKind,
    /// The cause, for people.
    pub message: String,
}

impl Failure {
    /// A failure of that kind.
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

/// The causes that a client may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// The agent is older than the request.
    Unsupported,
    /// The request makes no sense.
    Invalid,
    /// No such file, command, context or watcher.
    NotFound,
    /// The file is there already.
    AlreadyExists,
    /// The user lacks the rights.
    PermissionDenied,
    /// A command's program is missing.
    ProgramNotFound,
    /// A command's program is there, and cannot run.
    NotExecutable,
    /// The guest has no such account.
    UnknownUser,
    /// The guest's disk has no room.
    DiskFull,
    /// One of the agent's own limits was reached.
    Exhausted,
    /// Any other cause, including those of newer agents.
    #[serde(other)]
    Other,
}
