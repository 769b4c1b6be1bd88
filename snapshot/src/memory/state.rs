//! What the daemon knows about one guest's memory. The other modules here add the operations on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::pagemap::{Pagemap, Query, ScanResult};
use super::process::{ProcessId, WorkerMemory};
use super::{Handles, Mapped, Userfaultfd};
use crate::hints::Hints;
use crate::{Image, Mask, PAGE_SIZE, PageSet, ReadRetry, Result, Store, Window};

/// The daemon's handle on a running guest's memory. The worker's side is [`GuestRam`](crate::GuestRam).
///
/// Call [`Self::load`] before the guest starts, run [`Self::serve`] on a thread of its own, and call
/// [`Self::seal`] and then [`Self::settle`] at each stop.
pub struct Memory {
    pub(super) store: Store,
    pub(super) worker: WorkerMemory,
    pub(super) pagemap: Pagemap,
    pub(super) uffd: Option<Userfaultfd>,
    pub(super) state: Mutex<State>,
    /// Held by whoever reads or sets marks, which takes several steps. It is locked before `state`.
    pub(super) tracking: Mutex<()>,
    pub(super) faults: AtomicU64,
    pub(super) fetched: AtomicU64,
    /// As last counted, for while the pager waits with the lock.
    pub(super) stored: AtomicU64,
    /// Retries the pager's reads while the bucket fails, and says why the guest is waiting.
    pub retry: ReadRetry,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) image: Image,
    /// How the worker has each window mapped.
    pub(super) mapped: Vec<Mapped>,
    /// Private pages that are known to have no mark. Whether the guest writes them does not show.
    pub(super) unmarked: PageSet,
    /// The pages that are known to be private.
    pub(super) private: PageSet,
    /// Pages that may differ from the image even if they are marked.
    pub(super) unsure: PageSet,
    /// The private pages of the last seal, until they have been settled.
    pub(super) duplicates: PageSet,
    /// Whether the image has been exchanged for an equal one since the last settling.
    pub(super) has_adopted: bool,
    /// Pages that the daemon has had mapped. Whether the guest reads them does not show.
    pub(super) supplied: PageSet,
    /// Those of them that KVM was to map too.
    pub(super) prefaulted: PageSet,
    /// Pages that the guest has waited for, since its start or its last seal.
    pub(super) faulted: PageSet,
    pub(super) was_sealed: bool,
    /// Present from the first load until the start has been learnt from.
    pub(super) watch: Option<Watch>,
    /// Counts it among the workers of the image that it was first given.
    pub(super) first_image: Arc<()>,
}

/// A start whose use of pages has yet to be looked at.
pub(super) struct Watch {
    pub hints: Arc<Hints>,
    /// The round of the forecast that it was prepared by.
    pub round: u64,
    /// Pages that were copied in whether they were likely or not.
    pub copied: PageSet,
}

impl State {
    /// For a window whose mapping is replaced.
    pub(super) fn forget(&mut self, window: Window) {
        let Self {
            image: _,
            mapped: _,
            unmarked,
            private,
            unsure,
            duplicates,
            supplied,
            prefaulted,
            has_adopted: _,
            faulted: _,
            was_sealed: _,
            watch: _,
            first_image: _,
        } = self;
        for pages in [unmarked, private, unsure, duplicates, supplied, prefaulted] {
            pages.remove(window, Mask::FULL);
        }
    }
}

/// Counts that describe one guest's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryStats {
    /// Faults that the pager has answered.
    pub faults: u64,
    /// Pages read from the store on this guest's behalf.
    pub fetched_pages: u64,
    /// Pages of the current image that are not zeros.
    pub stored_pages: u64,
    /// Pages that this guest shares with nobody.
    pub private_pages: u64,
    /// Pages that its worker has mapped, whether shared or not.
    pub resident_pages: u64,
}

impl Memory {
    /// Manages the `size` bytes of zeros that the process `pid` has reserved.
    pub fn new(store: &Store, pid: ProcessId, size: u64, handles: Handles) -> Self {
        let Handles { address, pagemap, mem, userfaultfd } = handles;
        let image = Image::zeros(size);
        let mapped = vec![Mapped::default(); image.windows as usize];
        Self {
            store: store.clone(),
            worker: WorkerMemory { pid, mem: mem.into(), address },
            pagemap: Pagemap { file: pagemap.into(), address, windows: image.windows },
            uffd: userfaultfd,
            state: Mutex::new(State { image, mapped, ..State::default() }),
            tracking: Mutex::default(),
            faults: AtomicU64::new(0),
            fetched: AtomicU64::new(0),
            stored: AtomicU64::new(0),
            retry: ReadRetry::default(),
        }
    }

    /// Whether pages arrive when first touched, rather than before the guest starts.
    pub fn is_lazy(&self) -> bool {
        self.uffd.is_some()
    }

    /// Whether the worker's memory has been torn down, which comes before its exit can be seen.
    pub fn is_gone(&self) -> bool {
        self.pagemap.check_alive().is_err()
    }

    /// Counts the guest's pages. This scans the worker's page tables.
    pub fn stats(&self) -> Result<MemoryStats> {
        if let Some(state) = self.state.try_lock_for(Duration::from_secs(1)) {
            self.stored.store(state.image.stored_pages(), Ordering::Relaxed);
        }
        Ok(MemoryStats {
            faults: self.faults.load(Ordering::Relaxed),
            fetched_pages: self.fetched.load(Ordering::Relaxed),
            private_pages: self.scan(Query::Private)?.private.count() as u64,
            resident_pages: self.worker.resident_pages().all as u64,
            stored_pages: self.stored.load(Ordering::Relaxed),
        })
    }

    /// The RAM that only the worker holds, apart from its page tables. A seal copies at most this.
    pub fn private_bytes(&self) -> u64 {
        (self.worker.resident_pages().private * PAGE_SIZE) as u64
    }

    /// The RAM that the worker has mapped, whether shared or not.
    pub fn resident_bytes(&self) -> u64 {
        (self.worker.resident_pages().all * PAGE_SIZE) as u64
    }

    pub(super) fn scan(&self, query: Query) -> Result<ScanResult> {
        let _phase = tracing::debug_span!("scan");
        self.pagemap.find(|_| true, query, self.worker.resident_pages().all)
    }

    pub(super) fn tracks_writes(&self) -> bool {
        self.uffd.as_ref().is_some_and(|uffd| uffd.tracks_writes)
    }

    pub(super) fn count_fetched(&self, pages: usize) {
        self.fetched.fetch_add(pages as u64, Ordering::Relaxed);
    }
}
