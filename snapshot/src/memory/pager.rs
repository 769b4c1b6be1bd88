//! Answers a worker's page faults in served windows.
//!
//! The backdrop's pages are mapped from its memfd, so every sibling shares them. Pages of other layers
//! are copied. A page enters the guest only here and only after it is filled, so a guest never sees a hole.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::layout::pages_of;
use super::{Memory, Userfaultfd};
use crate::error::{Doing, Result};
use crate::page::{Mask, PAGE_SIZE, Page, WINDOW_SIZE};

/// Other layers' pages are copied in aligned groups of this many, along with what the last seal wrote to
/// the window. More would save faults and cost memory.
const COPY_AROUND: usize = 16;

impl Memory {
    /// Serves faults until `worker`, a pidfd, reports its exit. On an error the faulting thread is left
    /// waiting, and the caller must kill the worker.
    pub fn serve(&self, worker: BorrowedFd<'_>) -> Result<()> {
        let Some(uffd) = &self.uffd else { return Ok(()) };
        let mut buffer = Vec::new();
        loop {
            let mut sources = [PollFd::new(uffd, PollFlags::IN), PollFd::new(&worker, PollFlags::IN)];
            retry_on_intr(|| poll(&mut sources, None)).doing("wait for a page fault")?;
            if !sources[1].revents().is_empty() {
                return Ok(());
            }
            if let Some(address) = uffd.next_fault()? {
                self.faults.fetch_add(1, Ordering::Relaxed);
                let number = address.wrapping_sub(self.address) / PAGE_SIZE as u64;
                let page = Page(number.try_into().unwrap_or(u32::MAX));
                self.patience.outlast(worker, PollFlags::IN, || self.resolve(uffd, page, &mut buffer))?;
            }
        }
    }

    fn resolve(&self, uffd: &Userfaultfd, page: Page, buffer: &mut Vec<u8>) -> Result<()> {
        let _phase = tracing::debug_span!("pager");
        let state = &mut *self.state.lock();
        let window = page.window();
        let mapped = state.mapped.get_mut(window.0 as usize).ok_or(rustix::io::Errno::RANGE);
        let mapped = mapped.doing("serve a fault outside guest memory")?;
        let start = self.address + window.offset();
        let place = |run: &std::ops::Range<usize>| {
            (start + (run.start * PAGE_SIZE) as u64, (run.len() * PAGE_SIZE) as u64)
        };

        // A fault can still be queued for a window that a seal has since mapped anew.
        if mapped.served {
            let leaf = state.image.map.leaf(window);
            if let Some(leaf) = leaf
                && let Some(layer) = leaf.owner(page.slot())
            {
                self.fetch_for(layer, page, leaf.pages_of(Some(layer)))?;
            }
            // The kernel leaves the mark of a shared page that it unmaps, and that looks like a swapped page.
            let faulted = Mask::of(page.slot()..page.slot() + 1);
            let absent = if mapped.absent.has(page.slot()) {
                mapped.absent
            } else {
                self.pagemap.absent(window)? | faulted
            };
            let zeros = leaf.map_or(Mask::FULL, |leaf| leaf.pages_of(None));
            let (backdrop, filled) = match (leaf, &mapped.backdrop) {
                (Some(leaf), Some(layer)) => (leaf.pages_of(Some(layer)), layer.filled(window)),
                _ => (Mask::EMPTY, Mask::EMPTY),
            };
            let group = page.slot() / COPY_AROUND * COPY_AROUND;
            let recent =
                leaf.zip(state.image.newest).map_or(Mask::EMPTY, |(leaf, newest)| pages_of(leaf, newest));
            let others = absent & !backdrop & !zeros;
            let others = if others.count() <= COPY_AROUND {
                others
            } else {
                others & (recent | Mask::of(group..group + COPY_AROUND))
            };
            mapped.absent = absent & !(backdrop & filled | zeros | others | faulted);
            for (address, len) in (absent & backdrop & filled).runs().map(|run| place(&run)) {
                uffd.share(address, len)?;
            }
            for (address, len) in (absent & zeros).runs().map(|run| place(&run)) {
                uffd.zero(address, len)?;
            }
            for (extent, layer) in state.image.map.extents(window, others) {
                let layer = layer.expect("zero pages were left out");
                for run in (Mask::of(extent) & layer.filled(window)).runs() {
                    buffer.resize(run.len() * PAGE_SIZE, 0);
                    layer.read(window.page(run.start), buffer)?;
                    uffd.copy(place(&run).0, buffer)?;
                }
            }
        }
        uffd.wake(start, WINDOW_SIZE as u64)
    }
}
