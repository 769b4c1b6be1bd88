//! A small new layer, with its pages in the daemon's heap, and the pool that they come from.
//!
//! Putting scattered pages into a sparse memfd takes longer than all the rest of a small seal, and most small
//! layers are never mapped: their pages are copied to workers. So they get a memfd only if a worker needs it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::{Mask, PAGE_SIZE, Page, Piece, Window};

pub(crate) struct LayerHeap {
    pages: Vec<PageBuffer>,
    /// Each window's pages, and how many come before them.
    windows: BTreeMap<Window, (Mask, usize)>,
    /// The resident pages of all layers.
    total: Arc<AtomicU64>,
    pool: Arc<PagePool>,
}

impl LayerHeap {
    pub fn new(total: Arc<AtomicU64>, pool: Arc<PagePool>) -> Self {
        Self { pages: Vec::new(), windows: BTreeMap::new(), total, pool }
    }

    /// Adds all that the layer holds of one window, with the contents in ascending order.
    pub fn push(&mut self, window: Window, pages: Mask, contents: impl Iterator<Item = PageBuffer>) {
        let before = self.pages.len();
        self.windows.insert(window, (pages, before));
        self.pages.extend(contents);
        assert_eq!(self.pages.len() - before, pages.count(), "each page has its contents");
        self.total.fetch_add(pages.count() as u64, Ordering::Relaxed);
    }

    /// Some of the pages that it holds, in order.
    pub fn pieces(&self, window: Window, pages: Mask) -> Vec<Piece<'_>> {
        let (held, before) = self.windows[&window];
        let runs = pages.runs().flat_map(|run| {
            let contents = self.pages[before + held.rank(run.start)..].iter().map(|page| &page[..]);
            run.zip(contents)
        });
        runs.collect()
    }

    /// Reads adjacent pages, all of which it must hold.
    pub fn read(&self, first: Page, bytes: &mut [u8]) {
        for (page, bytes) in (first.0..).map(Page).zip(bytes.chunks_mut(PAGE_SIZE)) {
            let (held, before) = self.windows[&page.window()];
            bytes.copy_from_slice(&*self.pages[before + held.rank(page.slot())]);
        }
    }
}

impl Drop for LayerHeap {
    fn drop(&mut self) {
        self.total.fetch_sub(self.pages.len() as u64, Ordering::Relaxed);
        self.pool.give_back(std::mem::take(&mut self.pages));
    }
}

pub(crate) type PageBuffer = Box<[u8; PAGE_SIZE]>;

/// 16 MiB.
const MAX_SPARES: usize = 4096;

/// Spare page buffers. Getting fresh memory from the kernel costs a seal more than copying into it does.
#[derive(Default)]
pub(crate) struct PagePool {
    spares: Mutex<Vec<PageBuffer>>,
    /// How many the next seal is expected to need.
    wanted: AtomicUsize,
}

fn allocate() -> PageBuffer {
    // Not zeros, which the allocator may leave for the kernel to supply at the first touch.
    vec![1; PAGE_SIZE].try_into().expect("it has a page's length")
}

impl PagePool {
    /// Makes `buffers` at least `count` long. Their contents are arbitrary.
    pub fn top_up(&self, buffers: &mut Vec<PageBuffer>, count: usize) {
        let missing = count.saturating_sub(buffers.len());
        if missing > 0 {
            let mut spares = self.spares.lock();
            let kept = spares.len().saturating_sub(missing);
            buffers.extend(spares.drain(kept..));
            drop(spares);
            buffers.resize_with(count, allocate);
        }
    }

    /// Keeps as many as are wanted, and frees the rest.
    pub fn give_back(&self, mut buffers: Vec<PageBuffer>) {
        let mut spares = self.spares.lock();
        let room = self.wanted.load(Ordering::Relaxed).saturating_sub(spares.len());
        spares.extend(buffers.drain(buffers.len().saturating_sub(room)..));
    }

    pub fn expect(&self, pages: usize) {
        self.wanted.store((pages + pages / 4).min(MAX_SPARES), Ordering::Relaxed);
    }

    pub fn restock(&self) {
        let missing = self.wanted.load(Ordering::Relaxed).saturating_sub(self.spares.lock().len());
        self.give_back(std::iter::repeat_with(allocate).take(missing).collect());
    }
}
