//! A layer in RAM: a sparse memfd with each page at its own offset, which workers can map but not write.
#![allow(unsafe_code)] // Maps the memfd, to fill it and to read it without copying.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::IoSlice;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use crate::{
    Doing, Mask, PAGE_SIZE, Page, PageSet, Piece, Result, WINDOW_PAGES, WINDOW_SIZE, Window, adjacent,
    bytes_of,
};

pub(crate) fn create_memfd(len: u64) -> Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let memfd = File::from(memfd_create("forkling-layer", flags).doing("create a layer in RAM")?);
    memfd.set_len(len).doing("size a layer in RAM")?;
    Ok(memfd)
}

/// Puts ascending pages of one window into a layer's memfd, in one call for each run.
pub(crate) fn write_pieces(memfd: &File, window: Window, pieces: &[Piece<'_>]) -> Result<()> {
    for run in pieces.chunk_by(|(slot, bytes), (next, _)| slot + bytes.len() / PAGE_SIZE == *next) {
        let mut slices: Vec<_> = run.iter().map(|(_, bytes)| IoSlice::new(bytes)).collect();
        let mut left = slices.as_mut_slice();
        let mut offset = window.page(run[0].0).offset();
        while !left.is_empty() {
            let written = rustix::io::pwritev(memfd, left, offset).doing("copy pages to a layer")?;
            IoSlice::advance_slices(&mut left, written);
            offset += written as u64;
        }
    }
    Ok(())
}

/// A read-only descriptor could be reopened for writing, so only seals keep a worker from writing.
fn forbid_writes(memfd: &File) -> Result<()> {
    let seals = SealFlags::FUTURE_WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    fcntl_add_seals(memfd, seals).doing("seal a layer in RAM")
}

pub(crate) struct LayerRam {
    pub memfd: File,
    /// `None` once every page is in.
    filling: Mutex<Option<Filling>>,
    complete: AtomicBool,
    /// Made when first needed. `None` if the process may have no more mappings.
    view: OnceLock<Option<Mapping>>,
    /// The windows whose holes have been given pages.
    solid: Mutex<BTreeSet<Window>>,
    resident: AtomicU64,
    /// The resident pages of all layers.
    total: Arc<AtomicU64>,
}

struct Filling {
    mapping: Arc<Mapping>,
    /// A hole in the memfd reads as zeros, so only this tells a filled page from a missing one.
    filled: PageSet,
    missing: usize,
}

impl LayerRam {
    /// Takes over a memfd that already holds all of the layer's `count` pages.
    pub fn complete(memfd: File, count: usize, total: Arc<AtomicU64>) -> Result<Self> {
        forbid_writes(&memfd)?;
        total.fetch_add(count as u64, Ordering::Relaxed);
        Ok(Self::new(memfd, None, count as u64, total))
    }

    pub fn empty(pages: &PageSet, total: Arc<AtomicU64>) -> Result<Self> {
        let memfd = create_memfd(pages.span())?;
        // The seal spares mappings made before it.
        let mapping = Arc::new(Mapping::new(&memfd, pages.span(), ProtFlags::READ | ProtFlags::WRITE)?);
        forbid_writes(&memfd)?;
        let filling = Filling { mapping, filled: PageSet::default(), missing: pages.count() };
        Ok(Self::new(memfd, Some(filling), 0, total))
    }

    fn new(memfd: File, filling: Option<Filling>, resident: u64, total: Arc<AtomicU64>) -> Self {
        Self {
            memfd,
            complete: filling.is_none().into(),
            filling: filling.into(),
            view: OnceLock::new(),
            solid: Mutex::default(),
            resident: resident.into(),
            total,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.complete.load(Ordering::Acquire)
    }

    pub fn resident_pages(&self) -> u64 {
        self.resident.load(Ordering::Relaxed)
    }

    /// Those of the layer's pages in `window` that are in RAM. Says nothing of pages the layer lacks.
    pub fn filled(&self, window: Window) -> Mask {
        if self.is_complete() {
            return Mask::FULL;
        }
        self.filling.lock().as_ref().map_or(Mask::FULL, |filling| filling.filled.mask(window))
    }

    /// Puts in `pages`, which all belong to the layer, and returns how many of them were missing.
    pub fn fill(&self, pages: &[Page], contents: &[u8]) -> usize {
        // The copying is done outside the lock, so that threads fill side by side. Two that fill the same
        // page write the same bytes.
        let Some(mapping) = self.filling.lock().as_ref().map(|filling| filling.mapping.clone()) else {
            return 0;
        };
        for (first, run) in adjacent(pages) {
            mapping.write(first, &contents[bytes_of(&run)]);
        }
        let mut guard = self.filling.lock();
        let Some(filling) = guard.as_mut() else { return 0 };
        let mut added = 0;
        for page in pages {
            added += usize::from(!filling.filled.mask(page.window()).has(page.slot()));
            filling.filled.add_run(*page, 1);
        }
        filling.missing -= added;
        self.resident.fetch_add(added as u64, Ordering::Relaxed);
        self.total.fetch_add(added as u64, Ordering::Relaxed);
        if filling.missing == 0 {
            self.complete.store(true, Ordering::Release);
            *guard = None;
        }
        added
    }

    /// Gives pages to the holes of a window in which the layer holds `held`, and counts them.
    ///
    /// The kernel does that too, unseen, when a worker touches a hole that no userfaultfd guards.
    pub fn fill_holes(&self, window: Window, held: Mask) -> Result<()> {
        let mut solid = self.solid.lock();
        if held != Mask::FULL && !solid.contains(&window) {
            fallocate(&self.memfd, FallocateFlags::empty(), window.offset(), WINDOW_SIZE as u64)
                .doing("give pages to a layer's holes")?;
            solid.insert(window);
            let added = (WINDOW_PAGES - held.count()) as u64;
            self.resident.fetch_add(added, Ordering::Relaxed);
            self.total.fetch_add(added, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Some of the layer's pages where they lie, if they are in RAM.
    pub fn pieces(&self, window: Window, pages: Mask) -> Option<Vec<Piece<'_>>> {
        if !(pages & !self.filled(window)).is_empty() {
            return None;
        }
        let map = || Mapping::new(&self.memfd, self.memfd.metadata().ok()?.len(), ProtFlags::READ).ok();
        let view = self.view.get_or_init(map).as_ref()?;
        let piece = |run: std::ops::Range<usize>| {
            let address = view.address(window.page(run.start), run.len());
            let len = run.len() * PAGE_SIZE;
            // SAFETY: the range is inside the mapping, which lives as long as `self`. The memfd is sealed
            // and the pages are filled, so they never change: a thread that is late with filling writes the same.
            (run.start, unsafe { std::slice::from_raw_parts(address.cast_const(), len) })
        };
        Some(pages.runs().map(piece).collect())
    }

    /// Reads pages that [`Self::filled`] has reported.
    pub fn read(&self, first: Page, bytes: &mut [u8]) -> Result<()> {
        self.memfd.read_exact_at(bytes, first.offset()).doing("read a layer in RAM")
    }
}

impl Drop for LayerRam {
    fn drop(&mut self) {
        self.total.fetch_sub(self.resident_pages(), Ordering::Relaxed);
    }
}

struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: only filled pages are read, and every write to a page has the same bytes.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(memfd: &File, len: u64, prot: ProtFlags) -> Result<Self> {
        let len = usize::try_from(len).expect("a 64-bit host");
        // SAFETY: the kernel picks an address that nothing else uses.
        let start = unsafe { mmap(ptr::null_mut(), len, prot, MapFlags::SHARED, memfd, 0) }
            .doing("map a layer in RAM")?;
        // A huge page would spend 2 MiB on one scattered page. Kernels without them refuse the advice.
        // SAFETY: the range was just mapped, and the advice changes no contents.
        let _ = unsafe { madvise(start, len, Advice::LinuxNoHugepage) };
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap never returns null"), len })
    }

    fn address(&self, first: Page, count: usize) -> *mut u8 {
        assert!((first.0 as usize + count) * PAGE_SIZE <= self.len, "the pages are inside the layer");
        self.start.as_ptr().wrapping_add(first.0 as usize * PAGE_SIZE)
    }

    fn write(&self, first: Page, contents: &[u8]) {
        let len = contents.len();
        let address = self.address(first, len / PAGE_SIZE);
        // SAFETY: the range is inside the mapping, into which no reference is ever made. The advice only
        // takes the faults in one system call, which the copy would otherwise take one by one.
        unsafe {
            let _ = madvise(address.cast(), len, Advice::LinuxPopulateWrite);
            ptr::copy_nonoverlapping(contents.as_ptr(), address, len);
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no pointer into it outlives `self`.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
