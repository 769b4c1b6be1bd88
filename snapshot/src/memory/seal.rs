//! Turns a stopped guest's private pages into a new layer and image.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::{Mapped, Memory};
use crate::error::{Doing, Result};
use crate::layer_ram::create_memfd;
use crate::page::{Mask, PAGE_SIZE, PageSet, Window, bytes_of, is_zero};
use crate::{Image, Layer, parallel};

pub struct Sealed {
    pub image: Image,
    /// The pages in the new layer.
    pub new_pages: usize,
    /// Each window that had private pages, with those of them that the image already held.
    pub(super) touched: Vec<(Window, Mask)>,
}

/// What became of one window's private pages.
struct Sorted {
    copied: Mask,
    zeros: Mask,
    unchanged: Mask,
}

#[derive(Default)]
struct Buffers {
    new: Vec<u8>,
    old: Vec<u8>,
}

impl Memory {
    /// Records windows that the guest gave back. Call it with what the worker reports each time it stops.
    pub fn released(&self, windows: &[Window]) {
        let state = &mut *self.state.lock();
        for &window in windows {
            if let Some(mapped) = state.mapped.get_mut(window.0 as usize) {
                *mapped = Mapped::default();
                state.image.map.assign(window, Mask::FULL, None);
            }
        }
    }

    /// Captures the memory of a guest whose vCPUs and devices are stopped. The worker is only read, so
    /// the guest can run on whether this succeeds or not.
    pub fn seal(&self) -> Result<Sealed> {
        let mut image = self.state.lock().image.clone();
        let private = self.pagemap.private()?;
        let windows: Vec<_> = private.data.windows().collect();
        let memfd = create_memfd(image.size())?;
        let sorted = parallel::map(&windows, private.data.count(), |buffers, &(window, pages)| {
            self.copy_changes(&image, window, pages, &memfd, buffers)
        })?;

        let mut copied = PageSet::default();
        windows.iter().zip(&sorted).for_each(|((window, _), sorted)| copied.add(*window, sorted.copied));
        let new_pages = copied.count();
        let layer = Layer::from_memfd(&self.store, memfd, copied)?;
        let mut touched = Vec::with_capacity(windows.len());
        for ((window, _), Sorted { copied, zeros, unchanged }) in windows.into_iter().zip(sorted) {
            image.map.assign(window, copied, Some(&layer));
            image.map.assign(window, zeros, None);
            touched.push((window, unchanged));
        }
        // The kernel may swap a page that the guest zeroed for its own zero page, as KSM does.
        for (window, pages) in private.zeros.windows() {
            let stale = image.map.leaf(window).map_or(Mask::EMPTY, |leaf| pages & !leaf.pages_of(None));
            image.map.assign(window, stale, None);
        }
        self.state.lock().image = image.clone();
        Ok(Sealed { image, new_pages, touched })
    }

    /// Copies to `memfd` those of `pages` that differ from `image` and are not zeros. A page can be private
    /// without a change: the pager copied it, or KVM faulted it in for writing to serve a read.
    fn copy_changes(
        &self,
        image: &Image,
        window: Window,
        pages: Mask,
        memfd: &File,
        buffers: &mut Buffers,
    ) -> Result<Sorted> {
        let Buffers { new, old } = buffers;
        let len = pages.count() * PAGE_SIZE;
        new.resize(len.max(new.len()), 0);
        self.remote.read(window, pages, &mut new[..len])?;
        let contents = |run: &std::ops::Range<usize>| {
            let before = (pages & Mask::of(0..run.start)).count();
            &new[bytes_of(&(before..before + run.len()))]
        };

        let mut sorted = Sorted { copied: Mask::EMPTY, zeros: Mask::EMPTY, unchanged: Mask::EMPTY };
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
        for run in sorted.copied.runs() {
            memfd
                .write_all_at(contents(&run), window.page(run.start).offset())
                .doing("copy pages to a layer")?;
        }
        Ok(sorted)
    }
}
