//! The API for processes. A *job* is a command that the agent started. It outlives the connections that follow it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Only `Follow` finds a command that has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum JobRequest {
    /// Answered like `Follow`. Without a user, the command runs as the image's, else `user`, else root.
    Start {
        command: Command,
        /// Variables that the command's own override, and that `List` leaves out.
        base_env: BTreeMap<String, String>,
        tag: Option<String>,
    },
    /// Answered by `Joined`, the output that no [`Receipt`] has covered yet, and `Exited`.
    Follow {
        job: Selector,
    },
    /// Answered by one `Job` for each, then `Done`.
    List,
    /// Answered by `Joined`, and then by `Done` for each `DATA` frame that the command has taken.
    Input {
        job: Selector,
    },
    /// Answered by `Done`, as are `Signal` and `Resize`.
    CloseInput {
        job: Selector,
    },
    Signal {
        job: Selector,
        signal: i32,
    },
    Resize {
        job: Selector,
        size: TerminalSize,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Selector {
    Pid(u32),
    /// The latest command with this tag, a running one before any other.
    Tag(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joined {
    pub pid: u32,
    /// Random, since a pid can come round again.
    pub key: u64,
    pub terminal: bool,
    /// Where the output that follows begins.
    pub offset: u64,
}

/// From the host while it follows a command: the output before `offset` has been passed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub offset: u64,
    /// The host will not come back, so once this connection ends, the command need not wait for it.
    pub last: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobInfo {
    pub pid: u32,
    pub tag: Option<String>,
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Command {
    /// The program and its arguments; if empty, the user's login shell.
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// By default, and relative to, the image's working folder or else the user's home. `~` is the home.
    pub cwd: Option<String>,
    /// `NAME`, `UID`, or either with `:GROUP`. [`client::spawn`](crate::client::spawn) makes root the default.
    pub user: Option<String>,
    /// Whether input may be sent. If not, the command reads `/dev/null`.
    pub stdin: bool,
    pub terminal: Option<TerminalSize>,
    /// After this much of the guest's running time, the command and all that it started are killed.
    pub timeout_ms: Option<u64>,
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
