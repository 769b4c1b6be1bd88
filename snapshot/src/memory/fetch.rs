//! Brings a guest's pages into RAM from the disk or the bucket.

use super::Memory;
use crate::image::{Image, distinct};
use crate::parallel::{MAX_REQUESTS, try_on_threads};
use crate::{Layer, Mask, Page, Result, WINDOW_PAGES};

/// A fault right behind this many filled pages is taken for a sequential read.
const SEQUENTIAL: usize = 24;
const READ_AHEAD: usize = 128;
/// The newest layer is fetched whole if it is no larger than this.
const RECENT_WRITES: usize = 3072;

impl Memory {
    /// Brings in what a cold start is likely to need first, in large reads rather than fault by fault.
    pub(super) fn prefetch(&self, image: &Image) -> Result<()> {
        let _phase = tracing::debug_span!("prefetch");
        let layers = distinct(image.owners().filter(|(layer, _)| !layer.is_complete()));
        let fetch = |layer: &&Layer| {
            let is_recent = image.newest == Some(layer.id()) && layer.pages()?.count() <= RECENT_WRITES;
            self.count_fetched(if is_recent { layer.fetch_all()? } else { layer.fetch_working_set() });
            Ok(())
        };
        if self.store.folder().remote().is_none() {
            return layers.iter().try_for_each(fetch);
        }
        try_on_threads(MAX_REQUESTS, &layers, |layer| layer.pages().and_then(|_| fetch(layer))).map(drop)
    }

    /// Brings `page` into RAM, and more of `owned` behind it if the guest seems to be reading along.
    pub(super) fn fetch_for(&self, layer: &Layer, page: Page, owned: Mask) -> Result<()> {
        let window = page.window();
        let slot = page.slot();
        let filled = layer.filled(window);
        if filled.has(slot) {
            return Ok(());
        }
        layer.note_miss(page)?;
        let behind = slot.checked_sub(SEQUENTIAL).map(|start| Mask::of(start..slot));
        self.count_fetched(if behind.is_some_and(|behind| behind & filled == behind) {
            layer.fetch(window, owned & Mask::of(slot..(slot + READ_AHEAD).min(WINDOW_PAGES)))?
        } else {
            layer.fetch_faulted(page)?
        });
        Ok(())
    }
}
