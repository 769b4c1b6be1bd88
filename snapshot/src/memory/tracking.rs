//! Keeps down what a seal has to look at while the guest stands still.
//!
//! From Linux 6.7 a private page can be *marked*, and a write only clears the mark. A marked page equals the
//! image, so a seal passes over it. Both jobs here run beside the guest: they mark a page first and read it
//! afterwards, so any write that the reading misses has cleared the mark.

use parking_lot::MutexGuard;

use super::seal::{Destination, FITS_THE_HEAP};
use super::{Memory, Paging, Query, ScanResult, State, Userfaultfd};
use crate::{Doing, Mask, PAGE_SIZE, PageSet, Result, WINDOW_SIZE, Window};

/// 32 MiB, of which the worker's own memory is a small part.
const WORTH_PRECOPYING: usize = if cfg!(test) { 0 } else { 8192 };
/// A window with fewer written pages is left to the seal: marking it would cost the guest more in faults.
const DENSE: usize = 32;

impl Memory {
    /// Whether the guest may have written enough for [`Self::precopy`] to pay.
    pub fn is_worth_precopying(&self) -> bool {
        self.tracks_writes() && self.worker.resident_pages().private > WORTH_PRECOPYING
    }

    /// Moves a large set of written pages into a layer while the guest still runs, so that it stands still
    /// only for what it writes meanwhile.
    pub fn precopy(&self, destination: Destination) -> Result<()> {
        let Some(uffd) = self.uffd.as_ref().filter(|uffd| uffd.tracks_writes) else { return Ok(()) };
        let _tracking = self.tracking.lock();
        let _phase = tracing::debug_span!("precopy");
        let found = self.scan(Query::Private)?;
        let mut state = self.state.lock();
        state.private.extend(&found.private);
        let written = found.maybe_changed(&state.unsure);
        let dense = PageSet::from_iter(written.windows().filter(|(_, pages)| pages.count() >= DENSE));
        if dense.count() <= FITS_THE_HEAP {
            return Ok(());
        }
        let mut pages = PageSet::default();
        for (window, _) in dense.windows() {
            self.register_for_marks(uffd, &mut state, window)?;
            let unsure = PageSet::from_iter([(window, state.unsure.mask(window))]);
            // In case the copy fails.
            state.unsure.add(window, Mask::FULL);
            let found = self.pagemap.mark(window).doing("track a guest's writes")?;
            pages.extend(&found.maybe_changed(&unsure));
        }
        let image = state.image.clone();
        let captured = MutexGuard::unlocked(&mut state, || self.capture(&image, &pages, destination))?;
        captured.apply(&mut state.image);
        for (window, _) in dense.windows() {
            state.unsure.remove(window, Mask::FULL);
            state.unmarked.remove(window, Mask::FULL);
        }
        Ok(())
    }

    /// Marks the pages that the last seal compared and that are not expected to be written again, unless
    /// there are at most `spared`. Each costs the guest a fault at its next use.
    pub fn mark_cold_pages(&self, spared: usize) -> Result<()> {
        let Some(uffd) = self.uffd.as_ref().filter(|uffd| uffd.tracks_writes) else { return Ok(()) };
        let state = self.state.lock();
        let cold = state.unmarked.without(&state.image.hints.rewritten.likely);
        let cold = cold.without(&state.image.hints.start.lock().written.likely);
        drop(state);
        if cold.count() <= spared {
            return Ok(());
        }
        let mut buffers = Vec::new();
        for (window, pages) in cold.windows() {
            let tracking = self.tracking.lock();
            let mut state = self.state.lock();
            let pages = pages & state.unmarked.mask(window);
            if !pages.is_empty() {
                self.register_for_marks(uffd, &mut state, window)?;
                state.unmarked.remove(window, pages);
                state.unsure.add(window, pages);
                for run in pages.runs() {
                    uffd.mark(self.worker.address_of(window, run.start), run.len() * PAGE_SIZE)?;
                }
                let changes = self.compare(&state.image, window, pages, &mut buffers)?;
                state.unsure.remove(window, pages & !(changes.data | changes.zeros));
            }
            drop(state);
            // A seal may be waiting.
            MutexGuard::unlock_fair(tracking);
        }
        self.store.spare_pages().give_back(buffers);
        Ok(())
    }

    /// Finds a stopped guest's private pages. The pager marks all that it supplies but zeros, so where it
    /// supplies everything the marks alone tell, and the kernel need not look at each shared page.
    pub(super) fn scan_for_writes(&self) -> Result<ScanResult> {
        if !self.tracks_writes() {
            return self.scan(Query::Private);
        }
        let _phase = tracing::debug_span!("scan");
        let state = self.state.lock();
        let is_served = |window: Window| {
            state.mapped[window.0 as usize].paging == Paging::All && state.unsure.mask(window).is_empty()
        };
        let unmarked = self.pagemap.unmarked(is_served)?;
        let mut found = ScanResult::default();
        let mut is_done = vec![false; state.mapped.len()];
        let mut passed = 0;
        for (window, mapped) in (0..).map(Window).zip(&state.mapped).filter(|(window, _)| is_served(*window))
        {
            let written = unmarked.mask(window) & !mapped.pending;
            let known = state.private.mask(window);
            // Many are likely to be the kernel's zero page, which is quicker to recognise than to compare.
            if (written & !known).count() < DENSE {
                found.private.add(window, written | known);
                found.marked.add(window, known & !written);
                is_done[window.0 as usize] = true;
                passed += (!mapped.pending).count();
            }
        }
        drop(state);
        let resident = self.worker.resident_pages().all.saturating_sub(passed);
        found.extend(&self.pagemap.find(|window| !is_done[window.0 as usize], Query::Private, resident)?);
        Ok(found)
    }

    fn register_for_marks(&self, uffd: &Userfaultfd, state: &mut State, window: Window) -> Result<()> {
        let paging = &mut state.mapped[window.0 as usize].paging;
        if *paging == Paging::Unregistered {
            uffd.register(self.worker.address_of(window, 0), WINDOW_SIZE, Paging::Kernel.faults())?;
            *paging = Paging::Kernel;
        }
        Ok(())
    }
}
