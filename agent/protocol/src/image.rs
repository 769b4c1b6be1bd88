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
    /// Answered by a selection in `DATA` and `END`. The sources are paths from the root, with
    /// wildcards. As in COPY, a folder stands for its contents, and a link for what it leads to.
    Gather {
        /// What to take.
        sources: Vec<String>,
    },
    /// Makes the working folder if it is missing, for the user. Answered by `Done`.
    SetDefaults(Defaults),
    /// Answered by `Defaults`.
    Defaults,
    /// One that this version does not know.
    #[serde(other)]
    Unknown,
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
    /// In place of the tar's permissions.
    pub mode: Option<u32>,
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
