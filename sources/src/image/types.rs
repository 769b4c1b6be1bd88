//! An image's parts, and reading a layer from wherever it is stored.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::digest::{Digest, checked};
use crate::error::{Context, Result};
use crate::stream::{Stream, decompress, limited};

/// A container image for linux/amd64. Its layers stay where they are stored until they are opened.
#[derive(Clone, Debug)]
pub struct Image {
    /// The same for the same image, however it was stored or compressed: Docker's image ID. For a
    /// root file system, the digest of the file.
    pub digest: Digest,
    /// What the image says about the commands that run in it.
    pub config: Config,
    /// The layers in the order in which they are applied.
    pub layers: Vec<Layer>,
}

/// An image's settings for commands. What is empty in the image is `None` or empty here.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    /// The variables from ENV.
    pub env: BTreeMap<String, String>,
    /// The user that commands run as, from USER.
    pub user: Option<String>,
    /// The folder that commands start in, from WORKDIR.
    pub workdir: Option<String>,
    /// The program and first arguments, from ENTRYPOINT.
    pub entrypoint: Vec<String>,
    /// The arguments after the entry point's, or the whole command, from CMD.
    pub cmd: Vec<String>,
    /// What runs commands in shell form, from SHELL.
    pub shell: Vec<String>,
}

/// One layer of an image: a tar of the files that it adds, changes and removes.
#[derive(Clone, Debug)]
pub struct Layer {
    /// Its size as stored, which may be compressed.
    pub bytes: u64,
    pub(super) location: Location,
    /// Of the stored bytes. Old `docker save` archives have none.
    pub(super) digest: Option<Digest>,
    /// Of the plain tar.
    pub(super) diff_id: Option<Digest>,
}

#[derive(Clone, Debug)]
pub(super) enum Location {
    File(PathBuf),
    /// In a tar that may unpack to `limit` bytes.
    Member {
        archive: PathBuf,
        offset: u64,
        limit: u64,
    },
}

impl Location {
    pub(super) fn path(&self) -> &Path {
        let (Self::File(path) | Self::Member { archive: path, .. }) = self;
        path
    }

    pub(super) fn open(&self, bytes: u64) -> io::Result<Box<dyn Read + Send>> {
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

impl Layer {
    /// The layer as a plain tar. Reading fails after `limit` bytes, and at the end if a digest is wrong.
    pub fn open(&self, limit: u64) -> Result<Box<dyn Read + Send>> {
        let tar = self.stored().and_then(decompress);
        let tar = tar.context(format_args!("cannot read a layer in {}", self.location.path().display()))?;
        Ok(self.checked(Box::new(limited(tar, limit, "the image")), self.diff_id))
    }

    pub(super) fn stored(&self) -> io::Result<Box<dyn Read + Send>> {
        Ok(self.checked(self.location.open(self.bytes)?, self.digest))
    }

    fn checked(&self, stream: Box<dyn Read + Send>, digest: Option<Digest>) -> Box<dyn Read + Send> {
        let Some(digest) = digest else { return stream };
        Box::new(checked(stream, digest, format!("a layer in {}", self.location.path().display())))
    }
}
