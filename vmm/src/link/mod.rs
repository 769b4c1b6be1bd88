//! What the daemon and a worker say to each other. Both are the same build, so nothing here is versioned.

mod channel;
mod disk;
mod wires;

use std::fmt;
use std::ops::Range;

pub(crate) use channel::Channel;
pub use disk::Flusher;
pub(crate) use disk::{DiskServer, RemoteDisk};
use forkling_devices::Section;
use forkling_snapshot::{MapOp, Window};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
pub(crate) use wires::Wires;

use crate::{Confinement, MachineSpec};

/// The first message. With it: `/dev/kvm`, the disk, console and network sockets, and perhaps `/dev/userfaultfd`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Prepare {
    pub spec: MachineSpec,
    pub msr_indices: Vec<u32>,
    pub lazy: bool,
    pub daemon: i32,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// With the kernel's file. Answered by `Done`.
    Boot { initrd: ByteBuf, command_line: String, disk_size: u64 },
    /// With the layers' memfds. Answered by `Done`.
    Map(Vec<MapOp>),
    /// Has KVM map these runs of pages. Answered by `Done`.
    Prefault(Vec<Range<u32>>),
    /// Prefaults, restores and starts. Answered by `Done`.
    Restore { prefault: Vec<Range<u32>>, sections: Vec<Section> },
    /// Answered by `Stopped`.
    Stop,
    /// Lets a stopped guest run on. Not answered.
    Start,
    /// Ends a stopped guest's connections, so that it can be restored later. With a new console and network
    /// socket. Not answered.
    Park,
    /// Turns on huge pages for windows of zeros. Not answered.
    HugePages,
    /// Answered by `Released`.
    Released,
    /// With the stream to join to this vsock port. Not answered.
    Connect(u32),
    /// Answered by `Silence`.
    Silence,
    /// Try to get at these processes and at the layer that comes with it. Answered by `Tried`.
    Try([i32; 2]),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    /// With the pagemap, the memory file, and the userfaultfd if memory is lazy.
    Prepared {
        address: u64,
        tracks_writes: bool,
    },
    Done,
    Stopped {
        sections: Vec<Section>,
        released: Vec<Window>,
    },
    /// The windows that the guest has given back since they were last reported.
    Released(Vec<Window>),
    /// How long the guest has had no connection.
    Silence(std::time::Duration),
    Tried(Confinement),
    /// A worker's last words, which may come at any time.
    Ended(End),
}

/// Why a worker is gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    PowerOff,
    /// The guest asked for a reboot, as Linux also does after a panic.
    Reset,
    /// The guest broke its processor. Holds the cause.
    Crashed(String),
    /// The host's side failed, or the worker was killed. Holds the cause.
    Failed(String),
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PowerOff => f.write_str("the guest powered off"),
            Self::Reset => f.write_str("the guest shut down"),
            Self::Crashed(cause) => write!(f, "the guest crashed on {cause}"),
            Self::Failed(cause) => f.write_str(cause),
        }
    }
}
