//! Snapshots of a guest's memory and disk: layers, extent maps, the userfaultfd pager and the compressed store.
//! Nothing here knows of KVM.
//!
//! - A [`Layer`] is an immutable set of 4 KiB pages, each at the page number it has in the guest.
//! - An [`Image`] says which layer holds each page of a guest's memory or disk. Other pages are zeros.
//! - A [`Checkpoint`] is two images and the machine's state.
//! - [`Memory`] and [`Disk`] are an image plus the pages written since. To *seal* one is to turn those pages
//!   into a new layer, and so get a new image.
//! - A [`Store`] keeps layers and checkpoints as files, and may be the cache of a [`Remote`] bucket.
//!
//! Pages are grouped into aligned 2 MiB [`Window`]s. A page's position in its window is its *slot*.
//!
//! # Example
//!
//! Write to a disk, store it as a checkpoint, and fork it:
//!
//! ```
//! use forkling_snapshot::{Disk, Image, PAGE_SIZE, Store};
//!
//! let home = tempfile::tempdir()?;
//! let store = Store::open(&home.path().join("store"), &home.path().join("scratch"))?;
//!
//! let mut parent = Disk::new(&store, Image::zeros(64 << 20));
//! parent.write(0, &[7; PAGE_SIZE])?;
//! let checkpoint = store.checkpoint(Image::zeros(0), parent.seal(), Vec::new());
//! store.persist(&checkpoint)?;
//!
//! // The child shares the checkpoint's pages, and does not see the parent's later writes.
//! let child = Disk::new(&store, checkpoint.disk.clone());
//! parent.write(0, &[8; PAGE_SIZE])?;
//! let mut page = [0; PAGE_SIZE];
//! child.read(0, &mut page)?;
//! assert_eq!(page, [7; PAGE_SIZE]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![warn(missing_docs)]

// First, since the others use its macro.
#[macro_use]
mod error;

mod archive;
mod checkpoint;
mod compress;
mod disk;
mod disk_log;
mod durable;
mod failpoint;
mod folder;
mod frame_cache;
mod frame_checksum;
mod header;
mod hints;
mod id;
mod image;
mod layer;
mod layer_file;
mod layer_heap;
mod layer_ram;
mod map;
mod memory;
mod merge;
mod page;
mod parallel;
mod read_ahead;
mod read_ahead_policy;
mod read_retry;
mod registry;
mod remote;
mod sharing;
mod store;
mod verify;
mod working_set;

pub use archive::Archive;
pub use checkpoint::Checkpoint;
pub use disk::Disk;
pub use disk_log::DiskLog;
use error::Doing;
pub use error::{Error, Result};
pub use failpoint::{FAILPOINT_VARIABLE, failpoint};
pub use id::{CheckpointId, LayerId, random_bytes};
pub use image::Image;
pub use layer::Layer;
pub use memory::{
    Destination, GuestRam, Handles, MapOp, Memory, MemoryStats, Plan, ProcessId, Timing, Userfaultfd,
    UserfaultfdSource,
};
pub use merge::{Merge, MergeNeed};
use page::{Mask, PageSet, Piece, WINDOW_PAGES, ZEROS, adjacent, by_window, bytes_of, is_zero, pages_in};
pub use page::{PAGE_SIZE, Page, WINDOW_SIZE, Window};
pub use parallel::try_on_threads;
pub use read_retry::ReadRetry;
pub use remote::{Object, Remote};
pub use sharing::Manifest;
pub use store::{Pins, Sizes, Store};
pub use verify::Verifier;
