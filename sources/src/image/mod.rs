//! Container images: layers in order, and what the image says about its commands.
#![allow(unused)]
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Digest, Result};

#[derive(Clone, Debug)]
pub struct Image {
    /// The same for the same image, however it was stored or compressed: Docker's image ID. For a
    /// root file system, the digest of the file.
    pub digest: Digest,
    pub config: Config,
    /// The lowest first.
    pub layers: Vec<Layer>,
}

/// What is empty in the image is `None` or empty here.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub shell: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Layer {
    /// As stored, which may be compressed.
    pub bytes: u64,
}

impl Image {
    /// Opens an OCI layout (a folder or a tar), a `docker save` archive or a tar of a root file system.
    /// A tar may be compressed, and may unpack to `limit` bytes. `name` chooses among several images.
    pub fn open(path: &Path, name: Option<&str>, limit: u64) -> Result<Self> {
        todo!()
    }

    /// Copies the image, still packed, into a content folder. What is there already is kept.
    pub fn store(&self, folder: &Path) -> Result<()> {
        todo!()
    }

    /// Opens an image that was stored or pulled into a content folder. This only reads.
    pub fn reopen(folder: &Path, digest: &Digest) -> Result<Self> {
        todo!()
    }
}

impl Layer {
    /// The layer as a plain tar. Reading fails after `limit` bytes, and at the end if a digest is wrong.
    pub fn open(&self, limit: u64) -> Result<Box<dyn Read + Send>> {
        todo!()
    }
}
