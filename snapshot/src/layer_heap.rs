//! A small new layer, with its pages side by side in the daemon's heap.
//!
//! Putting scattered pages into a sparse memfd takes longer than all the rest of a small seal, and most small
//! layers are never mapped: the pager copies from them. So they get their memfd only if a worker needs it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::page::{Mask, PAGE_SIZE, Page, Window, by_window, bytes_of};

pub(crate) struct LayerHeap {
    bytes: Vec<u8>,
    /// Each window's pages, and how many come before them.
    windows: BTreeMap<Window, (Mask, usize)>,
    /// The resident pages of all layers.
    total: Arc<AtomicU64>,
}

impl LayerHeap {
    pub fn with_room_for(pages: usize, total: Arc<AtomicU64>) -> Self {
        Self { bytes: Vec::with_capacity(pages * PAGE_SIZE), windows: BTreeMap::new(), total }
    }

    /// Runs must come in ascending order.
    pub fn push(&mut self, first: Page, contents: &[u8]) {
        let count = contents.len() / PAGE_SIZE;
        let (mask, _) =
            self.windows.entry(first.window()).or_insert((Mask::EMPTY, self.bytes.len() / PAGE_SIZE));
        *mask = *mask | Mask::of(first.slot()..first.slot() + count);
        self.bytes.extend_from_slice(contents);
        self.total.fetch_add(count as u64, Ordering::Relaxed);
    }

    pub fn pages(&self) -> usize {
        self.bytes.len() / PAGE_SIZE
    }

    pub fn shrink_to_fit(&mut self) {
        self.bytes.shrink_to_fit();
    }

    fn run(&self, window: Window, slots: &Range<usize>) -> &[u8] {
        let (mask, before) = self.windows[&window];
        let start = before + (mask & Mask::of(0..slots.start)).count();
        &self.bytes[bytes_of(&(start..start + slots.len()))]
    }

    pub fn runs(&self) -> impl Iterator<Item = (Page, &[u8])> {
        let runs =
            self.windows.iter().flat_map(|(&window, (mask, _))| mask.runs().map(move |run| (window, run)));
        runs.map(|(window, run)| (window.page(run.start), self.run(window, &run)))
    }

    /// Reads adjacent pages, all of which it must hold.
    pub fn read(&self, first: Page, mut bytes: &mut [u8]) {
        for (window, slots) in by_window(first, bytes.len() / PAGE_SIZE) {
            let piece = bytes.split_off_mut(..slots.len() * PAGE_SIZE).expect("the pieces add up");
            piece.copy_from_slice(self.run(window, &slots));
        }
    }
}

impl Drop for LayerHeap {
    fn drop(&mut self) {
        self.total.fetch_sub(self.pages() as u64, Ordering::Relaxed);
    }
}
