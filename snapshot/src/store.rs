//! The folder of layer and checkpoint files, and the one live value that stands for each.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};

use crate::folder::{self, Folder, PART, Stored};
use crate::layer::{Layer, LayerTable};
use crate::layer_heap::PagePool;
use crate::layer_ram::create_memfd;
use crate::registry::Registry;
use crate::{
    Checkpoint, CheckpointId, Doing, Image, LayerId, PAGE_SIZE, PageSet, Remote, Result, durable, failpoint,
};

/// A folder of layer and checkpoint files. One process at a time may open it, and clones share it.
#[derive(Clone)]
pub struct Store(pub(crate) Arc<Inner>);

#[derive(Default)]
pub(crate) struct Inner {
    scratch: PathBuf,
    layers: Arc<LayerTable>,
    checkpoints: Mutex<Registry<CheckpointId, Checkpoint>>,
    spare_pages: Arc<PagePool>,
    /// Held by a collection, and by whoever starts using a file that nothing may pin.
    collecting: Mutex<()>,
    /// Held while compressing. True once the folder has been searched for what an earlier process left.
    pub compressing: Mutex<bool>,
    pub closing: AtomicBool,
    /// Layers that a [`Verifier`](crate::Verifier) has found fault with.
    damaged: Mutex<HashSet<LayerId>>,
}

/// Layers and checkpoints whose files must stay.
#[derive(Default)]
pub struct Pins {
    /// The layers to keep, each with its working set and its cached parts.
    pub layers: HashSet<LayerId>,
    /// The checkpoints to keep. Their layers must be listed too.
    pub checkpoints: HashSet<CheckpointId>,
}

/// The space that a store's files take, in bytes.
#[derive(Default)]
pub struct Sizes {
    /// All files together.
    pub total: u64,
    /// Each layer's file, with its working set and its cached parts.
    pub layers: HashMap<LayerId, u64>,
    /// Each checkpoint's own file, without its layers.
    pub checkpoints: HashMap<CheckpointId, u64>,
}

impl Store {
    /// Opens or creates the store, and clears away what a crash left unfinished. Running guests' disk
    /// writes go to nameless files in `scratch`.
    pub fn open(folder: &Path, scratch: &Path) -> Result<Self> {
        folder::prepare(folder)?;
        folder::prepare(scratch)?;
        durable::sync_folder(folder.parent().unwrap_or(folder))?;
        let layers = Arc::new(LayerTable { folder: Folder::new(folder), ..LayerTable::default() });
        Ok(Self(Arc::new(Inner { scratch: scratch.to_owned(), layers, ..Inner::default() })))
    }

    /// Makes the folder a cache of `remote`. Only the first call counts.
    pub fn set_remote(&self, remote: Arc<dyn Remote>) {
        let _ = self.folder().remote.set(remote);
    }

    pub(crate) fn layers(&self) -> &Arc<LayerTable> {
        &self.0.layers
    }

    pub(crate) fn folder(&self) -> &Folder {
        &self.0.layers.folder
    }

    /// A new checkpoint, which is on disk only after [`Self::persist`].
    pub fn checkpoint(&self, memory: Image, disk: Image, state: Vec<u8>) -> Arc<Checkpoint> {
        self.register(Checkpoint { id: CheckpointId::new(), memory, disk, state })
    }

    /// The one live value with that id.
    pub(crate) fn register(&self, checkpoint: Checkpoint) -> Arc<Checkpoint> {
        self.0.checkpoints.lock().get_or(checkpoint.id, || Arc::new(checkpoint))
    }

    /// Returns once the checkpoint and every layer it names, inherited ones too, would survive a power cut.
    pub fn persist(&self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.layers().into_iter().try_for_each(Layer::persist)?;
        checkpoint.write(&self.folder().checkpoint_path(checkpoint.id))?;
        self.folder().sync()
    }

    /// Reads a checkpoint's own file and none of its layers.
    pub fn load(&self, id: CheckpointId) -> Result<Arc<Checkpoint>> {
        if let Some(live) = self.0.checkpoints.lock().get(&id) {
            return Ok(live);
        }
        Ok(self.register(Checkpoint::read(self.layers(), &self.folder().checkpoint_path(id), id)?))
    }

    /// Copies in the layer file `packed`, unless the store has it undamaged, and returns an image of that layer alone
    /// with at least `size` bytes.
    pub fn adopt(&self, packed: &Path, id: LayerId, size: u64) -> Result<Image> {
        let _collection_blocked = self.block_collection();
        let layer = Layer::stored(self.layers(), id);
        let path = self.folder().layer_path(id);
        if !path.exists() || self.0.damaged.lock().remove(&id) {
            let mut source = File::open(packed).on_file("open", packed)?;
            // `io::copy` would splice, which between the emulated host's shares moves a page at a time.
            let mut buffer = vec![0; 4 << 20];
            durable::put(&path, |mut file| {
                loop {
                    match source.read(&mut buffer).on_file("read", packed)? {
                        0 => return Ok(()),
                        len => file.write_all(&buffer[..len]).on_file("write", &path)?,
                    }
                }
            })?;
            layer.reopen();
        }
        let pages = layer.pages()?;
        let mut image = Image::zeros(size.max(pages.span()));
        pages.windows().for_each(|(window, mask)| image.map.assign(window, mask, Some(&layer)));
        Ok(image)
    }

    pub(crate) fn note_damage(&self, id: LayerId) {
        self.0.damaged.lock().insert(id);
    }

    /// The RAM that layers take up.
    pub fn resident_bytes(&self) -> u64 {
        self.0.layers.resident_pages.load(Ordering::Relaxed) * PAGE_SIZE as u64 + self.0.layers.frames.bytes()
    }

    /// Keeps up to `bytes` of what disks have read from compressed layers. They count in [`Self::resident_bytes`].
    pub fn cache_disk_reads(&self, bytes: u64) {
        self.0.layers.frames.set_limit(bytes);
    }

    /// Empties that cache, unless it holds under `least` bytes. Returns whether it did.
    pub fn drop_disk_reads(&self, least: u64) -> bool {
        let frames = &self.0.layers.frames;
        let had_enough = frames.bytes() >= least && frames.forget(|_| true);
        if had_enough {
            self.trim_heap();
        }
        had_enough
    }

    /// The size of the layers in use that have no file in the store yet.
    pub fn unsaved_bytes(&self) -> u64 {
        let live = self.0.layers.live.lock().values();
        live.into_iter().map(|layer| (Layer(layer).unsaved_pages() * PAGE_SIZE) as u64).sum()
    }

    /// Frees the RAM of a small layer that is stored and that no worker maps. It is read again when needed.
    pub fn release_from_ram(&self, id: LayerId) {
        let layer = self.0.layers.live.lock().get(&id);
        if let Some(layer) = layer {
            Layer(layer).release_heap();
        }
    }

    /// Gives the host the memory that seals and compression have freed, which the C library would keep.
    #[allow(unsafe_code)] // malloc_trim.
    pub fn trim_heap(&self) {
        // SAFETY: it takes no pointer, and only releases pages that hold no allocation.
        unsafe { libc::malloc_trim(0) };
    }

    /// The size of every stored file. A layer's includes its working set.
    pub fn sizes(&self) -> Result<Sizes> {
        let mut sizes = Sizes::default();
        for path in self.folder().files()? {
            // A file may be collected meanwhile.
            let is_sparse = path.extension() == Some(PART.as_ref());
            let len = fs::metadata(&path)
                .map_or(0, |found| if is_sparse { found.blocks() * 512 } else { found.len() });
            sizes.total += len;
            match Stored::of(&path) {
                Some(Stored::Layer(id)) => *sizes.layers.entry(id).or_default() += len,
                Some(Stored::Checkpoint(id)) => _ = sizes.checkpoints.insert(id, len),
                None => {}
            }
        }
        Ok(sizes)
    }

    /// What this process is using now.
    pub fn pins(&self) -> Pins {
        Pins { layers: self.0.layers.live.lock().live(), checkpoints: self.0.checkpoints.lock().live() }
    }

    /// Removes the files that `needed` does not name, and returns the bytes freed.
    ///
    /// `needed` must add the catalog's names to [`Self::pins`] while the catalog cannot change, since a
    /// file passes from one to the other. It is called after the listing, so a newer file is never lost.
    pub fn collect(&self, needed: impl FnOnce() -> Pins) -> Result<u64> {
        let _collecting = self.0.collecting.lock();
        let files = self.folder().files()?;
        let needed = needed();
        let mut freed = 0;
        for path in files {
            let unused = Stored::of(&path).is_some_and(|stored| match stored {
                Stored::Layer(id) => !needed.layers.contains(&id),
                Stored::Checkpoint(id) => !needed.checkpoints.contains(&id),
            });
            if unused {
                match remove_counting(&path) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    other => freed += other.on_file("remove", &path)?,
                }
            }
        }
        Ok(freed)
    }

    pub(crate) fn block_collection(&self) -> MutexGuard<'_, ()> {
        self.0.collecting.lock()
    }

    pub(crate) fn spare_pages(&self) -> &Arc<PagePool> {
        &self.0.spare_pages
    }

    /// Sets aside as much memory as the last small seal took, so that the next waits for none.
    pub fn restock(&self) {
        self.0.spare_pages.restock();
    }

    /// A file with no name. `O_TMPFILE` would do, but the emulated host's 9p share lacks it.
    pub fn scratch_file(&self) -> Result<File> {
        let path = self.0.scratch.join(format!("{}.{}", LayerId::new(), durable::UNFINISHED));
        let mut options = File::options();
        let file = options.read(true).write(true).create_new(true).mode(0o600).open(&path);
        let file = file.on_file("create", &path)?;
        fs::remove_file(&path).on_file("remove", &path)?;
        Ok(file)
    }
}

/// Removes a file, and returns the length that it had.
fn remove_counting(path: &Path) -> io::Result<u64> {
    failpoint("collect a file")?;
    let len = fs::metadata(path)?.len();
    fs::remove_file(path)?;
    Ok(len)
}

impl Layer {
    /// A layer with no pages, and a memfd like any other's.
    pub fn empty(store: &Store) -> Result<Self> {
        Self::from_memfd(store.layers(), create_memfd(PAGE_SIZE as u64)?, PageSet::default())
    }
}
