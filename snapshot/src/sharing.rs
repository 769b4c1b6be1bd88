//! What a store does when it is the cache of a bucket: offers its files, takes others' in, and keeps to a size.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{Doing, Error, Result};
use crate::header::Format;
use crate::layer_file::LayerFile;
use crate::store::{Stored, files_in};
use crate::{Checkpoint, CheckpointId, Layer, LayerId, Object, Store, durable};

const FORMAT: Format = Format { name: "manifest", magic: *b"FORKMNFT", version: 1 };

/// A checkpoint in a bucket: its file, and where its layers are.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub layers: Vec<(LayerId, Object)>,
    #[serde(with = "serde_bytes")]
    file: Vec<u8>,
}

impl Manifest {
    pub fn encode(&self, id: CheckpointId) -> Result<Vec<u8>> {
        let table = postcard::to_stdvec(self).expect("plain data always encodes");
        FORMAT.encode(id.0, &table).doing("encode a manifest")
    }

    pub fn decode(bytes: &[u8], url: &str, id: CheckpointId) -> Result<Self> {
        let table = FORMAT.decode(bytes, Path::new(url), id.0)?;
        postcard::from_bytes(table).map_err(|_| Error::damaged(Path::new(url), "its table makes no sense"))
    }
}

impl Layer {
    /// Hands over the layer's file, compressed, with its length and the length of its head.
    pub fn for_upload(&self) -> Result<(File, u64, u64)> {
        self.compress(|| Ok(()))?;
        let path = self.0.store.layer_path(self.id());
        // The upload may become the only copy, so it is checked, and mended if RAM still has the pages.
        let check = || {
            let file = LayerFile::open(&path, self.id())?;
            file.read_ahead()?;
            (0..file.frame_count())
                .try_for_each(|frame| file.read_frame(frame, |_| ()))
                .map(|()| file.head_len())
        };
        let head = check().or_else(|_| self.rewrite().and_then(|()| check()))?;
        let file = File::open(&path).on_file("open", &path)?;
        let len = file.metadata().on_file("read", &path)?.len();
        Ok((file, len, head))
    }

    /// To be called once the layer is in the bucket.
    pub fn offer_working_set(&self) {
        let path = self.0.store.working_set_path(self.id());
        if let Some(remote) =
            self.0.store.remote().filter(|remote| remote.object(self.id()).is_some() && path.exists())
        {
            remote.offer_working_set(self.id(), &path);
        }
    }
}

impl Store {
    pub fn manifest(&self, id: CheckpointId, layers: Vec<(LayerId, Object)>) -> Result<Manifest> {
        let path = self.checkpoint_path(id);
        Ok(Manifest { layers, file: fs::read(&path).on_file("read", &path)? })
    }

    pub fn has_layer(&self, id: LayerId) -> bool {
        self.remote().is_some_and(|remote| remote.object(id).is_some()) || self.layer_path(id).exists()
    }

    /// Removes the layer's file if the bucket has it too, and returns whether it did.
    pub(crate) fn drop_copy(&self, id: LayerId) -> bool {
        let is_copy = self.remote().is_some_and(|remote| remote.object(id).is_some());
        (is_copy && fs::remove_file(self.layer_path(id)).is_ok())
            .then(|| Layer::stored(self, id).reopen())
            .is_some()
    }

    /// Stores the checkpoint's own file, durably. Its layers stay in the bucket.
    pub fn take_in(&self, id: CheckpointId, manifest: &Manifest, url: &str) -> Result<Arc<Checkpoint>> {
        let checkpoint = Checkpoint::decode(self, &manifest.file, Path::new(url), id)?;
        if !checkpoint.layers().iter().map(|layer| layer.id()).eq(manifest.layers.iter().map(|(id, _)| *id)) {
            return Err(Error::damaged(Path::new(url), "it lists other layers than its checkpoint needs"));
        }
        // Also keeps two threads from writing the one file.
        let _not_collecting = self.not_collecting();
        let (checkpoint, path) = (self.register(checkpoint), self.checkpoint_path(id));
        durable::put_bytes(&path, &manifest.file)?;
        self.sync().map(|()| checkpoint)
    }

    /// Removes copies of what the bucket has until the folder takes at most `limit` bytes: first those of layers
    /// that are not in use, and of these the ones that were used longest ago.
    pub fn evict(&self, limit: u64) -> Result<()> {
        let Some(remote) = self.remote() else { return Ok(()) };
        let (_not_collecting, live) = (self.not_collecting(), self.pins().layers);
        let (mut total, mut copies) = (0, Vec::new());
        for path in files_in(self.folder())? {
            let Ok(found) = path.metadata() else { continue };
            total += found.blocks() * 512;
            if let Some(Stored::Layer(id)) = Stored::of(&path).filter(|_| found.is_file())
                && remote.object(id).is_some()
            {
                copies.push((live.contains(&id), found.modified().ok(), id, found.blocks() * 512, path));
            }
        }
        copies.sort();
        for (_, _, id, size, path) in copies {
            if total <= limit {
                break;
            }
            if fs::remove_file(&path).is_ok() {
                total -= size;
                // An open file would keep its room.
                Layer::stored(self, id).reopen();
            }
        }
        Ok(())
    }
}
