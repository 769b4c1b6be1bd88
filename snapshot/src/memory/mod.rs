//! A running guest's memory, as the daemon sees it from outside the worker.
//!
//! One rule holds at all times: a page reads as the worker's private copy if it has one, and otherwise as
//! the current image says. [`layout`] sets up mappings that keep the rule, [`pager`] answers the faults
//! that those mappings leave open, and [`seal`] turns private pages into the next image.

mod fetch;
mod guest_ram;
mod layout;
mod pagemap;
mod pager;
mod remote;
mod seal;
#[cfg(test)]
mod tests;
mod uffd;

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::Pid;

pub use guest_ram::GuestRam;
use layout::Mapped;
pub use layout::{MapOp, Plan};
use pagemap::{Pagemap, Private};
use remote::Remote;
pub use seal::{Draft, Sealed};
pub use uffd::{Userfaultfd, UserfaultfdSource};

use crate::{Image, Patience, Result, Store, Window};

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
    /// Windows in which writes may be being tracked.
    tracked: BTreeSet<Window>,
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
    pub fn new(store: &Store, pid: Pid, size: u64, handles: Handles) -> Self {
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
                tracked: BTreeSet::new(),
            }),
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
            private_pages: self.private()?.data.count() as u64,
            resident_pages: self.remote.resident_pages().all as u64,
            stored_pages: self.stored.load(Ordering::Relaxed),
        })
    }

    fn private(&self) -> Result<Private> {
        self.pagemap.private(self.remote.resident_pages().all)
    }

    fn count_fetched(&self, pages: usize) {
        self.fetched.fetch_add(pages as u64, Ordering::Relaxed);
    }
}
