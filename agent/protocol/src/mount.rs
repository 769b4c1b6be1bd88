//! The requests that set up and hold the mounts of host folders.

use serde::{Deserialize, Serialize};

/// What the host asks of the agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "operation", rename_all = "snake_case")]
pub enum VolumeRequest {
    /// Mounts it unless it is mounted. Answered by `Done`, after which the connection carries its operations.
    Attach(MountPoint),
    /// Answered by `Done` once no operation is under way. None begins until the host sends a byte. If the connection
    /// ends instead, the guest has been restored, and its mounts wait to be attached again.
    Hold,
    /// One that this version does not know.
    #[serde(other)]
    Unknown,
}

/// One mount of a guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountPoint {
    /// An absolute path in the guest.
    pub path: String,
    /// What is mounted. Only its equality matters.
    pub source: String,
    /// Whether writes are refused.
    pub read_only: bool,
}
