//! The API for processes. A *job* is a command that the agent started. It outlives the connections that follow it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Only `Follow` finds a command that has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum JobRequest {
    /// Answered like `Follow`. Without a user, the command runs as the image's, else `user`, else root.
    Start {
        /// What to run.
        command: Command,
        /// Variables that the command's own override, and that `List` leaves out.
        base_env: BTreeMap<String, String>,
        /// A name by which to select it later.
        tag: Option<String>,
    },
    /// Answered by `Joined`, the output that no [`Receipt`] has covered yet, and `Exited`.
    Follow {
        /// Which command.
        job: Selector,
    },
    /// Answered by one `Job` for each, then `Done`.
    List,
    /// Answered by `Joined`, and then by `Done` for each `DATA` frame that the command has taken.
    Input {
        /// Which command.
        job: Selector,
    },
    /// Answered by `Done`, as are `Signal` and `Resize`.
    CloseInput {
        /// Which command.
        job: Selector,
    },
    /// Signals a command's process group. `SIGKILL` reaches all that the command started.
    Signal {
        /// Which command.
        job: Selector,
        /// The signal's number.
        signal: i32,
    },
    /// Changes the size of a command's terminal.
    Resize {
        /// Which command.
        job: Selector,
        /// The new size.
        size: TerminalSize,
    },
    /// One that this version does not know.
    #[serde(other)]
    Unknown,
}

/// Picks a command.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Selector {
    /// The latest command with this process id.
    Pid(u32),
    /// The latest command with this tag, a running one before any other.
    Tag(String),
}

/// Tells a host which command it has reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joined {
    /// The command's process id.
    pub pid: u32,
    /// Random, since a pid can come round again.
    pub key: u64,
    /// Whether it runs on a terminal.
    pub terminal: bool,
    /// Where the output that follows begins.
    pub offset: u64,
}

/// From the host while it follows a command: the output before `offset` has been passed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    /// Counts the bytes of both output streams.
    pub offset: u64,
    /// The host will not come back, so once this connection ends, the command need not wait for it.
    pub last: bool,
}

/// Describes a running command, as it was asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobInfo {
    /// Its process id.
    pub pid: u32,
    /// The name that it was given.
    pub tag: Option<String>,
    /// Its program and arguments.
    pub argv: Vec<String>,
    /// Its own variables.
    pub env: BTreeMap<String, String>,
    /// Its working folder.
    pub cwd: Option<String>,
}

/// A program to run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Command {
    /// The program and its arguments; if empty, the user's login shell.
    pub argv: Vec<String>,
    /// Variables, which override the image's.
    pub env: BTreeMap<String, String>,
    /// By default, and relative to, the image's working folder or else the user's home. `~` is the home.
    pub cwd: Option<String>,
    /// `NAME`, `UID`, or either with `:GROUP`. [`client::spawn`](crate::client::spawn) makes root the default.
    pub user: Option<String>,
    /// Whether input may be sent. If not, the command reads `/dev/null`.
    pub stdin: bool,
    /// If present, it runs on a new terminal of this size.
    pub terminal: Option<TerminalSize>,
    /// After this much of the guest's running time, the command and all that it started are killed.
    pub timeout_ms: Option<u64>,
}

/// A terminal's size, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    /// The height.
    pub rows: u16,
    /// The width.
    pub columns: u16,
}

/// How a command ended: with a `code` or by a `signal`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exit {
    /// Its exit status.
    pub code: Option<u8>,
    /// The signal that killed it.
    pub signal: Option<u8>,
    /// Whether that was for its time-out.
    pub timed_out: bool,
}

impl Exit {
    /// As a shell has it: 128+N for a signal, and 124 for the time-out.
    pub fn shell_code(self) -> Option<u8> {
        if self.timed_out { Some(124) } else { self.code.or_else(|| self.signal?.checked_add(128)) }
    }
}

/// Any process in the guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its id.
    pub pid: u32,
    /// Its parent's id.
    pub parent: u32,
    /// Its effective user's name or number.
    pub user: String,
    /// The kernel's letter, such as `R` or `S`.
    pub state: String,
    /// The memory that it has in RAM.
    pub resident_bytes: u64,
    /// The processor time that it has used.
    pub cpu_ms: u64,
    /// Since the guest booted.
    pub started_ms: u64,
    /// Its command line, or else its name in brackets.
    pub command: String,
}
