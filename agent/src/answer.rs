//! Answers to the host: replies, and failures that name the operation.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use forkling_protocol::stream::write_message;
use forkling_protocol::{Error, Failure, FailureKind, Reply, VERSION};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

pub type Result<T> = std::result::Result<T, Error>;

/// Returns early with a failure of that kind and format, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            return Err(crate::answer::failure(forkling_protocol::FailureKind::$kind, format!($($message)+)));
        }
    };
}

pub fn failure(kind: FailureKind, message: impl Into<String>) -> Error {
    Failure::new(kind, message).into()
}

pub trait Context<T> {
    fn context(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let kind = match error.kind() {
                ErrorKind::NotFound => FailureKind::NotFound,
                ErrorKind::AlreadyExists => FailureKind::AlreadyExists,
                ErrorKind::PermissionDenied => FailureKind::PermissionDenied,
                ErrorKind::InvalidInput | ErrorKind::InvalidData => FailureKind::Invalid,
                ErrorKind::IsADirectory => FailureKind::Invalid,
                ErrorKind::StorageFull => FailureKind::DiskFull,
                _ => FailureKind::Other,
            };
            failure(kind, format!("{what}: {error}"))
        })
    }
}

pub type Connection = Arc<File>;

/// Whether the host has closed its side of the connection, or a restore has reset it.
pub fn has_hung_up(connection: &File) -> bool {
    let mut socket = [PollFd::new(connection, PollFlags::RDHUP)];
    retry_on_intr(|| poll(&mut socket, Some(&Timespec::default()))) == Ok(1)
}

/// Tells the host, if it is still there.
pub fn report(connection: &File, error: Error) {
    let mut failure = match error {
        Error::Failed(failure) => failure,
        other => Failure::new(FailureKind::Invalid, other.to_string()),
    };
    failure.message.truncate(failure.message.floor_char_boundary(8192));
    let _ = reply(connection, &Reply::Failed(failure));
}

pub fn reply(mut connection: &File, reply: &Reply) -> Result<()> {
    write_message(&mut connection, reply)
}

pub fn unsupported() -> Error {
    let message = format!("unsupported request: this sandbox's agent speaks protocol version {VERSION}");
    failure(FailureKind::Unsupported, message)
}
