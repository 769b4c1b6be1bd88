//! The JSON messages. Unknown fields are ignored, and every enum has a place for unknown variants.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Change, ContextInfo, ContextOperation, Defaults, Details, ImageRequest, JobInfo, JobRequest, Joined,
    Notebook, SurveyRequest, Surveyed, TreeRequest,
};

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
    /// Answered by `Attached`, then, unless detached, by output and `Exited`. Meanwhile `DATA`
    /// frames from the host are the command's input, and `END` closes it.
    Spawn(Command),
    /// Like `Spawn`, for an earlier command. `offset` counts the bytes of both output streams.
    Attach { pid: u32, offset: u64 },
    /// Signals a command's process group, or any other process alone. `SIGKILL` reaches all that a command started.
    /// Answered by `Done`.
    Signal { pid: u32, signal: i32 },
    /// Answered by `Done`.
    Resize { pid: u32, size: TerminalSize },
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
    /// An operation on `path`, with the rights of `user` and relative to their home.
    File { path: String, user: Option<String>, operation: FileOperation },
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
pub enum FileOperation {
    /// Answered by `Entry`. A link is described, not followed.
    Stat,
    /// Answered by one `Entry` for each, then `Done`.
    List,
    /// Answered by `DATA` and `END`.
    Read,
    /// Followed by `DATA` and `END`, and answered by `Done`. The file is replaced whole or not at all.
    Write {
        mode: Option<u32>,
    },
    /// Makes missing parents too. Answered by `Done`, as are `Remove` and `Rename`.
    MakeDir,
    Remove {
        recursive: bool,
    },
    Rename {
        to: String,
    },
    /// Answered by a tar archive in `DATA`, a `Skipped` for each special file, and `END`.
    Pack,
    /// Followed by a tar archive in `DATA` and `END`, and answered by `Done`. If the path is a
    /// folder, the copy goes into it under `name`, or without a name is merged with it.
    Unpack {
        name: Option<String>,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Reply {
    Done,
    Failed(Failure),
    Started(Started),
    /// Output follows from `offset`, which is past the one asked for if bytes were dropped.
    Attached {
        pid: u32,
        offset: u64,
    },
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
    Entry(Entry),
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

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Command {
    /// The program and its arguments; if empty, the user's login shell.
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// By default, and relative to, the image's working folder or else the user's home.
    pub cwd: Option<String>,
    /// `NAME`, `UID`, or either with `:GROUP`; by default root.
    pub user: Option<String>,
    /// Whether input may be sent. If not, the command reads `/dev/null`.
    pub stdin: bool,
    pub terminal: Option<TerminalSize>,
    /// After this much of the guest's running time, the command and all that it started are killed.
    pub timeout_ms: Option<u64>,
    pub detach: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// How a command ended: with a `code` or by a `signal`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exit {
    pub code: Option<u8>,
    pub signal: Option<u8>,
    pub timed_out: bool,
}

impl Exit {
    /// As a shell has it: 128+N for a signal, and 124 for the time-out.
    pub fn shell_code(self) -> Option<u8> {
        if self.timed_out { Some(124) } else { self.code.or_else(|| self.signal?.checked_add(128)) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub user: String,
    /// The kernel's letter, such as `R` or `S`.
    pub state: String,
    pub resident_bytes: u64,
    pub cpu_ms: u64,
    /// Since the guest booted.
    pub started_ms: u64,
    pub command: String,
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

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Eval {
    pub code: String,
    /// Each context is an interpreter of its own; by default the one named `default`.
    pub context: Option<String>,
    /// Chosen by the caller, to aim an `Interrupt` at this evaluation even while it waits its turn.
    /// It must be new each time, since an `Interrupt` also holds for an evaluation that has yet to arrive.
    pub id: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notebook: Option<Notebook>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Evaluation {
    /// The text of the last expression's value, unless that was `None`.
    pub value: Option<String>,
    pub error: Option<Exception>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exception {
    pub name: String,
    pub value: String,
    /// As Python prints it, name and value included.
    pub traceback: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    /// As in `st_mode`: the type and the permissions.
    pub mode: u32,
    pub size: u64,
    pub uid: u32,
    pub gid: u32,
    pub modified_unix_seconds: i64,
    pub link_target: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// The agent is older than the request.
    Unsupported,
    Invalid,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ProgramNotFound,
    NotExecutable,
    UnknownUser,
    DiskFull,
    /// One of the agent's own limits was reached.
    Exhausted,
    #[serde(other)]
    Other,
}
