//! Commands for clients that come and go, and that keep no offsets of their own.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Command, TerminalSize};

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
    /// The host is hanging up on purpose, so the command need not wait for it to come back.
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
