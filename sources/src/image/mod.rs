//! Container images: layers in order, and what the image says about its commands.

pub(crate) mod content;
mod local;
pub(crate) mod manifest;
mod types;

use std::path::Path;

pub use self::types::{Config, Image, Layer};
use crate::digest::Digest;
use crate::error::Result;

impl Image {
    /// Opens an OCI layout (a folder or a tar), a `docker save` archive or a tar of a root file system.
    /// A tar may be compressed, and may unpack to `limit` bytes. `name` chooses among several images.
    pub fn open(path: &Path, name: Option<&str>, limit: u64) -> Result<Self> {
        local::open(path, name, limit)
    }

    /// Copies the image, still packed, into a content folder. What is there already is kept.
    pub fn store(&self, folder: &Path) -> Result<()> {
        content::Folder(folder).store(self)
    }

    /// Opens an image that was stored or pulled into a content folder. This only reads.
    pub fn reopen(folder: &Path, digest: &Digest) -> Result<Self> {
        content::Folder(folder).image(digest)
    }
}
