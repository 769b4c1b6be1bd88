//! A layer's working set: the pages that guests have had to wait for, stored together.
//!
//! Faults are rarely sequential, but nearly the same from one cold start to the next. So the faulted pages
//! are copied to a file of their own, which later cold starts read in one go. It belongs to the layer, so
//! one file serves every sandbox that rests on it. It is only a copy: if it is lost or damaged, it is ignored.

use crate::layer_file::LayerFile;
use crate::{Layer, Page, PageSet, Result, bytes_of, durable};

/// Every cold start reads the whole set, so it is at most this share of its layer, within these bounds.
const SHARE: usize = 12;
const MIN_PAGES: usize = 1024;
const MAX_PAGES: usize = 16_384;
/// So few new pages are never worth a file.
const FEW: usize = 16;

impl Layer {
    /// Brings in the stored working set, unless that has been done. Returns how many pages came in.
    pub(crate) fn fetch_working_set(&self) -> usize {
        let mut added = 0;
        self.0.prefetched.get_or_init(|| {
            let path = self.folder().working_set_path(self.id());
            if let Some(remote) = self.folder().remote_with(self.id())
                && !path.exists()
                && let Some(bytes) = remote.working_set(self.id())
            {
                let _ = durable::put_bytes(&path, &bytes);
            }
            let Ok(file) = LayerFile::open(&path, self.id()) else { return };
            let stored = file.pages();
            let is_ours = |pages: &PageSet| {
                stored.windows().all(|(window, mask)| (mask & !pages.mask(window)).is_empty())
            };
            if self.pages().is_ok_and(is_ours)
                && let Ok(pages) = self.fetch_file(&file)
            {
                added = pages;
                self.0.working_set.lock().stored = stored;
            }
        });
        added
    }

    /// Brings in the page that a guest is waiting for, and remembers it. Returns how many pages came in.
    ///
    /// The first miss in a frame takes that page alone, which keeps scattered access cheap and its record
    /// exact. A second miss shows that neighbours are used too, and takes the rest.
    pub(crate) fn fetch_faulted(&self, page: Page) -> Result<usize> {
        let file = self.file()?;
        let ram = self.ram()?;
        let (frame, position) = file.locate(page)?;
        let held = file.frame_pages(frame);
        let mut record = self.0.working_set.lock();
        let is_second = held.iter().any(|held| record.faulted.mask(held.window()).has(held.slot()));
        let taken = if is_second { 0..held.len() } else { position..position + 1 };
        let is_recorded = record.faulted_count < MAX_PAGES;
        if is_recorded {
            for page in &held[taken.clone()] {
                record.faulted.add_run(*page, 1);
            }
            record.faulted_count += taken.len();
        }
        drop(record);
        let taken = if is_recorded { taken } else { 0..held.len() };
        file.read_frame(frame, |contents| ram.fill(&held[taken.clone()], &contents[bytes_of(&taken)]))
    }

    /// Whether guests have waited for few pages, beside those that the stored working set gave them.
    pub(crate) fn working_set_serves_well(&self) -> bool {
        let record = self.0.working_set.lock();
        record.faulted_count < record.stored.count() / 4
    }

    /// Whether enough new pages have been waited for to rewrite the working set's file now, with more to come.
    pub(crate) fn working_set_has_grown(&self) -> bool {
        let record = self.0.working_set.lock();
        record.faulted_count > FEW.max(record.stored.count() / 16)
    }

    /// Whether there are enough new pages to store before the process ends, which would lose them.
    pub(crate) fn working_set_is_unsaved(&self) -> bool {
        self.0.working_set.lock().faulted_count > FEW
    }

    pub(crate) fn store_working_set(&self, check_cancelled: impl Fn() -> Result<()> + Sync) -> Result<()> {
        let limit = (self.pages()?.count() / SHARE).clamp(MIN_PAGES, MAX_PAGES);
        let mut record = self.0.working_set.lock();
        let faulted = std::mem::take(&mut record.faulted);
        // When they do not all fit, the pages waited for most recently come first.
        record.stored = faulted.pages().chain(record.stored.pages()).take(limit).collect();
        let new = std::mem::take(&mut record.faulted_count);
        let pages = record.stored.clone();
        drop(record);
        let read = |first, bytes: &mut [u8]| check_cancelled().and_then(|()| self.read(first, bytes));
        // Decompressing it takes twice as long as all else that a cold start does with it, but less than a download.
        let compress = self.folder().remote().is_some();
        let written =
            LayerFile::write(&self.folder().working_set_path(self.id()), self.id(), &pages, compress, read);
        // Only what was cut short is tried again: a lasting failure would hold up all compression.
        if written.is_err() && check_cancelled().is_err() {
            self.0.working_set.lock().faulted_count += new;
        }
        written?;
        self.offer_working_set();
        Ok(())
    }
}
