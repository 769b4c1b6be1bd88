//! The API for files: operations on a user's behalf, and watching folders.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Root, by number, since an image may have no accounts.
pub(crate) const ROOT: &str = "0";

/// An operation with root's rights. What it makes belongs to `owner`, whose home is where paths start.
///
/// `Replace`, `Pack` and `Unpack` have only the owner's rights.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TreeRequest {
    /// Absolute, or relative to the owner's home.
    pub path: String,
    /// By default the image's user, else `user`, else root.
    pub owner: Option<String>,
    /// What to do there.
    pub operation: TreeOperation,
}

impl TreeRequest {
    /// An operation on root's behalf.
    pub fn as_root(path: &str, operation: TreeOperation) -> Self {
        Self { path: path.to_owned(), owner: Some(ROOT.to_owned()), operation }
    }
}

/// `Upload`, `MakeDir` and `Move` make missing parents too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum TreeOperation {
    /// Answered by `Details`.
    Describe,
    /// Answered by `Details` for each entry, by name and with a folder before its contents, then `Done`.
    Walk {
        /// How many levels to list. With 1, only the folder's own entries.
        depth: u32,
    },
    /// As `Download`, without the first `offset` bytes. Since version 2.
    DownloadFrom {
        /// Where to begin.
        offset: u64,
    },
    /// Answered by `DATA` and `END`.
    Download,
    /// Followed by `DATA` and `END`, and answered by `Details`. An old file is rewritten in place, after `END`.
    Upload {
        /// Replaces the file's [`Details::metadata`].
        metadata: BTreeMap<String, String>,
    },
    /// Followed by `DATA` and `END`, and answered by `Done`. Puts a new file in the old one's place, whole or not at all.
    /// It keeps the old one's owner, and without a `mode` its mode. Since version 2.
    Replace {
        /// The permissions.
        mode: Option<u32>,
    },
    /// Answered by a tar archive in `DATA`, a `Skipped` for each special file, and `END`. Since version 2.
    Pack,
    /// Followed by a tar archive in `DATA` and `END`, and answered by `Done`. If the path is a
    /// folder, the copy goes into it under `name`, or without a name is merged with it. Since version 2.
    Unpack {
        /// The copy's name inside a folder.
        name: Option<String>,
    },
    /// Answered by `Details`, or by `Done` if the folder was there.
    MakeDir,
    /// Answered by `Details`.
    Move {
        /// The new path.
        to: String,
    },
    /// Removes whatever is there, if anything. Answered by `Done`.
    Remove,
    /// Answered by `Done`, then by a `Change` for each, until the connection ends.
    Watch(WatchOptions),
    /// Answered by `Watcher`, which gathers changes until it is removed.
    CreateWatcher(WatchOptions),
    /// One that this version does not know.
    #[serde(other)]
    Unknown,
}

/// How to watch a folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatchOptions {
    /// Whether folders inside it are watched too.
    pub recursive: bool,
    /// Whether each change comes with [`Change::details`].
    pub with_details: bool,
}

/// A link is described by what it leads to, unless that is nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Details {
    /// The absolute path.
    pub path: String,
    /// As in `st_mode`: the type and the permissions.
    pub mode: u32,
    /// Its length in bytes.
    pub size: u64,
    /// The user's name or number.
    pub owner: String,
    /// The group's name or number.
    pub group: String,
    /// When its contents last changed.
    pub modified_unix_seconds: i64,
    /// The fraction of that second.
    pub modified_nanos: u32,
    /// Where it leads, if it is a link.
    pub link_target: Option<String>,
    /// The extended attributes under `user.e2b.`, without that prefix.
    pub metadata: BTreeMap<String, String>,
}

/// Something that happened in a watched folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// The path from the watched folder.
    pub name: String,
    /// What happened.
    pub kind: ChangeKind,
    /// As they are when the change is reported.
    pub details: Option<Details>,
}

/// The types of [`Change`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    /// Also the new name of something that was moved.
    Created,
    /// Its contents changed.
    Written,
    /// It was deleted.
    Removed,
    /// The old name of something that was moved.
    MovedAway,
    /// Its mode, owner or times changed.
    Attributes,
    /// One that this version does not know.
    #[serde(other)]
    Unknown,
}
