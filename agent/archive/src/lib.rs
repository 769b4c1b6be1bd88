//! Tar streams, as the host and the guest's agent pack and unpack them.
//!
//! [`copy`] moves a user's files between the two, and trusts neither side. [`layer`] keeps all that an image does.
//!
//! ```no_run
//! use std::path::Path;
//!
//! let mut tar = Vec::new();
//! forkling_archive::copy::pack(Path::new("notes"), &mut tar, |_skipped| ())?;
//! forkling_archive::copy::unpack(&tar[..], Path::new("backup"), None)?;
//! # Ok::<(), std::io::Error>(())
//! ```

#![warn(missing_docs)]

#[macro_use]
mod error;

pub mod copy;
pub mod layer;

pub use error::invalid;
