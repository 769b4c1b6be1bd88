//! Folders of the host, mounted in a guest.
//!
//! The agent is the FUSE server, and keeps all the state of a mount, so that state is saved, forked and rolled back
//! with the guest's memory. The host keeps none that matters: each [`Operation`] names its file by path and id.
//!
//! Operations and answers are postcard in `DATA` frames, one at a time. Paused guests depend on that encoding, so
//! variants may only be appended, and no field may change.

use std::io::{Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use serde_bytes::ByteBuf;

use crate::error::Error;
use crate::frame::Kind;
pub use crate::mount::{MountPoint, VolumeRequest};
use crate::stream::{read_frame, write_frame};

/// The id of a mount's top folder.
pub const ROOT_ID: u64 = 1;
/// The most bytes that one operation reads or writes.
pub const MAX_TRANSFER: u32 = 1 << 20;

/// A file, as the guest last saw it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// From the top folder, without a slash at either end.
    pub path: ByteBuf,
    /// As in its [`Attributes`].
    pub id: u64,
}

/// A name in a folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// The folder.
    pub folder: Node,
    /// The name.
    pub name: ByteBuf,
}

/// A user and a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// The user's number.
    pub uid: u32,
    /// The group's.
    pub gid: u32,
}

/// Seconds since 1970, and nanoseconds.
pub type Time = (i64, u32);

/// What `stat` gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    /// Stays the same through renames, and is not given to another file.
    pub id: u64,
    /// The type and the permissions.
    pub mode: u32,
    /// Without one, it belongs to whoever asks.
    pub owner: Option<Owner>,
    /// In bytes.
    pub size: u64,
    /// How many names it has.
    pub links: u32,
    /// The last access, modification and change.
    pub times: [Time; 3],
}

/// The attributes to set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    /// The permissions.
    pub mode: Option<u32>,
    /// The user and the group.
    pub owner: Option<Owner>,
    /// In bytes.
    pub size: Option<u64>,
    /// The last access and modification.
    pub times: [Option<Time>; 2],
}

/// What to make.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NewNode {
    /// An empty file, which is left open.
    File,
    /// A folder.
    Folder,
    /// A symbolic link with this target.
    Link(ByteBuf),
}

/// What the guest asks of the host. Each says which [`Answer`] it gets, unless it fails.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Operation {
    /// `Attributes`.
    LookUp(Place),
    /// `Attributes`. `is_open` allows a search for a file that has moved.
    Describe { node: Node, is_open: bool },
    /// `Attributes`.
    Update { node: Node, is_open: bool, update: Update },
    /// `Data`.
    ReadLink(Node),
    /// `Attributes`. Fails if the name is taken.
    Create { place: Place, kind: NewNode, mode: u32, owner: Owner },
    /// `Attributes`. Gives a file another name.
    Link { node: Node, place: Place },
    /// `Done`. `open` are the ids of the guest's open files that may have that name, and must outlive it.
    Remove { place: Place, is_folder: bool, open: Vec<u64> },
    /// `Done`. The flags are those of `renameat2`, and `open` is as above, for the file that is replaced.
    Rename { from: Place, to: Place, flags: u32, open: Vec<u64> },
    /// `Done`.
    Open { node: Node, write: bool },
    /// `Done`. The guest has closed its last descriptor of that file.
    Close(u64),
    /// `Data`.
    Read { node: Node, offset: u64, len: u32 },
    /// `Done`. Without an offset, it appends.
    Write { node: Node, offset: Option<u64>, data: ByteBuf },
    /// `Done`, once the file or folder is durable.
    Sync(Node),
    /// `Entries`: the next ones, in the order of their names, and none at the end.
    List { node: Node, after: ByteBuf },
    /// `Space`.
    Space,
}

impl Operation {
    /// Whether doing it twice is the same as doing it once.
    pub fn is_idempotent(&self) -> bool {
        !matches!(
            self,
            Self::Create { .. }
                | Self::Link { .. }
                | Self::Remove { .. }
                | Self::Rename { .. }
                | Self::Write { offset: None, .. }
        )
    }
}

/// What the host answers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// With Linux's number for the error.
    Failed(i32),
    /// It succeeded.
    Done,
    /// Describes a file.
    Attributes(Attributes),
    /// The bytes that were asked for.
    Data(ByteBuf),
    /// Names, each with its file's id and mode.
    Entries(Vec<(ByteBuf, u64, u32)>),
    /// The size, and what is free of it, in bytes.
    Space(u64, u64),
}

/// Sends an operation or an answer.
pub fn send(stream: &mut impl Write, message: &impl Serialize) -> Result<(), Error> {
    let bytes = postcard::to_stdvec(message).map_err(|error| Error::Malformed(error.to_string()))?;
    write_frame(stream, Kind::DATA, &bytes)
}

/// Waits for one.
pub fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> Result<T, Error> {
    postcard::from_bytes(&read_frame(stream)?.payload).map_err(|error| Error::Malformed(error.to_string()))
}
