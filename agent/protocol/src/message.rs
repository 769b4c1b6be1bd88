//! The JSON messages. Unknown fields are ignored, and every enum has a place for unknown variants.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::context::{ContextInfo, ContextOperation, Eval, Evaluation};
use crate::error::Failure;
use crate::image::{Defaults, ImageRequest};
use crate::job::{Exit, JobInfo, JobRequest, Joined, Process};
use crate::survey::{SurveyRequest, Surveyed};
use crate::tree::{Change, Details, TreeRequest};

/// The guest's vsock port on which the agent listens.
pub const PORT: u32 = 1024;

/// Raised with every change, so that a host can tell what an old agent would ignore.
pub const VERSION: u32 = 2;

/// The first frame of every connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub version: u32,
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
    Interrupt { context: Option<String>, id: Option<u64> },
    /// `env` is the sandbox's environment, for an interpreter that this starts.
    Context { operation: ContextOperation, env: BTreeMap<String, String> },
    /// See [`TreeRequest`].
    Tree(TreeRequest),
    /// See [`ImageRequest`].
    Image(ImageRequest),
    /// See [`SurveyRequest`].
    Survey(SurveyRequest),
    /// Answered by one `Change` for each since the last poll, then `Done`.
    PollWatcher { id: String },
    /// Answered by `Done`.
    RemoveWatcher { id: String },
    /// Connects to a TCP port on the guest's loopback address. Answered by `Done`, after which the
    /// connection carries that port's bytes, unframed.
    Dial { port: u16 },
    /// Makes the disk whole by itself and holds up writes to it, or lets them go on. Answered by `Done`.
    Freeze { frozen: bool },
    /// Answered by `Metrics`.
    Metrics,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Reply {
    Done,
    Failed(Failure),
    Started(Started),
    Joined(Joined),
    Job(JobInfo),
    Exited(Exit),
    Process(Process),
    /// A notebook's cell has got its turn, and is its interpreter's `count`th.
    Began {
        count: u64,
    },
    Evaluated(Evaluation),
    Context(ContextInfo),
    Details(Details),
    Defaults(Defaults),
    Surveyed(Surveyed),
    Change(Change),
    Watcher {
        id: String,
    },
    Metrics(Metrics),
    Skipped {
        path: String,
    },
    /// From a newer agent, and to be passed over.
    #[serde(other)]
    Unknown,
}

/// Sent after boot and after every restore, before any other request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    pub unix_nanos: u64,
    /// Fresh randomness for the guest kernel's generator.
    pub seed: [u8; 32],
    /// Present when the guest becomes a new sandbox, which also reseeds its interpreters and runs its hooks.
    pub identity: Option<Identity>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The kernel keeps the first 64 bytes.
    pub hostname: String,
    /// 32 lower-case hexadecimal digits.
    pub machine_id: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Started {
    /// The agent's [`VERSION`](crate::VERSION).
    pub version: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    /// The time of all processors since boot, in ticks, and how much of it they were busy.
    pub cpu_ticks: u64,
    pub cpu_busy_ticks: u64,
    pub memory_bytes: u64,
    pub memory_used_bytes: u64,
    pub memory_cache_bytes: u64,
    pub disk_bytes: u64,
    pub disk_used_bytes: u64,
}
