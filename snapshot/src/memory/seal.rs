//! Turns a guest's written pages into a new layer and image.

use std::sync::Arc;

use super::{Mapped, Memory};
use crate::error::Result;
use crate::layer_heap::LayerHeap;
use crate::layer_ram::{create_memfd, write_pieces};
use crate::page::{Mask, PAGE_SIZE, PageSet, Window, is_zero};
use crate::page_pool::PageBuffer;
use crate::{Image, Layer, parallel};

/// A layer of more pages is likely to be mapped, and goes straight into a memfd.
pub(super) const FITS_THE_HEAP: usize = if cfg!(test) { 200 } else { 4096 };

/// The pages of one window that differ from the image.
#[derive(Clone, Copy, Default)]
pub(super) struct Changes {
    pub data: Mask,
    /// Those that have become zeros, which no layer holds.
    pub zeros: Mask,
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
    pub fn seal(&self) -> Result<Image> {
        let _tracking = self.tracking.lock();
        let watch = self.state.lock().take_watch();
        let found = if watch.is_some() { self.scan(true)? } else { self.scan_for_writes()? };
        let state = self.state.lock();
        if let Some(watch) = watch {
            watch.learn(&state, &found);
        }
        let (image, pages) = (state.image.clone(), found.changeable(&state.unsure));
        drop(state);
        let captured = self.capture(&image, &pages)?;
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
        captured
            .changes
            .iter()
            .for_each(|(window, changes)| written.add(*window, changes.data | changes.zeros));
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
        self.state.lock().image.map.differences(&image.map).next().is_none()
    }

    /// Makes a layer of those of the private `pages` that differ from `image`.
    pub(super) fn capture(&self, image: &Image, pages: &PageSet) -> Result<Captured> {
        let _phase = tracing::debug_span!("copy");
        let windows: Vec<_> = pages.windows().collect();
        let held = |changes: &[(Window, Changes)]| {
            PageSet::from_iter(changes.iter().map(|(window, changes)| (*window, changes.data)))
        };
        if pages.count() > FITS_THE_HEAP {
            let memfd = create_memfd(image.size())?;
            // Writes to one memfd take turns, so threads pay off later here than elsewhere.
            let changes = parallel::map(&windows, pages.count() / 4, |buffers, &(window, pages)| {
                let changes = self.compare(image, window, pages, buffers)?;
                let read = pages.slots().zip(buffers.iter().map(|page: &PageBuffer| &page[..]));
                let pieces: Vec<_> = read.filter(|(slot, _)| changes.data.has(*slot)).collect();
                write_pieces(&memfd, window, &pieces).map(|()| (window, changes))
            })?;
            return Ok(Captured { layer: Layer::from_memfd(&self.store, memfd, held(&changes))?, changes });
        }
        let mut heap = LayerHeap::new(&self.store);
        let (mut buffers, mut changes) = (Vec::new(), Vec::with_capacity(windows.len()));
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
        Ok(Captured { layer: Layer::from_heap(&self.store, heap, held), changes })
    }

    /// Reads private pages into the first of `buffers`, and finds those that differ from `image`.
    pub(super) fn compare(
        &self,
        image: &Image,
        window: Window,
        pages: Mask,
        buffers: &mut Vec<PageBuffer>,
    ) -> Result<Changes> {
        self.store.spare_pages().top_up(buffers, pages.count());
        self.remote.read(window, pages, &mut buffers[..pages.count()])?;
        let mut changes = Changes::default();
        image.lend(window, pages, |pieces| {
            for &(first, bytes) in pieces {
                let now = &buffers[pages.rank(first)..];
                for ((slot, before), now) in (first..).zip(bytes.chunks(PAGE_SIZE)).zip(now) {
                    if before != &now[..] {
                        let kind = if is_zero(&now[..]) { &mut changes.zeros } else { &mut changes.data };
                        kind.set(slot);
                    }
                }
            }
            Ok(())
        })?;
        Ok(changes)
    }
}
