//! A running guest's memory, as the daemon sees it from outside the worker.
//!
//! One rule holds at all times: a page reads as the worker's private copy if it has one, and otherwise as
//! the current image says. [`layout`] chooses mappings that keep the rule, [`load`] sets them up for a start,
//! [`pager`] answers the faults that they leave open, and [`seal`] turns private pages into the next image.

mod fetch;
mod guest_ram;
mod layout;
mod load;
mod pagemap;
mod pager;
mod remote;
mod seal;
mod settle;
mod supply;
#[cfg(test)]
mod tests;
mod tracking;
mod uffd;
mod watch;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

pub use guest_ram::GuestRam;
use layout::Mapped;
pub use layout::{MapOp, Plan};
pub use load::Timing;
use pagemap::{Found, Pagemap};
pub use remote::ProcessId;
use remote::Remote;
pub use seal::Destination;
pub use uffd::{Userfaultfd, UserfaultfdSource};
use watch::Watch;

use crate::page::{Mask, PageSet};
use crate::{Image, PAGE_SIZE, Patience, Result, Store, Window};

/// What a worker hands over so that the daemon can manage its guest's memory.
pub struct Handles {
    /// Where guest memory starts in the worker.
    pub address: u64,
    /// The worker's `/proc/self/pagemap`.
    pub pagemap: OwnedFd,
    /// The worker's `/proc/self/mem`.
    pub mem: OwnedFd,
    /// Without one, layers are loaded eagerly.
    pub userfaultfd: Option<Userfaultfd>,
}

pub struct Memory {
    store: Store,
    address: u64,
    remote: Remote,
    pagemap: Pagemap,
    uffd: Option<Userfaultfd>,
    state: Mutex<State>,
    /// Held by whoever reads or sets marks, which takes several steps. It is locked before `state`.
    tracking: Mutex<()>,
    faults: AtomicU64,
    fetched: AtomicU64,
    /// As last counted, for while the pager waits with the lock.
    stored: AtomicU64,
    pub patience: Patience,
}

struct State {
    image: Image,
    /// How the worker has each window mapped.
    mapped: Vec<Mapped>,
    /// Private pages that are known to have no mark. Whether the guest writes them does not show.
    unmarked: PageSet,
    /// The pages that are known to be private.
    private: PageSet,
    /// Pages that may differ from the image even if they are marked.
    unsure: PageSet,
    /// The private pages of the last seal, until they have been settled.
    duplicates: PageSet,
    /// Whether the image has been exchanged for an equal one since the last settling.
    has_adopted: bool,
    /// Pages that the daemon has had mapped. Whether the guest reads them does not show.
    supplied: PageSet,
    /// Those of them that KVM was to map too.
    prefaulted: PageSet,
    /// Pages that the guest has waited for.
    faulted: PageSet,
    /// Present from the first load until the start has been learnt from.
    watch: Option<Watch>,
    /// Counts it among the workers of the image that it was first given.
    first_image: Arc<()>,
}

impl State {
    /// For a window whose mapping is replaced.
    fn forget(&mut self, window: Window) {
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
            watch: _,
            first_image: _,
        } = self;
        for pages in [unmarked, private, unsure, duplicates, supplied, prefaulted] {
            pages.remove(window, Mask::FULL);
        }
    }
}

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
        Self {
            store: store.clone(),
            address,
            remote: Remote::new(pid, File::from(mem), address),
            pagemap: Pagemap::new(File::from(pagemap), address, image.windows),
            uffd: userfaultfd,
            state: Mutex::new(State {
                mapped: vec![Mapped::default(); image.windows as usize],
                image,
                unmarked: PageSet::default(),
                private: PageSet::default(),
                has_adopted: false,
                unsure: PageSet::default(),
                duplicates: PageSet::default(),
                supplied: PageSet::default(),
                prefaulted: PageSet::default(),
                faulted: PageSet::default(),
                watch: None,
                first_image: Arc::default(),
            }),
            tracking: Mutex::default(),
            faults: AtomicU64::new(0),
            fetched: AtomicU64::new(0),
            stored: AtomicU64::new(0),
            patience: Patience::default(),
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

    pub fn stats(&self) -> Result<MemoryStats> {
        if let Some(state) = self.state.try_lock_for(Duration::from_secs(1)) {
            self.stored.store(state.image.stored_pages(), Ordering::Relaxed);
        }
        Ok(MemoryStats {
            faults: self.faults.load(Ordering::Relaxed),
            fetched_pages: self.fetched.load(Ordering::Relaxed),
            private_pages: self.scan(false)?.private.count() as u64,
            resident_pages: self.remote.resident_pages().all as u64,
            stored_pages: self.stored.load(Ordering::Relaxed),
        })
    }

    /// The RAM that only the worker holds, apart from its page tables.
    pub fn private_bytes(&self) -> u64 {
        (self.remote.resident_pages().private * PAGE_SIZE) as u64
    }

    /// The RAM that the worker has mapped, whether shared or not.
    pub fn resident_bytes(&self) -> u64 {
        (self.remote.resident_pages().all * PAGE_SIZE) as u64
    }

    fn scan(&self, with_shared: bool) -> Result<Found> {
        let _phase = tracing::debug_span!("scan");
        self.pagemap.find(|_| true, with_shared, self.remote.resident_pages().all)
    }

    fn tracks_writes(&self) -> bool {
        self.uffd.as_ref().is_some_and(|uffd| uffd.tracks_writes)
    }

    fn address_of(&self, window: Window, slot: usize) -> u64 {
        self.address + window.page(slot).offset()
    }

    fn count_fetched(&self, pages: usize) {
        self.fetched.fetch_add(pages as u64, Ordering::Relaxed);
    }
}
