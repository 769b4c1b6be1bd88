//! Building a guest's disk from an image's layers and a Dockerfile's steps.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Files are read and written as root, on the disk itself, beneath whatever is mounted on it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum ImageRequest {
    /// Followed by a tar with whiteouts in `DATA` and `END`, and answered by `Done`.
    Layer,
    /// Followed by a *selection* in `DATA` and `END`, and answered by `Done`. A selection is a tar of
    /// one file, or else of the folder `.` and then what goes into the destination.
    Place(Placement),
    /// Answered by a selection in `DATA` and `END`.
    Gather(Choice),
    /// Followed by a secret's bytes, or none, in `DATA` and `END`, and answered by `Done`.
    Mount(Mount),
    /// Undoes every `Mount`, and removes [`STAGING`]. Answered by `Done`.
    Unmount,
    /// Makes the working folder if it is missing, for the user. Answered by `Done`.
    SetDefaults(Defaults),
    /// Answered by `Defaults`.
    Defaults,
    /// One that this version does not know.
    #[serde(other)]
    Unknown,
}

/// What a COPY takes. A folder stands for its contents, and a link for what it leads to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Choice {
    /// Paths from the root, with wildcards.
    pub sources: Vec<String>,
    /// Whether each keeps its path, from its `/./` on if it has one. `**` then stands for any folders.
    pub parents: bool,
    /// Patterns for the names in the selection that are left out.
    pub exclude: Vec<String>,
}

/// The folder on the disk that holds the files of a step's mounts.
pub const STAGING: &str = "/.forkling-mounts";

/// Something that one step sees.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// What is mounted.
    pub source: MountSource,
    /// A path from the root. If it is missing, it is there only until `Unmount`.
    pub target: String,
    /// Whether writes to it fail.
    pub read_only: bool,
    /// In place of the source's user and group.
    pub owner: Option<(u32, u32)>,
    /// In place of its permissions.
    pub mode: Option<u32>,
}

/// The types of [`Mount`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountSource {
    /// What has been placed in [`STAGING`], or else an empty folder there.
    Staged {
        /// Its name there.
        name: String,
    },
    /// An empty folder in memory.
    Memory {
        /// How much it may hold.
        bytes: Option<u64>,
    },
    /// A file in memory.
    Secret,
}

/// Where and how a selection lands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Placement {
    /// A path from the root; missing folders are made. One file goes into it if it ends in `/` or
    /// `/.` or is a folder, and otherwise gets this name.
    pub destination: String,
    /// `NAME`, `UID`, or either with `:GROUP`, in place of the tar's owners.
    pub owner: Option<String>,
    /// A change to the tar's permissions, as `chmod` takes it.
    pub mode: Option<String>,
}

/// What an image says about its commands. It is kept on the disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Defaults {
    /// For commands and interpreters, whose own variables override these.
    pub env: BTreeMap<String, String>,
    /// For `Job` and `Tree` requests that name no user.
    pub user: Option<String>,
    /// Where commands work, in place of the user's home. An absolute path.
    pub workdir: Option<String>,
}
