//! The file systems that guests boot from.
//!
//! - [`build`] makes a default disk: Debian, bootstrapped by mmdebstrap into an ext4 file, and cached.
//! - [`empty`] makes the blank disk that a container image is unpacked onto.
//! - [`initramfs`] writes the archive that holds a guest's first process.
//! - [`StockKernel`] fetches a kernel from Debian's packages.
//!
//! # Example
//!
//! ```no_run
//! use forkling_image::{Error, Image, build};
//!
//! // The first call downloads packages and takes minutes. Later ones find the disk in the cache.
//! let disk = build("cache".as_ref(), Image::Base, &|progress| eprintln!("{}", progress.step))?;
//! println!("{}", disk.display());
//! # Ok::<(), Error>(())
//! ```
#![warn(missing_docs)]

mod apt;
mod contents;
mod debian;
pub mod empty;
pub mod initramfs;
mod pip;
mod stock;

pub use contents::Image;
pub use debian::{build, cached, missing_tools};
pub use forkling_guest_kernel::cache::{Error, MissingTool, Progress};
pub use stock::StockKernel;
