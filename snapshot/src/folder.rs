//! Where the store's files are: their names in its folder, and the bucket that the folder may cache.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use crate::layer_file::LayerFile;
use crate::remote::{Remote, RemoteFile};
use crate::{CheckpointId, Doing, LayerId, Result, durable};

pub(crate) const LAYER: &str = "layer";
const WORKING_SET: &str = "hot";
/// The pieces of a layer that have been read from a bucket.
pub(crate) const PART: &str = "part";
const CHECKPOINT: &str = "checkpoint";

/// What a file in the store belongs to.
pub(crate) enum Stored {
    Layer(LayerId),
    Checkpoint(CheckpointId),
}

impl Stored {
    pub fn of(path: &Path) -> Option<Self> {
        match (path.file_prefix()?.to_str()?, path.extension()?.to_str()?) {
            (id, LAYER | WORKING_SET | PART) => id.parse().ok().map(Self::Layer),
            (id, CHECKPOINT) => id.parse().ok().map(Self::Checkpoint),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct Folder {
    root: PathBuf,
    pub remote: OnceLock<Arc<dyn Remote>>,
}

impl Folder {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), remote: OnceLock::new() }
    }

    /// Leaves out files that are being written. Nothing else may even look those up: on the emulated host's
    /// cached 9p share that resets a file's size to what has been written back, and later pages are lost.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        Ok(list(&self.root)?.into_iter().filter(|path| !is_unfinished(path)).collect())
    }

    pub fn remote(&self) -> Option<&Arc<dyn Remote>> {
        self.remote.get()
    }

    /// The bucket, if it has the layer.
    pub fn remote_with(&self, id: LayerId) -> Option<&Arc<dyn Remote>> {
        self.remote().filter(|remote| remote.object(id).is_some())
    }

    /// The layer's file in the folder, or else in the bucket.
    pub fn open_layer(&self, id: LayerId) -> Result<LayerFile> {
        let path = self.layer_path(id);
        let local = LayerFile::open(&path, id);
        let Some((remote, object)) = self.remote().and_then(|remote| Some((remote, remote.object(id)?)))
        else {
            return local;
        };
        if local.is_ok() {
            // Eviction goes by this time.
            let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
            return local;
        }
        let cache = self.path(object.name(id), PART);
        LayerFile::open_remote(RemoteFile::new(remote.clone(), id, object, cache), id)
    }

    pub fn sync(&self) -> Result<()> {
        durable::sync_folder(&self.root)
    }

    fn path(&self, id: impl std::fmt::Display, kind: &str) -> PathBuf {
        self.root.join(format!("{id}.{kind}"))
    }

    pub fn checkpoint_path(&self, id: CheckpointId) -> PathBuf {
        self.path(id, CHECKPOINT)
    }

    pub fn layer_path(&self, id: LayerId) -> PathBuf {
        self.path(id, LAYER)
    }

    pub fn working_set_path(&self, id: LayerId) -> PathBuf {
        self.path(id, WORKING_SET)
    }
}

/// Creates `folder` if it is missing, and removes the files that a crash left unfinished in it.
pub(crate) fn prepare(folder: &Path) -> Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).on_file("create", folder)?;
    for path in list(folder)?.into_iter().filter(|path| is_unfinished(path)) {
        fs::remove_file(&path).on_file("remove", &path)?;
    }
    Ok(())
}

fn is_unfinished(path: &Path) -> bool {
    path.extension() == Some(durable::UNFINISHED.as_ref())
}

fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>())
        .on_file("list", folder)
}
