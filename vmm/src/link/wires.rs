//! The sockets of a guest's serial port and network card.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use crate::{Doing, Result};

/// The daemon's ends.
pub(crate) struct Wires {
    pub console: Arc<UnixStream>,
    pub network: Arc<OwnedFd>,
}

impl Wires {
    /// Also returns the worker's ends, in the same order.
    pub fn new() -> Result<(Self, [OwnedFd; 2])> {
        let pair = |kind| {
            socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)
                .doing("create a socket for a worker")
        };
        let (console, their_console) = pair(SocketType::STREAM)?;
        let (network, their_network) = pair(SocketType::SEQPACKET)?;
        let ours = Self { console: Arc::new(console.into()), network: network.into() };
        Ok((ours, [their_console, their_network]))
    }
}
