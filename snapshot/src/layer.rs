//! A layer, wherever its pages are at the moment. Host code reads layers only through here.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Mutex, RwLock};

use crate::folder::Folder;
use crate::frame_cache::FrameCache;
use crate::layer_file::{FRAME_PAGES, LayerFile};
use crate::layer_heap::LayerHeap;
use crate::layer_ram::{LayerRam, create_memfd, write_pieces};
use crate::registry::Registry;
use crate::{Doing, LayerId, Mask, PAGE_SIZE, Page, PageSet, Piece, Result, Window, by_window, parallel};

/// A layer of more pages is first stored as it is, so that no pause waits for compression.
const COMPRESS_AT_ONCE: usize = 32;

/// What the layers of one store share.
#[derive(Default)]
pub(crate) struct LayerTable {
    pub folder: Folder,
    /// The layers that are in use.
    pub live: Mutex<Registry<LayerId, Inner>>,
    /// The pages that all of them have in RAM.
    pub resident_pages: Arc<AtomicU64>,
    pub frames: FrameCache,
    /// The layers whose files await compression, with the time at which each was stored.
    pub uncompressed: Mutex<VecDeque<(LayerId, Instant)>>,
}

impl LayerTable {
    fn register(&self, layer: Inner) -> Layer {
        Layer(self.live.lock().get_or(layer.id, || Arc::new(layer)))
    }

    pub fn compress_later(&self, id: LayerId) {
        self.uncompressed.lock().push_back((id, Instant::now()));
    }
}

/// An immutable set of pages. There is one value per layer in a store, and clones share it.
#[derive(Clone, derive_more::Debug)]
#[debug("Layer({})", self.id())]
pub struct Layer(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    id: LayerId,
    pub(crate) table: Arc<LayerTable>,
    /// Known from the start for a new layer, and read from the file for a stored one.
    pages: OnceLock<PageSet>,
    ram: OnceLock<LayerRam>,
    /// Stands in for `ram` until that is needed.
    heap: RwLock<Option<Arc<LayerHeap>>>,
    location: Mutex<Location>,
    /// Held while the layer's file is written.
    writing: Mutex<()>,
    compressing: Mutex<()>,
    pub(crate) working_set: Mutex<WorkingSet>,
    /// Set once the stored working set has been brought in.
    pub(crate) prefetched: OnceLock<()>,
    /// Whether the frame cache may have some of it.
    is_cached: AtomicBool,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if *self.is_cached.get_mut() {
            self.table.frames.forget(|layer| layer == self.id);
        }
    }
}

/// Where the pages are, other than in RAM.
#[derive(Clone)]
enum Location {
    Nowhere,
    /// In a plain file, each at its own offset: a sandbox's frozen disk writes.
    Plain(Arc<File>),
    /// In the store. The file is opened when first needed.
    Stored(Option<Arc<LayerFile>>),
}

/// The pages of a layer that guests have waited for. [`crate::working_set`] fills, stores and fetches it.
#[derive(Default)]
pub(crate) struct WorkingSet {
    pub stored: PageSet,
    pub faulted: PageSet,
    pub faulted_count: usize,
}

impl Inner {
    fn new(table: &Arc<LayerTable>, id: LayerId, location: Location) -> Self {
        Self {
            id,
            table: table.clone(),
            pages: OnceLock::new(),
            ram: OnceLock::new(),
            heap: RwLock::default(),
            location: location.into(),
            writing: Mutex::default(),
            compressing: Mutex::default(),
            working_set: Mutex::default(),
            prefetched: OnceLock::new(),
            is_cached: AtomicBool::new(false),
        }
    }

    /// A layer that is not in the store yet.
    fn unsaved(table: &Arc<LayerTable>, pages: PageSet, location: Location) -> Self {
        let mut layer = Self::new(table, LayerId::new(), location);
        layer.pages = pages.into();
        layer
    }
}

impl Layer {
    pub(crate) fn from_memfd(table: &Arc<LayerTable>, memfd: File, pages: PageSet) -> Result<Self> {
        let ram = LayerRam::complete(memfd, pages.count(), table.resident_pages.clone())?;
        let mut layer = Inner::unsaved(table, pages, Location::Nowhere);
        layer.ram = ram.into();
        Ok(table.register(layer))
    }

    pub(crate) fn from_heap(table: &Arc<LayerTable>, heap: LayerHeap, pages: PageSet) -> Self {
        let mut layer = Inner::unsaved(table, pages, Location::Nowhere);
        layer.heap = RwLock::new(Some(heap.into()));
        table.register(layer)
    }

    pub(crate) fn from_disk_writes(table: &Arc<LayerTable>, file: File, pages: PageSet) -> Self {
        table.register(Inner::unsaved(table, pages, Location::Plain(file.into())))
    }

    /// Writes a new layer straight to the store, with the contents that `read` supplies.
    pub(crate) fn write_new(
        table: &Arc<LayerTable>,
        pages: &PageSet,
        read: impl Fn(Page, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<Self> {
        let layer = Self::stored(table, LayerId::new());
        LayerFile::write(&table.folder.layer_path(layer.id()), layer.id(), pages, false, read)?;
        table.compress_later(layer.id());
        Ok(layer)
    }

    pub(crate) fn stored(table: &Arc<LayerTable>, id: LayerId) -> Self {
        Self(table.live.lock().get_or(id, || Arc::new(Inner::new(table, id, Location::Stored(None)))))
    }

    /// The layer's name, which is the same in every store that has it.
    pub fn id(&self) -> LayerId {
        self.0.id
    }

    pub(crate) fn folder(&self) -> &Folder {
        &self.0.table.folder
    }

    /// The memfd that a worker maps. Until the layer is complete, its holes must not reach a guest.
    pub fn memfd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.ram()?.memfd.as_fd())
    }

    pub(crate) fn file(&self) -> Result<Arc<LayerFile>> {
        let mut location = self.0.location.lock();
        if let Location::Stored(Some(file)) = &*location {
            return Ok(file.clone());
        }
        let file = Arc::new(self.folder().open_layer(self.id())?);
        *location = Location::Stored(Some(file.clone()));
        Ok(file)
    }

    pub(crate) fn pages(&self) -> Result<&PageSet> {
        if let Some(pages) = self.0.pages.get() {
            return Ok(pages);
        }
        let pages = self.file()?.pages();
        Ok(self.0.pages.get_or_init(|| pages))
    }

    pub(crate) fn ram(&self) -> Result<&LayerRam> {
        if let Some(ram) = self.0.ram.get() {
            return Ok(ram);
        }
        let pages = self.pages()?;
        let counter = self.0.table.resident_pages.clone();
        let mut heap = self.0.heap.write();
        let ram = match &*heap {
            Some(heap) => {
                let memfd = create_memfd(pages.span())?;
                for (window, mask) in pages.windows() {
                    write_pieces(&memfd, window, &heap.pieces(window, mask))?;
                }
                LayerRam::complete(memfd, pages.count(), counter)?
            }
            None => LayerRam::empty(pages, counter)?,
        };
        let ram = self.0.ram.get_or_init(|| ram);
        *heap = None;
        Ok(ram)
    }

    /// Whether its pages would have to be copied to give the layer its memfd.
    pub(crate) fn is_in_heap(&self) -> bool {
        self.0.heap.read().is_some()
    }

    /// Frees the pages in the heap, if the store has them too.
    pub(crate) fn release_heap(&self) {
        if matches!(*self.0.location.lock(), Location::Stored(_)) {
            *self.0.heap.write() = None;
        }
    }

    /// The pages that the store has yet to be given.
    pub(crate) fn unsaved_pages(&self) -> usize {
        // The lock is held for long only while a stored layer is opened.
        let location = self.0.location.try_lock();
        let is_unsaved = location.is_some_and(|location| !matches!(*location, Location::Stored(_)));
        self.0.pages.get().filter(|_| is_unsaved).map_or(0, PageSet::count)
    }

    /// Whether every page is in RAM.
    pub(crate) fn is_complete(&self) -> bool {
        self.0.heap.read().is_some() || self.0.ram.get().is_some_and(LayerRam::is_complete)
    }

    /// Those of the layer's pages in `window` that are in RAM. Says nothing of pages the layer lacks.
    pub(crate) fn filled(&self, window: Window) -> Mask {
        if self.is_complete() {
            return Mask::FULL;
        }
        self.0.ram.get().map_or(Mask::EMPTY, |ram| ram.filled(window))
    }

    /// Brings `pages` into RAM, with whatever shares their frames. Returns how many pages came in.
    pub(crate) fn fetch(&self, window: Window, pages: Mask) -> Result<usize> {
        let missing = pages & !self.filled(window);
        if missing.is_empty() {
            return Ok(0);
        }
        let file = self.file()?;
        let frames = missing.slots().map(|slot| Ok(file.locate(window.page(slot))?.0));
        let mut frames = frames.collect::<Result<Vec<_>>>()?;
        frames.dedup();
        self.fetch_frames(&file, &frames)
    }

    pub(crate) fn fetch_all(&self) -> Result<usize> {
        if self.is_complete() {
            return Ok(0);
        }
        self.fetch_file(&*self.file()?)
    }

    /// Brings in all of `file`, which holds some or all of this layer's pages.
    pub(crate) fn fetch_file(&self, file: &LayerFile) -> Result<usize> {
        file.read_ahead()?;
        self.fetch_frames(file, &Vec::from_iter(0..file.frame_count()))
    }

    pub(crate) fn fetch_frames(&self, file: &LayerFile, frames: &[usize]) -> Result<usize> {
        let ram = self.ram()?;
        let added = parallel::map(frames, frames.len() * FRAME_PAGES, |(): &mut (), &frame| {
            file.read_frame(frame, |contents| ram.fill(&file.frame_pages(frame), contents))
        })?;
        Ok(added.into_iter().sum())
    }

    /// Reads adjacent pages, all of which the layer must hold, without bringing them into RAM.
    pub(crate) fn read(&self, first: Page, bytes: &mut [u8]) -> Result<()> {
        self.read_through(None, first, bytes)
    }

    /// The same for a guest's disk, whose pages others are likely to read too.
    pub(crate) fn read_cached(&self, first: Page, bytes: &mut [u8]) -> Result<()> {
        self.0.is_cached.store(true, Ordering::Relaxed);
        self.read_through(Some(&self.0.table.frames), first, bytes)
    }

    fn read_through(&self, cache: Option<&FrameCache>, first: Page, bytes: &mut [u8]) -> Result<()> {
        if let Some(heap) = &*self.0.heap.read() {
            heap.read(first, bytes);
            return Ok(());
        }
        if let Some(ram) = self.0.ram.get()
            && by_window(first, bytes.len() / PAGE_SIZE)
                .all(|(window, slots)| (Mask::of(slots) & !ram.filled(window)).is_empty())
        {
            return ram.read(first, bytes);
        }
        let location = self.0.location.lock().clone();
        match location {
            Location::Plain(file) => file.read_exact_at(bytes, first.offset()).doing("read a guest's disk"),
            Location::Nowhere | Location::Stored(_) => self.file()?.read(first, bytes, cache),
        }
    }

    /// Hands `take` the contents of `pages`, all of which the layer must hold. Those in RAM are not copied.
    pub(crate) fn with_pages(
        &self,
        window: Window,
        pages: Mask,
        take: impl FnOnce(&[Piece<'_>]) -> Result<()>,
    ) -> Result<()> {
        let heap = self.0.heap.read().clone();
        if let Some(heap) = heap {
            return take(&heap.pieces(window, pages));
        }
        if let Some(pieces) = self.0.ram.get().and_then(|ram| ram.pieces(window, pages)) {
            return take(&pieces);
        }
        let mut bytes = vec![0; pages.count() * PAGE_SIZE];
        let mut rest = bytes.as_mut_slice();
        let mut pieces = Vec::new();
        for run in pages.runs() {
            let piece = rest.split_off_mut(..run.len() * PAGE_SIZE).expect("there is room for every page");
            self.read(window.page(run.start), piece)?;
            pieces.push((run.start, &*piece));
        }
        take(&pieces)
    }

    /// Writes the layer's file, unless it has one. The caller syncs the folder.
    pub(crate) fn persist(&self) -> Result<()> {
        let _writing = self.0.writing.lock();
        if matches!(*self.0.location.lock(), Location::Stored(_)) {
            return Ok(());
        }
        let compress = self.pages()?.count() <= COMPRESS_AT_ONCE;
        self.write(compress, || Ok(()))?;
        if !compress {
            self.0.table.compress_later(self.id());
        }
        Ok(())
    }

    /// Replaces the layer's file with a compressed one, unless it is that or `check_cancelled` fails first.
    pub(crate) fn compress(&self, check_cancelled: impl Fn() -> Result<()> + Sync) -> Result<()> {
        // Only an upload may wait for this thread, which can have the lowest priority: a layer that has a file
        // is not persisted again, and the two files are equal to any reader.
        let _compressing = self.0.compressing.lock();
        if !LayerFile::awaits_compression(&self.folder().layer_path(self.id())) {
            return Ok(());
        }
        self.replace_file(check_cancelled)
    }

    /// Writes the layer's file anew, from RAM as far as that has its pages.
    pub(crate) fn rewrite(&self) -> Result<()> {
        let _compressing = self.0.compressing.lock();
        self.replace_file(|| Ok(()))
    }

    fn replace_file(&self, check_cancelled: impl Fn() -> Result<()> + Sync) -> Result<()> {
        let old = self.file()?;
        self.write(true, check_cancelled)?;
        // Without a journal, the old file could be freed on disk before the folder names the new one.
        self.folder().sync()?;
        drop(old);
        Ok(())
    }

    fn write(&self, compress: bool, check_cancelled: impl Fn() -> Result<()> + Sync) -> Result<()> {
        let read = |first, bytes: &mut [u8]| check_cancelled().and_then(|()| self.read(first, bytes));
        LayerFile::write(&self.folder().layer_path(self.id()), self.id(), self.pages()?, compress, read)?;
        self.reopen();
        Ok(())
    }

    /// Turns to the file that has just been put in the store, or to the bucket if it has just been evicted.
    pub(crate) fn reopen(&self) {
        *self.0.location.lock() = Location::Stored(None);
    }
}

impl PartialEq for Layer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
