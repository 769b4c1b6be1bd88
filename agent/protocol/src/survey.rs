//! The messages with which the host compares two guests.

use serde::{Deserialize, Serialize};

/// Paths here are absolute, with `\` and each byte that is not UTF-8 written as `\xNN`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum SurveyRequest {
    /// Stops all processes but the agent, for good. Answered by `Done`.
    Hold,
    /// Answered by a `Surveyed` for each of `paths` that exists and all on the disk beneath it, then `Done`.
    Files {
        /// Where to begin.
        paths: Vec<String>,
    },
    /// Answered by `DATA` and `END`.
    Read {
        /// The file.
        path: String,
    },
    /// One that this version does not know.
    #[serde(other)]
    Unknown,
}

/// What it takes to tell whether a file has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Surveyed {
    /// Where it is.
    pub path: String,
    /// As in `st_mode`: the type and the permissions.
    pub mode: u32,
    /// User and group.
    pub owner: (u32, u32),
    /// Its length in bytes.
    pub size: u64,
    /// Its number in the file system.
    pub inode: u64,
    /// When its contents or attributes last changed, which no program can set. In nanoseconds since 1970.
    pub changed: i64,
    /// Where it leads, if it is a link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}
