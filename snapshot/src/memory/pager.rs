//! Answers the page faults that a worker's mappings leave to the daemon.
//!
//! Such a page enters the guest only here and only after it is filled, so a guest never sees a hole.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::{Memory, Paging, State, Userfaultfd, resident};
use crate::{Doing, Mask, PAGE_SIZE, Page, Result, WINDOW_SIZE};

/// Other layers' pages are copied in aligned groups of this many, along with what the last seal wrote to
/// the window. More would save faults and cost memory.
const COPY_AROUND: usize = 16;

/// In a window that a forecast has prepared, this many faults get only their own group. They are mostly for pages
/// that the forecast dropped on trial, and the whole window would cost ten times as much.
const LONE_FAULTS: usize = 2;

impl Memory {
    /// Serves faults until `worker`, a pidfd, reports its exit. On an error the faulting thread is left
    /// waiting, and the caller must kill the worker.
    pub fn serve(&self, worker: BorrowedFd<'_>) -> Result<()> {
        let Some(uffd) = &self.uffd else { return Ok(()) };
        loop {
            let mut sources = [PollFd::new(&uffd.fd, PollFlags::IN), PollFd::new(&worker, PollFlags::IN)];
            retry_on_intr(|| poll(&mut sources, None)).doing("wait for a page fault")?;
            if !sources[1].revents().is_empty() {
                return Ok(());
            }
            if let Some(address) = uffd.next_fault()? {
                self.faults.fetch_add(1, Ordering::Relaxed);
                let number = address.wrapping_sub(self.worker.address) / PAGE_SIZE as u64;
                let page = Page(number.try_into().unwrap_or(u32::MAX));
                self.retry.run(worker, PollFlags::IN, || self.resolve(uffd, page))?;
            }
        }
    }

    fn resolve(&self, uffd: &Userfaultfd, page: Page) -> Result<()> {
        let _phase = tracing::debug_span!("pager");
        let state = &mut *self.state.lock();
        let mapped = state.mapped.get(page.window().0 as usize).ok_or(rustix::io::Errno::RANGE);
        // A fault can still be queued for a window that has since been mapped anew.
        if matches!(mapped.doing("serve a fault outside guest memory")?.paging, Paging::Holes | Paging::All) {
            self.supply_around(state, page)?;
        }
        uffd.wake(self.worker.address_of(page.window(), 0), WINDOW_SIZE)
    }

    /// Supplies `page`, all of its window that takes no memory of its own, and a little that does.
    fn supply_around(&self, state: &mut State, page: Page) -> Result<()> {
        let window = page.window();
        let slot = page.slot();
        let leaf = state.image.map.leaf(window);
        if let Some(leaf) = leaf
            && let Some(layer) = leaf.owner(slot)
        {
            self.fetch_for(layer, page, leaf.pages_of(Some(layer)))?;
        }
        let mapped = &mut state.mapped[window.0 as usize];
        if !mapped.pending.has(slot) {
            // The kernel has taken shared pages away again, or a page was not supplied after all.
            let by_kernel = match &mapped.backing {
                Some(layer) if mapped.paging == Paging::Holes => {
                    layer.pages()?.mask(window) | mapped.patched()
                }
                _ => Mask::EMPTY,
            };
            // Where it took a marked page it leaves the mark, which looks like a swapped page.
            mapped.pending = (self.pagemap.absent(window)? | Mask::of(slot..slot + 1)) & !by_kernel;
        }
        let absent = resident(&state.image, window, mapped.pending);
        let first = slot / COPY_AROUND * COPY_AROUND;
        let mut postponed = Mask::EMPTY;
        if !state.prefaulted.mask(window).is_empty() && state.faulted.mask(window).count() < LONE_FAULTS {
            postponed = Mask::FULL;
        } else if let Some(leaf) = leaf {
            let copied = absent & !leaf.pages_of(None) & !leaf.pages_of(mapped.backing.as_ref());
            if copied.count() > COPY_AROUND {
                let newest = leaf.owners().find(|(layer, _)| Some(layer.id()) == state.image.newest);
                let recent = newest.map_or(Mask::EMPTY, |(layer, _)| leaf.pages_of(Some(layer)));
                postponed = copied & !recent;
            }
        }
        state.faulted.add_run(page, 1);
        self.supply(state, window, absent & (!postponed | Mask::of(first..first + COPY_AROUND)))
    }
}
