//! What templates are built from: container images, registries, Dockerfiles and build contexts.
//!
//! Everything here blocks. Archives are only ever read as streams: none is unpacked on the host.

mod archive;
pub mod context;
mod digest;
pub mod dockerfile;
mod error;
mod image;
pub mod registry;
mod stream;

pub use digest::Digest;
pub use error::{Error, Result};
pub use image::{Config, Image, Layer};
