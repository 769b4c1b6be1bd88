//! What the daemon and a worker say to each other. Both are the same build, so nothing here is versioned.

use std::ops::Range;

use forkling_devices::Section;
use forkling_snapshot::{MapOp, Window};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{Confinement, End, MachineSpec};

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
    Restore { prefault: Vec<Range<u32>>, sections: Vec<Section>, disk_size: u64 },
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
    Connect { port: u32, is_background: bool },
    /// Answered by `IdleTime`.
    IdleTime,
    /// Try to get at these processes and at the layer that comes with it. Answered by `Probed`.
    ProbeConfinement([i32; 2]),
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
    IdleTime(std::time::Duration),
    Probed(Confinement),
    /// The worker is about to exit. This may come at any time.
    Ended(End),
}
