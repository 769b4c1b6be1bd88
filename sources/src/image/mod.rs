//! Container images: layers in order, and what the image says about its commands.

pub(crate) mod content;
mod local;
pub(crate) mod manifest;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::stream::{Checked, Limited, Stream, decompress};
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
    location: Location,
    /// Of the stored bytes. Old `docker save` archives have none.
    digest: Option<Digest>,
    /// Of the plain tar.
    diff_id: Option<Digest>,
}

#[derive(Clone, Debug)]
enum Location {
    File(PathBuf),
    /// In a tar that may unpack to `limit` bytes.
    Member {
        archive: PathBuf,
        offset: u64,
        limit: u64,
    },
}

impl Location {
    fn path(&self) -> &Path {
        let (Self::File(path) | Self::Member { archive: path, .. }) = self;
        path
    }

    fn open(&self, bytes: u64) -> io::Result<Box<dyn Read + Send>> {
        match self {
            Self::File(path) => Ok(Box::new(File::open(path)?.take(bytes))),
            Self::Member { archive, offset, limit } => {
                let mut stream = Stream::open(archive, *limit)?;
                stream.skip(*offset)?;
                Ok(Box::new(stream.take(bytes)))
            }
        }
    }
}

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

impl Layer {
    /// The layer as a plain tar. Reading fails after `limit` bytes, and at the end if a digest is wrong.
    pub fn open(&self, limit: u64) -> Result<Box<dyn Read + Send>> {
        let tar = self.stored().and_then(decompress);
        let tar = tar.context(format_args!("cannot read a layer in {}", self.location.path().display()))?;
        Ok(self.checked(Box::new(Limited::new(tar, limit, "the image")), self.diff_id))
    }

    fn stored(&self) -> io::Result<Box<dyn Read + Send>> {
        Ok(self.checked(self.location.open(self.bytes)?, self.digest))
    }

    fn checked(&self, stream: Box<dyn Read + Send>, digest: Option<Digest>) -> Box<dyn Read + Send> {
        match digest {
            Some(digest) => Box::new(Checked::new(
                stream,
                digest,
                format!("a layer in {}", self.location.path().display()),
            )),
            None => stream,
        }
    }
}
