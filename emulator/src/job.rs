//! What the process outside and the first process inside agree on: the job, its paths and the addresses.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The emulated host's address on QEMU's private network.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);

/// Where connections from the real machine's loopback address seem to come from.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);

/// Passes queries on to the real machine's name server.
pub(crate) const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);

/// How much slower guests are than on hardware KVM, in round figures.
pub const SLOWDOWN: &str = "10 to 50 times slower";

pub(crate) const INIT_ARGUMENT: &str = "__forkling-emulated-init";
pub(crate) const PROGRAM: &str = "/forkling/forkling";
pub(crate) const JOB: &str = "/forkling/job.json";
/// The first process prints this and the program's exit code last.
pub(crate) const EXIT_MARKER: &str = "forkling-emulated-exit ";

/// What to run inside.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Job {
    /// A program that calls `run_init_if_asked`, to be the first process. By default this one.
    pub init: Option<PathBuf>,
    /// The program that gets the arguments, in one of the shares. By default the same as `init`.
    pub program: Option<PathBuf>,
    /// The program's arguments, without its name.
    pub arguments: Vec<String>,
    /// Variables to set for the program. It inherits none from this machine.
    pub environment: Vec<(String, String)>,
    /// Folders of this machine, which appear inside under the same paths.
    pub shares: Vec<Share>,
    /// Offer XSAVE, although guests find it broken and warn. Firecracker refuses a host without it.
    pub xsave: bool,
    /// Let it connect out, and resolve names as this machine does.
    pub egress: bool,
    /// Advance its clock by one nanosecond for each instruction, in its kernel, its programs and their guests
    /// alike. Idle time still passes in real time. It runs at about half the usual speed.
    pub counted_clock: bool,
    /// Mount debugfs, where KVM has each VM's counters.
    pub debugfs: bool,
}

/// A folder of this machine that is mounted inside over 9p.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    /// Its absolute path, which is the same on both sides.
    pub path: PathBuf,
    /// Whether it can be written, and how it is cached.
    pub access: Access,
}

/// Uncached, 9p moves a page a request, about 10 MB/s. So contents are cached where that is safe. Names
/// and attributes never are, and new files from outside always appear, except with [`Access::Frozen`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// Read-only, for files that never change.
    Read,
    /// Read-only, with names and attributes cached too, so that a second look at a file waits for nothing.
    Frozen,
    /// A write is outside when it returns, or has failed.
    WriteThrough,
    /// A write is outside only after `fsync`.
    WriteBack,
}
