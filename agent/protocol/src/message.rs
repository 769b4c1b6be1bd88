//! The JSON messages. Unknown fields are ignored, and every enum has a place for unknown variants.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::context::{ContextInfo, ContextOperation, Eval, Evaluation};
use crate::error::Failure;
use crate::image::{Defaults, ImageRequest};
use crate::job::{Exit, JobInfo, JobRequest, Joined, Process};
use crate::mount::{MountPoint, VolumeRequest};
use crate::survey::{SurveyRequest, Surveyed};
use crate::tree::{Change, Details, TreeRequest};

/// The guest's vsock port on which the agent listens.
pub const PORT: u32 = 1024;

/// Raised with every change, so that a host can tell what an old agent would ignore.
pub const VERSION: u32 = 2;

/// The first frame of every connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// The host's [`VERSION`].
    pub version: u32,
    /// What the host wants.
    pub request: Request,
}

/// An operation. The agent may answer any of them, at any point, with [`Reply::Failed`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    /// Answered by `Started`.
    Start(Start),
    /// See [`JobRequest`].
    Job(JobRequest),
    /// Answered by one `Process` for each, then `Done`.
    Processes,
    /// Answered by output, then `Evaluated`. It does not start once the host has closed its side.
    Eval(Eval),
    /// Interrupts the evaluation with this id, or without one whichever runs. Answered by `Done`.
    Interrupt {
        /// By default the one named `default`.
        context: Option<String>,
        /// As in [`Eval::id`].
        id: Option<u64>,
    },
    /// `env` is the sandbox's environment, for an interpreter that this starts.
    Context {
        /// What to do.
        operation: ContextOperation,
        /// The sandbox's variables.
        env: BTreeMap<String, String>,
    },
    /// See [`TreeRequest`].
    Tree(TreeRequest),
    /// See [`ImageRequest`].
    Image(ImageRequest),
    /// See [`SurveyRequest`].
    Survey(SurveyRequest),
    /// See [`VolumeRequest`].
    Volume(VolumeRequest),
    /// Answered by one `Change` for each since the last poll, then `Done`.
    PollWatcher {
        /// The watcher's id.
        id: String,
    },
    /// Answered by `Done`.
    RemoveWatcher {
        /// The watcher's id.
        id: String,
    },
    /// Connects to a TCP port on the guest's loopback address. Answered by `Done`, after which the
    /// connection carries that port's bytes, unframed.
    Dial {
        /// The port in the guest.
        port: u16,
    },
    /// Makes the disk whole by itself and holds up writes to it, or lets them go on. Answered by `Done`.
    Freeze {
        /// Whether to hold writes up.
        frozen: bool,
    },
    /// Answered by `Done` if the guest has taken up all its [`Capacity`], and could take up a larger disk.
    Growth {
        /// Whether it must also be able to take up more memory.
        memory: bool,
    },
    /// Answered by `Metrics`.
    Metrics,
    /// One that this version does not know.
    #[serde(other)]
    Unknown,
}

/// A message from the agent. Each [`Request`] says which ones answer it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Reply {
    /// The operation is complete.
    Done,
    /// The operation failed, and nothing more follows.
    Failed(Failure),
    /// The guest is ready for requests.
    Started(Started),
    /// The command has been reached.
    Joined(Joined),
    /// One entry in the list of commands.
    Job(JobInfo),
    /// The command has ended.
    Exited(Exit),
    /// One entry in the list of processes.
    Process(Process),
    /// A notebook's cell has got its turn, and is its interpreter's `count`th.
    Began {
        /// Counted from 1.
        count: u64,
    },
    /// The cell has ended.
    Evaluated(Evaluation),
    /// Describes a context.
    Context(ContextInfo),
    /// Describes a file.
    Details(Details),
    /// What the image says about its commands.
    Defaults(Defaults),
    /// One file of a survey.
    Surveyed(Surveyed),
    /// One change in a watched folder.
    Change(Change),
    /// A watcher has been made.
    Watcher {
        /// Its name in later requests.
        id: String,
    },
    /// The guest's use of its resources.
    Metrics(Metrics),
    /// A copy has left out a device, a socket or a pipe.
    Skipped {
        /// That file's path.
        path: String,
    },
    /// From a newer agent, and to be passed over.
    #[serde(other)]
    Unknown,
}

/// Sent after boot and after every restore, before any other request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// The time to set the clock to.
    pub unix_nanos: u64,
    /// Fresh randomness for the guest kernel's generator.
    pub seed: [u8; 32],
    /// Present when the guest becomes a new sandbox, which also reseeds its interpreters and runs its hooks.
    pub identity: Option<Identity>,
    /// If this is more than at the last start, the guest takes it up before it answers.
    pub capacity: Option<Capacity>,
    /// The mounts that the host attaches. Any others are unmounted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<MountPoint>,
    /// The certificate of an authority to trust, in PEM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub authority: Option<String>,
}

/// What the machine has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    /// The physical addresses of its RAM.
    pub memory: Vec<Range<u64>>,
    /// The size of its disk.
    pub disk_bytes: u64,
}

/// What tells one sandbox from another, inside it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The kernel keeps the first 64 bytes.
    pub hostname: String,
    /// 32 lower-case hexadecimal digits.
    pub machine_id: String,
}

/// The answer to [`Start`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Started {
    /// The agent's [`VERSION`](crate::VERSION).
    pub version: u32,
}

/// The guest's use of its resources, as its kernel counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    /// The time of all processors since boot, in ticks, and how much of it they were busy.
    pub cpu_ticks: u64,
    /// The busy part of `cpu_ticks`.
    pub cpu_busy_ticks: u64,
    /// All of its memory.
    pub memory_bytes: u64,
    /// The memory that is not available.
    pub memory_used_bytes: u64,
    /// The memory in its page cache.
    pub memory_cache_bytes: u64,
    /// The size of its file system.
    pub disk_bytes: u64,
    /// The space in use there.
    pub disk_used_bytes: u64,
}
