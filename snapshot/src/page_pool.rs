//! Spare page buffers. Getting fresh memory from the kernel costs a seal more than copying into it does.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::PAGE_SIZE;

pub(crate) type PageBuffer = Box<[u8; PAGE_SIZE]>;

/// 16 MiB.
const MAX_SPARES: usize = 4096;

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
