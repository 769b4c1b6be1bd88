//! What a store does when it is the cache of a bucket: offers its files, takes others' in, and keeps to a size.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::folder::Stored;
use crate::header::Format;
use crate::layer_file::LayerFile;
use crate::{Checkpoint, CheckpointId, Doing, Error, Layer, LayerId, Object, Result, Store, durable};

const FORMAT: Format = Format { name: "manifest", magic: *b"FORKMNFT", versions: 1..=1 };

/// A checkpoint in a bucket: its file, and where its layers are.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// Each layer that the checkpoint needs, with its upload, in the order of their ids.
    pub layers: Vec<(LayerId, Object)>,
    #[serde(with = "serde_bytes")]
    file: Vec<u8>,
}

impl Manifest {
    /// The bytes to store in the bucket for the checkpoint `id`.
    pub fn encode(&self, id: CheckpointId) -> Result<Vec<u8>> {
        let table = postcard::to_stdvec(self).expect("plain data always encodes");
        FORMAT.encode(id.0, &table).doing("encode a manifest")
    }

    /// Checks and reads what [`Self::encode`] wrote. `url` names the object in errors.
    pub fn decode(bytes: &[u8], url: &str, id: CheckpointId) -> Result<Self> {
        let (_, table) = FORMAT.decode(bytes, Path::new(url), id.0)?;
        postcard::from_bytes(table).map_err(|_| Error::damaged(Path::new(url), "its table makes no sense"))
    }
}

impl Layer {
    /// Hands over the layer's file, compressed, with its length and the length of its head.
    pub fn for_upload(&self) -> Result<(File, u64, u64)> {
        self.compress(|| Ok(()))?;
        let path = self.folder().layer_path(self.id());
        // The upload may become the only copy, so it is checked, and mended if RAM still has the pages.
        let check = || {
            let file = LayerFile::open(&path, self.id())?;
            file.read_ahead()?;
            for frame in 0..file.frame_count() {
                file.read_frame(frame, |_| ())?;
            }
            Ok(file.head_len)
        };
        let head = check().or_else(|_: Error| self.rewrite().and_then(|()| check()))?;
        let file = File::open(&path).on_file("open", &path)?;
        let len = file.metadata().on_file("read", &path)?.len();
        Ok((file, len, head))
    }

    /// Offers the layer's stored working set to the bucket. Call it once the layer is there.
    pub fn offer_working_set(&self) {
        let path = self.folder().working_set_path(self.id());
        if let Some(remote) = self.folder().remote_with(self.id()).filter(|_| path.exists()) {
            remote.offer_working_set(self.id(), &path);
        }
    }
}

impl Store {
    /// Builds the manifest of a stored checkpoint whose layers have been uploaded as `layers`.
    pub fn manifest(&self, id: CheckpointId, layers: Vec<(LayerId, Object)>) -> Result<Manifest> {
        let path = self.folder().checkpoint_path(id);
        Ok(Manifest { layers, file: fs::read(&path).on_file("read", &path)? })
    }

    /// Whether the folder or the bucket has the layer's file.
    pub fn has_layer(&self, id: LayerId) -> bool {
        self.folder().remote_with(id).is_some() || self.folder().layer_path(id).exists()
    }

    /// Removes the layer's file if the bucket has it too, and returns whether it did.
    pub(crate) fn drop_copy(&self, id: LayerId) -> bool {
        let is_copy = self.folder().remote_with(id).is_some();
        let is_removed = is_copy && fs::remove_file(self.folder().layer_path(id)).is_ok();
        if is_removed {
            Layer::stored(self.layers(), id).reopen();
        }
        is_removed
    }

    /// Stores the checkpoint's own file, durably. Its layers stay in the bucket.
    pub fn take_in(&self, id: CheckpointId, manifest: &Manifest, url: &str) -> Result<Arc<Checkpoint>> {
        let checkpoint = Checkpoint::decode(self.layers(), &manifest.file, Path::new(url), id)?;
        if !checkpoint.layers().iter().map(|layer| layer.id()).eq(manifest.layers.iter().map(|(id, _)| *id)) {
            return Err(Error::damaged(Path::new(url), "it lists other layers than its checkpoint needs"));
        }
        // Also keeps two threads from writing the one file.
        let _collection_blocked = self.block_collection();
        let checkpoint = self.register(checkpoint);
        durable::put_bytes(&self.folder().checkpoint_path(id), &manifest.file)?;
        self.folder().sync()?;
        Ok(checkpoint)
    }

    /// Removes copies of what the bucket has until the folder takes at most `limit` bytes: first those of layers
    /// that are not in use, and of these the ones that were used longest ago.
    pub fn evict(&self, limit: u64) -> Result<()> {
        let Some(remote) = self.folder().remote() else { return Ok(()) };
        let _collection_blocked = self.block_collection();
        let live = self.pins().layers;
        let mut total = 0;
        let mut copies = Vec::new();
        for path in self.folder().files()? {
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
                Layer::stored(self.layers(), id).reopen();
            }
        }
        Ok(())
    }
}
