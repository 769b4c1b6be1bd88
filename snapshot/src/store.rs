//! The folder of layer and checkpoint files, and the one live value that stands for each.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, MutexGuard};

use crate::error::{Doing, Result};
use crate::layer_file::LayerFile;
use crate::page::PAGE_SIZE;
use crate::page_pool::PagePool;
use crate::registry::Registry;
use crate::remote::{Remote, RemoteFile};
use crate::{Checkpoint, CheckpointId, Image, Layer, LayerId, durable, failpoint, layer};

const LAYER: &str = "layer";
const WORKING_SET: &str = "hot";
/// The pieces of a layer that have been read from a bucket.
const PART: &str = "part";
const CHECKPOINT: &str = "checkpoint";

/// One process at a time may open a store. Clones share it.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    folder: PathBuf,
    scratch: PathBuf,
    remote: OnceLock<Arc<dyn Remote>>,
    layers: Mutex<Registry<LayerId, layer::Inner>>,
    checkpoints: Mutex<Registry<CheckpointId, Checkpoint>>,
    resident_pages: Arc<AtomicU64>,
    spare_pages: Arc<PagePool>,
    /// Held by a collection, and by whoever starts using a file that nothing may pin.
    collecting: Mutex<()>,
    uncompressed: Mutex<VecDeque<(LayerId, Instant)>>,
    /// Held while compressing. True once the folder has been searched for what an earlier process left.
    compressing: Mutex<bool>,
    closing: AtomicBool,
    /// Layers that a [`Verifier`](crate::Verifier) has found fault with.
    damaged: Mutex<HashSet<LayerId>>,
}

/// Layers and checkpoints whose files must stay.
#[derive(Default)]
pub struct Pins {
    pub layers: HashSet<LayerId>,
    pub checkpoints: HashSet<CheckpointId>,
}

/// In bytes.
#[derive(Default)]
pub struct Sizes {
    pub total: u64,
    pub layers: HashMap<LayerId, u64>,
    pub checkpoints: HashMap<CheckpointId, u64>,
}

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

impl Store {
    /// Opens or creates the store, and clears away what a crash left unfinished. Running guests' disk
    /// writes go to nameless files in `scratch`.
    pub fn open(folder: &Path, scratch: &Path) -> Result<Self> {
        for folder in [folder, scratch] {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).on_file("create", folder)?;
            for path in list(folder)?.into_iter().filter(|path| is_unfinished(path)) {
                fs::remove_file(&path).on_file("remove", &path)?;
            }
        }
        durable::sync_folder(folder.parent().unwrap_or(folder))?;
        Ok(Self(Arc::new(Inner {
            folder: folder.to_owned(),
            scratch: scratch.to_owned(),
            remote: OnceLock::new(),
            layers: Mutex::default(),
            checkpoints: Mutex::default(),
            resident_pages: Arc::default(),
            spare_pages: Arc::default(),
            collecting: Mutex::default(),
            uncompressed: Mutex::default(),
            compressing: Mutex::default(),
            closing: AtomicBool::new(false),
            damaged: Mutex::default(),
        })))
    }

    /// Makes the folder a cache of `remote`. Only the first call counts.
    pub fn set_remote(&self, remote: Arc<dyn Remote>) {
        let _ = self.0.remote.set(remote);
    }

    pub(crate) fn remote(&self) -> Option<&Arc<dyn Remote>> {
        self.0.remote.get()
    }

    /// The layer's file in the folder, or else in the bucket.
    pub(crate) fn open_layer(&self, id: LayerId) -> Result<LayerFile> {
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
        LayerFile::open_remote(
            RemoteFile::new(remote.clone(), id, object, self.path(object.name(id), PART)),
            id,
        )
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
        checkpoint.write(&self.checkpoint_path(checkpoint.id))?;
        self.sync()
    }

    pub(crate) fn sync(&self) -> Result<()> {
        durable::sync_folder(&self.0.folder)
    }

    /// Reads a checkpoint's own file and none of its layers.
    pub fn load(&self, id: CheckpointId) -> Result<Arc<Checkpoint>> {
        if let Some(live) = self.0.checkpoints.lock().get(&id) {
            return Ok(live);
        }
        Ok(self.register(Checkpoint::read(self, &self.checkpoint_path(id), id)?))
    }

    /// Copies in the layer file `packed`, unless the store has it undamaged, and returns an image of that layer alone
    /// with at least `size` bytes.
    pub fn adopt(&self, packed: &Path, id: LayerId, size: u64) -> Result<Image> {
        let _not_collecting = self.not_collecting();
        let (layer, path) = (Layer::stored(self, id), self.layer_path(id));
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

    pub(crate) fn compress_later(&self, id: LayerId) {
        self.0.uncompressed.lock().push_back((id, Instant::now()));
    }

    /// Compresses the layers that were stored as they were, and stores working sets that have grown.
    pub fn compress(&self) -> Result<()> {
        self.compress_older_than(Duration::ZERO).map(drop)
    }

    /// The same, but spares the layers that were stored within `age`. Returns when the next will be old enough.
    pub fn compress_older_than(&self, age: Duration) -> Result<Option<Duration>> {
        let mut searched = self.0.compressing.lock();
        if !std::mem::replace(&mut *searched, true) {
            for path in
                files_in(&self.0.folder)?.iter().filter(|path| path.extension() == Some(LAYER.as_ref()))
            {
                path.file_stem()
                    .and_then(|id| id.to_str()?.parse().ok())
                    .inspect(|id| self.compress_later(*id));
            }
        }
        let closing = || self.0.closing.load(Ordering::Relaxed);
        let go_on =
            || if closing() { Err(io::ErrorKind::Interrupted).doing("compress a layer") } else { Ok(()) };
        let work = || {
            self.store_working_sets_if(Layer::working_set_has_grown, go_on)?;
            let next = || self.0.uncompressed.lock().pop_front_if(|(_, since)| since.elapsed() >= age);
            while let Some((id, _)) = next() {
                go_on()?;
                let layer = (self.not_collecting(), Layer::stored(self, id)).1;
                layer.compress(go_on)?;
            }
            Ok(self.0.uncompressed.lock().front().map(|(_, since)| age.saturating_sub(since.elapsed())))
        };
        work().or_else(|error| if closing() { Ok(None) } else { Err(error) })
    }

    fn store_working_sets_if(
        &self,
        is_due: fn(&Layer) -> bool,
        go_on: impl Fn() -> Result<()> + Sync + Copy,
    ) -> Result<()> {
        let live = self.0.layers.lock().values();
        live.into_iter().map(Layer).filter(is_due).try_for_each(|layer| layer.store_working_set(go_on))
    }

    /// For the end of a process. It stops compression.
    pub fn store_working_sets(&self) -> Result<()> {
        self.stop_compressing();
        let _compressing = self.0.compressing.lock();
        self.store_working_sets_if(Layer::working_set_is_unsaved, || Ok(()))
    }

    /// Makes [`Self::compress`] return soon, now and from now on. The next process takes up what is left.
    pub fn stop_compressing(&self) {
        self.0.closing.store(true, Ordering::Relaxed);
    }

    /// The RAM that layers take up.
    pub fn resident_bytes(&self) -> u64 {
        self.0.resident_pages.load(Ordering::Relaxed) * PAGE_SIZE as u64
    }

    /// The size of the layers in use that have no file in the store yet.
    pub fn unsaved_bytes(&self) -> u64 {
        let live = self.0.layers.lock().values();
        live.into_iter().map(|layer| (Layer(layer).unsaved_pages() * PAGE_SIZE) as u64).sum()
    }

    /// Frees the RAM of a small layer that is stored and that no worker maps. It is read again when needed.
    pub fn release_from_ram(&self, id: LayerId) {
        let layer = self.0.layers.lock().get(&id);
        if let Some(layer) = layer {
            Layer(layer).release_heap();
        }
    }

    /// The size of every stored file. A layer's includes its working set.
    pub fn sizes(&self) -> Result<Sizes> {
        let mut sizes = Sizes::default();
        for path in files_in(&self.0.folder)? {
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
        Pins { layers: self.0.layers.lock().live(), checkpoints: self.0.checkpoints.lock().live() }
    }

    /// Removes the files that `needed` does not name, and returns the bytes freed.
    ///
    /// `needed` must add the catalog's names to [`Self::pins`] while the catalog cannot change, since a
    /// file passes from one to the other. It is called after the listing, so a newer file is never lost.
    pub fn collect(&self, needed: impl FnOnce() -> Pins) -> Result<u64> {
        let _collecting = self.0.collecting.lock();
        let files = files_in(&self.0.folder)?;
        let needed = needed();
        let mut freed = 0;
        for path in files {
            let unused = Stored::of(&path).is_some_and(|stored| match stored {
                Stored::Layer(id) => !needed.layers.contains(&id),
                Stored::Checkpoint(id) => !needed.checkpoints.contains(&id),
            });
            if unused {
                match failpoint("collect a file")
                    .and_then(|()| fs::metadata(&path))
                    .and_then(|found| fs::remove_file(&path).map(|()| found.len()))
                {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    other => freed += other.on_file("remove", &path)?,
                }
            }
        }
        Ok(freed)
    }

    pub(crate) fn not_collecting(&self) -> MutexGuard<'_, ()> {
        self.0.collecting.lock()
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.0.folder
    }

    fn path(&self, id: impl std::fmt::Display, kind: &str) -> PathBuf {
        self.0.folder.join(format!("{id}.{kind}"))
    }

    pub(crate) fn checkpoint_path(&self, id: CheckpointId) -> PathBuf {
        self.path(id, CHECKPOINT)
    }

    pub(crate) fn layer_path(&self, id: LayerId) -> PathBuf {
        self.path(id, LAYER)
    }

    pub(crate) fn working_set_path(&self, id: LayerId) -> PathBuf {
        self.path(id, WORKING_SET)
    }

    pub(crate) fn layer(&self, id: LayerId, make: impl FnOnce() -> Layer) -> Layer {
        Layer(self.0.layers.lock().get_or(id, || make().0))
    }

    pub(crate) fn resident_counter(&self) -> Arc<AtomicU64> {
        self.0.resident_pages.clone()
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

/// Leaves out those being written, which nothing else may even look up: on the emulated host's cached 9p share
/// that resets a file's size to what has been written back, and the kernel then drops pages beyond it.
pub(crate) fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(list(folder)?.into_iter().filter(|path| !is_unfinished(path)).collect())
}

fn is_unfinished(path: &Path) -> bool {
    path.extension() == Some(durable::UNFINISHED.as_ref())
}

fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>())
        .on_file("list", folder)
}
