//! Turns a guest's written pages into a new layer and image.

use std::sync::Arc;

use super::{Mapped, Memory, Query, resident};
use crate::layer_heap::{LayerHeap, PageBuffer};
use crate::layer_ram::{create_memfd, write_pieces};
use crate::{Image, Layer, Mask, PAGE_SIZE, Page, PageSet, Result, Window, by_window, is_zero, parallel};

/// A layer of more pages is likely to be mapped, and goes straight into a memfd.
pub(super) const FITS_THE_HEAP: usize = if cfg!(test) { 200 } else { 4096 };

/// Where a seal puts the written pages, if they are many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// They take up RAM twice until the guest settles, and other guests can then map them at once.
    Ram,
    /// Straight into the store, which takes no RAM. The guest keeps its private pages.
    Store,
}

/// The pages of one window that differ from the image.
#[derive(Clone, Copy, Default)]
pub(super) struct Changes {
    pub data: Mask,
    /// Those that have become zeros, which no layer holds.
    pub zeros: Mask,
}

impl Changes {
    fn note(&mut self, slot: usize, page: &[u8]) {
        let kind = if is_zero(page) { &mut self.zeros } else { &mut self.data };
        kind.set(slot);
    }
}

/// A new layer, and what it changes in the image that it was compared with.
pub(super) struct Captured {
    layer: Layer,
    changes: Vec<(Window, Changes)>,
}

impl Captured {
    pub fn apply(&self, image: &mut Image) {
        for &(window, Changes { data, zeros }) in &self.changes {
            image.map.assign(window, data, Some(&self.layer));
            image.map.assign(window, zeros, None);
        }
    }
}

impl Memory {
    /// Records windows that the guest gave back. Call it with what the worker reports each time it stops.
    pub fn released(&self, windows: &[Window]) {
        let state = &mut *self.state.lock();
        for &window in windows {
            if let Some(mapped) = state.mapped.get_mut(window.0 as usize) {
                *mapped = Mapped::default();
                state.image.map.assign(window, Mask::FULL, None);
                state.forget(window);
                // Pages may have been marked against the old image since the guest gave the window back.
                state.unsure.add(window, Mask::FULL);
            }
        }
    }

    /// Captures the memory of a guest whose vCPUs and devices are stopped. The worker is only read, so
    /// the guest can run on whether this succeeds or not.
    pub fn seal(&self, destination: Destination) -> Result<Image> {
        let _tracking = self.tracking.lock();
        let watch = self.state.lock().take_watch();
        let found = if watch.is_some() { self.scan(Query::All)? } else { self.scan_for_writes()? };
        let mut state = self.state.lock();
        if let Some(watch) = watch {
            watch.learn(&state, &found);
        }
        state.faulted = PageSet::default();
        state.was_sealed = true;
        let image = state.image.clone();
        let pages = found.maybe_changed(&state.unsure);
        drop(state);
        let captured = self.capture(&image, &pages, destination)?;
        drop(image);

        let state = &mut *self.state.lock();
        captured.apply(&mut state.image);
        // The kernel may swap a page that the guest zeroed for its own zero page, as KSM does.
        for (window, pages) in found.zeros.windows() {
            let held = state.image.map.leaf(window).map_or(Mask::EMPTY, |leaf| !leaf.pages_of(None));
            state.image.map.assign(window, pages & held, None);
        }
        // A page can be written without a change, as when a reference count goes up and down.
        let unmarked = found.private.without(&found.marked);
        let mut written = unmarked.without(&state.unmarked);
        for (window, changes) in &captured.changes {
            written.add(*window, changes.data | changes.zeros);
        }
        state.image.hints = Arc::new(state.image.hints.after_seal(&written));
        state.image.newest = Some(captured.layer.id());
        state.unmarked = unmarked;
        state.unsure = PageSet::default();
        state.private = found.private.clone();
        state.duplicates = found.private;
        Ok(state.image.clone())
    }

    /// Turns to an image with the same contents as the last seal's, such as a merged one. The next
    /// [`Self::settle`] lets go of the layers that it replaces.
    pub fn adopt(&self, image: &Image) {
        let is_other = !self.holds(image);
        let state = &mut *self.state.lock();
        state.image = image.clone();
        state.has_adopted |= is_other;
    }

    /// Whether the last seal, or what was adopted since, is `image`.
    pub fn holds(&self, image: &Image) -> bool {
        self.state.lock().image.is_same_as(image)
    }

    /// Makes a layer of those of the private `pages` that differ from `image`.
    pub(super) fn capture(
        &self,
        image: &Image,
        pages: &PageSet,
        destination: Destination,
    ) -> Result<Captured> {
        let _phase = tracing::debug_span!("copy");
        let windows: Vec<_> = pages.windows().collect();
        let held = |changes: &[(Window, Changes)]| {
            PageSet::from_iter(changes.iter().map(|(window, changes)| (*window, changes.data)))
        };
        if pages.count() > FITS_THE_HEAP && destination == Destination::Store {
            let changes = parallel::map(&windows, pages.count(), |buffers, &(window, pages)| {
                self.compare(image, window, pages, buffers).map(|changes| (window, changes))
            })?;
            // A running guest may change a page between the two readings. It has then cleared the page's mark.
            let layer = Layer::write_new(self.store.layers(), &held(&changes), |first, bytes| {
                self.read(first, bytes)
            })?;
            return Ok(Captured { layer, changes });
        }
        if pages.count() > FITS_THE_HEAP {
            let memfd = create_memfd(image.size())?;
            // Writes to one memfd take turns, so threads pay off later here than elsewhere.
            let changes = parallel::map(&windows, pages.count() / 4, |buffers, &(window, pages)| {
                let changes = self.compare(image, window, pages, buffers)?;
                let read = pages.slots().zip(buffers.iter().map(|page: &PageBuffer| &page[..]));
                let pieces: Vec<_> = read.filter(|(slot, _)| changes.data.has(*slot)).collect();
                write_pieces(&memfd, window, &pieces)?;
                Ok((window, changes))
            })?;
            let layer = Layer::from_memfd(self.store.layers(), memfd, held(&changes))?;
            return Ok(Captured { layer, changes });
        }
        let mut heap =
            LayerHeap::new(self.store.layers().resident_pages.clone(), self.store.spare_pages().clone());
        let mut buffers = Vec::new();
        let mut changes = Vec::with_capacity(windows.len());
        for (window, pages) in windows {
            let changed = self.compare(image, window, pages, &mut buffers)?;
            let mut slots = pages.slots();
            let is_changed = |_: &mut PageBuffer| slots.next().is_some_and(|slot| changed.data.has(slot));
            heap.push(window, changed.data, buffers.extract_if(.., is_changed));
            changes.push((window, changed));
        }
        let held = held(&changes);
        self.store.spare_pages().expect(held.count());
        self.store.spare_pages().give_back(buffers);
        Ok(Captured { layer: Layer::from_heap(self.store.layers(), heap, held), changes })
    }

    /// Reads adjacent private pages.
    fn read(&self, first: Page, mut bytes: &mut [u8]) -> Result<()> {
        by_window(first, bytes.len() / PAGE_SIZE).try_for_each(|(window, slots)| {
            let piece = bytes.split_off_mut(..slots.len() * PAGE_SIZE).expect("the pieces add up");
            self.worker.read(window, Mask::of(slots), piece.as_chunks_mut().0.iter_mut())
        })
    }

    /// Reads private pages into the first of `buffers`, and finds those that differ from `image`. Where that is
    /// not in RAM they count as changed, so that no seal waits to read from a disk or a bucket.
    pub(super) fn compare(
        &self,
        image: &Image,
        window: Window,
        pages: Mask,
        buffers: &mut Vec<PageBuffer>,
    ) -> Result<Changes> {
        self.store.spare_pages().top_up(buffers, pages.count());
        self.worker.read(window, pages, buffers[..pages.count()].iter_mut().map(|page| &mut **page))?;
        let mut changes = Changes::default();
        let comparable = resident(image, window, pages);
        for slot in (pages & !comparable).slots() {
            changes.note(slot, &buffers[pages.rank(slot)][..]);
        }
        image.with_pages(window, comparable, |pieces| {
            for &(first, bytes) in pieces {
                let now = &buffers[pages.rank(first)..];
                for ((slot, before), now) in (first..).zip(bytes.chunks(PAGE_SIZE)).zip(now) {
                    if before != &now[..] {
                        changes.note(slot, &now[..]);
                    }
                }
            }
            Ok(())
        })?;
        Ok(changes)
    }
}
