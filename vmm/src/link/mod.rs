//! The sockets between the daemon and a worker, and what goes over them.

mod channel;
mod daemon;
mod disk;
mod messages;

pub(crate) use channel::{Channel, Wires};
pub(crate) use daemon::{DAEMON, end, fail};
pub use disk::Flusher;
pub(crate) use disk::{DiskServer, RemoteDisk};
pub(crate) use messages::{Prepare, Reply, Request};
