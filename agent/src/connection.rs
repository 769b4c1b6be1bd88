//! The agent's side of one connection from the host.

use std::fs::File;
use std::sync::Arc;

use forkling_protocol::stream::write_message;
use forkling_protocol::{Error, Failure, FailureKind, Reply, VERSION};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use crate::failure::{Result, failure};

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
