//! Folders that guests mount.
//!
//! A [`Folder`] is either a volume, which has a size limit and keeps its files' owners, or a plain folder of the
//! host. A [`Session`] answers the operations of one guest's mount, and [`Files`] serves callers that have only paths.
//!
//! Nothing from a guest is trusted. Every path is resolved by the kernel beneath the top folder, with no link followed,
//! and every name is one component. Links are made and read, but only the guest follows them.
//!
//! # Layout
//!
//! Each module uses only those below it.
//!
//! | Module | Job |
//! |---|---|
//! | `session` | one guest's operations |
//! | `files` | operations by path |
//! | `folder` | changes to a folder, within its limit |
//! | `unlinked` | files that a guest has deleted and still has open |
//! | `space` | the count of bytes |
//! | `entry` | one file: finding it safely, its id and its owner |

#![warn(missing_docs)]

mod entry;
mod files;
mod folder;
mod session;
mod space;
mod unlinked;

pub use files::{Description, Files, Permissions, Upload};
pub use folder::Folder;
pub use rustix::io::Errno;
pub use session::Session;
pub use unlinked::{Hold, Unlinked};

/// Errors are Linux's own, as a guest gets them.
pub type Result<T> = std::result::Result<T, Errno>;
