//! The messages with which the host compares two guests.

use serde::{Deserialize, Serialize};

/// Paths here are absolute, with `\` and each byte that is not UTF-8 written as `\xNN`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum SurveyRequest {
    /// Stops all processes but the agent, for good. Answered by `Done`.
    Hold,
    /// Answered by a `Surveyed` for each of `paths` that exists and all on the disk beneath it, then `Done`.
    Files { paths: Vec<String> },
    /// Answered by `DATA` and `END`.
    Read { path: String },
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Surveyed {
    pub path: String,
    /// As in `st_mode`: the type and the permissions.
    pub mode: u32,
    pub owner: (u32, u32),
    pub size: u64,
    pub inode: u64,
    /// When its contents or attributes last changed, which no program can set. In nanoseconds since 1970.
    pub changed: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}
