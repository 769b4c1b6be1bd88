//! Turns a stopped guest's private pages into a new layer and image.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;

use super::{Mapped, Memory, Private};
use crate::error::{Doing, Result};
use crate::layer_heap::LayerHeap;
use crate::layer_ram::create_memfd;
use crate::page::{Mask, PAGE_SIZE, Page, PageSet, WINDOW_SIZE, Window, bytes_of, is_zero};
use crate::{Image, Layer, parallel};

/// 16 MiB, of which the worker's own memory is a small part.
const WORTH_PRECOPYING: usize = if cfg!(test) { 0 } else { 4096 };

/// A window with fewer written pages is left to the seal: tracking it would cost the guest more in faults.
const DENSE: usize = 32;

/// A layer of more pages is likely to be mapped, and goes straight into a memfd.
const FITS_THE_HEAP: usize = 1024;

pub struct Sealed {
    pub image: Image,
    /// The new layer, and the number of its pages.
    pub layer: Layer,
    pub new_pages: usize,
    /// Each window that had private pages, with those that are unlikely to be written again soon, and the
    /// others: the ones that changed in this seal and also in the last.
    pub(super) touched: Vec<(Window, Mask, Mask)>,
}

/// What became of one window's private pages.
#[derive(Clone, Copy, Default)]
struct Sorted {
    copied: Mask,
    zeros: Mask,
    unchanged: Mask,
}

impl Sorted {
    fn all(self) -> Mask {
        self.copied | self.zeros | self.unchanged
    }

    fn map(self, change: impl Fn(Mask) -> Mask) -> Self {
        Self { copied: change(self.copied), zeros: change(self.zeros), unchanged: change(self.unchanged) }
    }

    fn with(self, other: Self) -> Self {
        let Self { copied, zeros, unchanged } = other;
        Self {
            copied: self.copied | copied,
            zeros: self.zeros | zeros,
            unchanged: self.unchanged | unchanged,
        }
    }
}

/// The layer that the next seal will finish.
#[derive(Default)]
pub struct Draft {
    memfd: Option<File>,
    /// All that has been copied, which may be more than the image will use.
    pages: PageSet,
    /// What is known of pages copied while the guest ran. It holds for those not written since.
    early: BTreeMap<Window, Sorted>,
}

#[derive(Default)]
struct Buffers {
    new: Vec<u8>,
    old: Vec<u8>,
}

impl Memory {
    /// Copies a large set of written pages while the guest still runs, so that it stands still only for
    /// what it writes meanwhile. Does nothing for a small set, or where writes cannot be tracked.
    pub fn precopy(&self, draft: &mut Draft) -> Result<()> {
        let Some(uffd) = self
            .uffd
            .as_ref()
            .filter(|uffd| uffd.tracks_writes && self.remote.resident_pages().private > WORTH_PRECOPYING)
        else {
            return Ok(());
        };
        let _phase = tracing::debug_span!("precopy");
        let Private { data, unwritten, .. } = self.private()?;
        let written =
            data.windows().filter(|(window, pages)| (*pages & !unwritten.mask(*window)).count() >= DENSE);
        let mut state = self.state.lock();
        let mut tracked = Vec::new();
        for (window, _) in written {
            let is_ready = state.mapped[window.0 as usize].served
                || uffd.register_for_tracking(self.address + window.offset(), WINDOW_SIZE as u64).is_ok();
            state.tracked.insert(window);
            // A window that cannot be tracked is left to the seal.
            tracked.extend(
                is_ready
                    .then(|| self.pagemap.track(window.0..window.0 + 1).ok())
                    .flatten()
                    .iter()
                    .flat_map(PageSet::windows),
            );
        }
        let image = state.image.clone();
        drop(state);
        let sorted = self.copy_windows(&image, &tracked, draft)?;
        draft.early.extend(tracked.iter().map(|(window, _)| *window).zip(sorted));
        Ok(())
    }

    /// Records windows that the guest gave back. Call it with what the worker reports each time it stops.
    pub fn released(&self, windows: &[Window], draft: &mut Draft) {
        let state = &mut *self.state.lock();
        for &window in windows {
            if let Some(mapped) = state.mapped.get_mut(window.0 as usize) {
                *mapped = Mapped::default();
                draft.early.remove(&window);
                state.image.map.assign(window, Mask::FULL, None);
            }
        }
    }

    /// Captures the memory of a guest whose vCPUs and devices are stopped. The worker is only read, so
    /// the guest can run on whether this succeeds or not.
    pub fn seal(&self, draft: Draft) -> Result<Sealed> {
        let mut image = self.state.lock().image.clone();
        let private = self.written()?;
        let tracked = self.stop_tracking()?;
        let (mut early, mut windows) = (Vec::new(), Vec::new());
        for (window, pages) in private.data.windows() {
            let unwritten = pages & private.unwritten.mask(window);
            let known = draft.early.get(&window).copied().unwrap_or_default().map(|mask| mask & unwritten);
            // Outside a pre-copy's windows, only the pager marks pages, and its copies equal the image.
            let skipped = if tracked.contains(&window) { known.all() } else { unwritten };
            if !(pages & !skipped | known.all()).is_empty() {
                early.push(known);
                windows.push((window, pages & !skipped));
            }
        }
        let (late, layer) = self.finish_layer(&image, &windows, draft)?;
        let new_pages = layer.pages()?.count();
        let mut touched = Vec::with_capacity(windows.len());
        for (((window, _), early), late) in windows.into_iter().zip(early).zip(late) {
            let Sorted { copied, zeros, unchanged } = early.with(late);
            let (leaf, mut hot) = (image.map.leaf(window), Mask::EMPTY);
            let was_written_last = |slot: &usize| {
                leaf.and_then(|leaf| leaf.owner(*slot)).is_some_and(|layer| Some(layer.id()) == image.newest)
            };
            (copied | zeros).slots().filter(was_written_last).for_each(|slot| hot.set(slot));
            image.map.assign(window, copied, Some(&layer));
            image.map.assign(window, zeros, None);

            touched.push((window, (unchanged | copied | zeros) & !hot, hot));
        }
        let mut hot = PageSet::default();
        touched.iter().for_each(|&(window, _, pages)| hot.add(window, pages));
        (image.newest, image.hot) = (Some(layer.id()), hot.into());
        // The kernel may swap a page that the guest zeroed for its own zero page, as KSM does.
        for (window, pages) in private.zeros.windows() {
            let stale = image.map.leaf(window).map_or(Mask::EMPTY, |leaf| pages & !leaf.pages_of(None));
            image.map.assign(window, stale, None);
        }
        self.state.lock().image = image.clone();
        Ok(Sealed { image, layer, new_pages, touched })
    }

    fn written(&self) -> Result<Private> {
        let state = self.state.lock();
        // After a pre-copy, a mark no longer shows that a page equals the image.
        if self.uffd.as_ref().is_none_or(|uffd| !uffd.tracks_writes) || !state.tracked.is_empty() {
            return self.private();
        }
        let served = (0..).map(Window).zip(&state.mapped).filter(|(_, mapped)| mapped.served);
        let served: Vec<_> = served.map(|(window, mapped)| (window, mapped.absent)).collect();
        self.pagemap.written(&served, self.remote.resident_pages().all)
    }

    /// Unmarks the windows of any pre-copy, finished or abandoned, and returns them. A mark that stayed would
    /// pass for the pager's. Also, a marked page that is discarded still shows in the pagemap.
    fn stop_tracking(&self) -> Result<BTreeSet<Window>> {
        let mut state = self.state.lock();
        for (uffd, window) in
            self.uffd.iter().flat_map(|uffd| state.tracked.iter().map(move |window| (uffd, window)))
        {
            uffd.stop_tracking(self.address + window.offset(), WINDOW_SIZE as u64)?;
        }
        Ok(std::mem::take(&mut state.tracked))
    }

    fn finish_layer(
        &self,
        image: &Image,
        windows: &[(Window, Mask)],
        mut draft: Draft,
    ) -> Result<(Vec<Sorted>, Layer)> {
        let count = windows.iter().map(|(_, pages)| pages.count()).sum();
        if draft.memfd.is_some() || count > FITS_THE_HEAP {
            let sorted = self.copy_windows(image, windows, &mut draft)?;
            let memfd = draft.memfd.expect("copying made it");
            return Ok((sorted, Layer::from_memfd(&self.store, memfd, draft.pages)?));
        }
        let _phase = tracing::debug_span!("copy");
        let (mut heap, mut buffers) =
            (LayerHeap::with_room_for(count, self.store.resident_counter()), Buffers::default());
        let mut all = Vec::with_capacity(windows.len());
        for &(window, pages) in windows {
            let sorted = self.copy_changes(image, window, pages, &mut buffers, |first, run| {
                heap.push(first, run);
                Ok(())
            })?;
            draft.pages.add(window, sorted.copied);
            all.push(sorted);
        }
        Ok((all, Layer::from_heap(&self.store, heap, draft.pages)))
    }

    fn copy_windows(
        &self,
        image: &Image,
        windows: &[(Window, Mask)],
        draft: &mut Draft,
    ) -> Result<Vec<Sorted>> {
        let _phase = tracing::debug_span!("copy");
        // Writes to one memfd take turns, so threads pay off later here than elsewhere.
        let count: usize = windows.iter().map(|(_, pages)| pages.count()).sum();
        let memfd = &*draft
            .memfd
            .take()
            .map_or_else(|| create_memfd(image.size()), Ok)
            .map(|memfd| draft.memfd.insert(memfd))?;
        let sorted = parallel::map(windows, count / 4, |buffers, &(window, pages)| {
            self.copy_changes(image, window, pages, buffers, |first, run| {
                memfd.write_all_at(run, first.offset()).doing("copy pages to a layer")
            })
        })?;
        windows.iter().zip(&sorted).for_each(|((window, _), sorted)| draft.pages.add(*window, sorted.copied));
        Ok(sorted)
    }

    /// Gives `keep` those of `pages` that differ from `image` and are not zeros. A page can be private
    /// without a change: the pager copied it, or KVM faulted it in for writing to serve a read.
    fn copy_changes(
        &self,
        image: &Image,
        window: Window,
        pages: Mask,
        buffers: &mut Buffers,
        mut keep: impl FnMut(Page, &[u8]) -> Result<()>,
    ) -> Result<Sorted> {
        let (Buffers { new, old }, mut sorted) = (buffers, Sorted::default());
        if pages.is_empty() {
            return Ok(sorted);
        }
        let len = pages.count() * PAGE_SIZE;
        new.resize(len.max(new.len()), 0);
        self.remote.read(window, pages, &mut new[..len])?;
        let contents = |run: &std::ops::Range<usize>| {
            let before = (pages & Mask::of(0..run.start)).count();
            &new[bytes_of(&(before..before + run.len()))]
        };

        for (run, owner) in image.map.extents(window, pages) {
            if let Some(layer) = owner {
                old.resize((run.len() * PAGE_SIZE).max(old.len()), 0);
                layer.read(window.page(run.start), &mut old[..run.len() * PAGE_SIZE])?;
            }
            for (index, page) in contents(&run).chunks(PAGE_SIZE).enumerate() {
                let kind = match (owner, is_zero(page)) {
                    (None, true) => &mut sorted.unchanged,
                    (Some(_), true) => &mut sorted.zeros,
                    (Some(_), false) if *page == old[bytes_of(&(index..index + 1))] => &mut sorted.unchanged,
                    (_, false) => &mut sorted.copied,
                };
                kind.set(run.start + index);
            }
        }
        sorted.copied.runs().try_for_each(|run| keep(window.page(run.start), contents(&run))).map(|()| sorted)
    }
}
