//! Layers, extent maps, the userfaultfd pager and the compressed store. Nothing here knows of KVM.
//!
//! A [`Layer`] is an immutable set of pages, each at the page number it has in the guest. An [`Image`]
//! says which layer holds each page of a guest's memory or disk, and a [`Checkpoint`] is two images and
//! the machine's state. [`Memory`] and [`Disk`] are an image plus the pages written since.

mod archive;
mod checkpoint;
mod disk;
mod disk_log;
mod durable;
mod error;
mod failpoint;
mod header;
mod hints;
mod id;
mod layer;
mod layer_file;
mod layer_heap;
mod layer_ram;
mod map;
mod memory;
mod merge;
mod page;
mod page_pool;
mod parallel;
mod patience;
mod registry;
mod remote;
mod sharing;
mod store;
mod verify;
mod working_set;

pub use archive::Archive;
pub use checkpoint::{Checkpoint, Image};
pub use disk::Disk;
pub use disk_log::DiskLog;
pub use error::{Error, Result};
pub use failpoint::{FAILPOINT_VARIABLE, failpoint};
pub use id::{CheckpointId, LayerId};
pub use layer::Layer;
pub use memory::{
    Destination, GuestRam, Handles, MapOp, Memory, MemoryStats, Plan, ProcessId, Timing, Userfaultfd,
    UserfaultfdSource,
};
pub use merge::{Merge, MergeNeed};
pub use page::{PAGE_SIZE, Page, WINDOW_SIZE, Window};
pub use patience::Patience;
pub use remote::{Object, Remote};
pub use sharing::Manifest;
pub use store::{Pins, Sizes, Store};
pub use verify::Verifier;
