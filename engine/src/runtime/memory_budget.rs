//! The one count of the host's memory. Whatever is about to allocate much reserves it here first.
//!
//! What is allocated already shows in the kernel's own figure. A reservation covers the time until it does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use forkling_snapshot::Destination;
use forkling_vmm::Worker;

use crate::host::memory;
use crate::{Error, ErrorKind, Result, format_size};

pub(crate) struct MemoryBudget {
    /// Left to running guests to grow into. No reservation gets any of it.
    pub reserve: u64,
    reserved: AtomicU64,
    last_available: AtomicU64,
}

/// Memory that no other reservation gets until this is dropped.
pub(crate) struct Reservation {
    budget: Arc<MemoryBudget>,
    bytes: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.reserved.fetch_sub(self.bytes, Relaxed);
    }
}

impl MemoryBudget {
    pub fn new(reserve: u64) -> Arc<Self> {
        Arc::new(Self { reserve, reserved: 0.into(), last_available: memory::available().into() })
    }

    /// What the host has available now, reserved or not.
    pub fn available(&self) -> u64 {
        let available = memory::available();
        self.last_available.store(available, Relaxed);
        available
    }

    /// The same when it was last asked for.
    pub fn last_available(&self) -> u64 {
        self.last_available.load(Relaxed)
    }

    /// Whether the host has eaten into its reserve.
    pub fn is_short(&self) -> bool {
        self.available() < self.reserve
    }

    /// Whether it has its reserve twice over, if it gave up `caches` bytes.
    pub fn has_headroom(&self, caches: u64) -> bool {
        self.available().saturating_add(caches) / 2 >= self.reserve
    }

    pub fn reserve(self: &Arc<Self>, bytes: u64) -> Result<Reservation> {
        self.reserve_of(self.available(), bytes)
    }

    fn reserve_of(self: &Arc<Self>, available: u64, bytes: u64) -> Result<Reservation> {
        let needed = bytes.saturating_add(self.reserve);
        let add = |reserved: u64| (available.saturating_sub(reserved) >= needed).then(|| reserved + bytes);
        let Err(reserved) = self.reserved.fetch_update(Relaxed, Relaxed, add) else {
            return Ok(Reservation { budget: self.clone(), bytes });
        };
        let free = available.saturating_sub(reserved);
        let [shortfall, free, bytes, reserve] = [needed - free, free, bytes, self.reserve].map(format_size);
        let message = format!(
            "the host is short of memory by {shortfall}: {free} is available, this needs {bytes}, and {reserve} is \
             kept in reserve; pause or remove sandboxes"
        );
        Err(Error::new(ErrorKind::Exhausted, message))
    }
}

/// A smaller seal comes out of the host's reserve, so that it need not ask how much memory there is.
const LARGE: u64 = 16 << 20;

/// A destination, with the memory that is set aside for it.
pub(crate) struct SealTarget {
    pub destination: Destination,
    pub is_large: bool,
    _reservation: Option<Reservation>,
}

impl SealTarget {
    /// RAM, if `reserve` grants it.
    pub fn in_ram(worker: &Worker, reserve: impl FnOnce(u64) -> Result<Reservation>) -> Result<Self> {
        let bytes = worker.memory().private_bytes();
        let is_large = bytes > LARGE;
        let reservation = if is_large { Some(reserve(bytes)?) } else { None };
        Ok(Self { destination: Destination::Ram, is_large, _reservation: reservation })
    }

    /// RAM if the host has it to spare, and otherwise the store.
    pub fn anywhere(worker: &Worker, memory: &Arc<MemoryBudget>) -> Self {
        let in_store = Self { destination: Destination::Store, is_large: true, _reservation: None };
        Self::in_ram(worker, |bytes| memory.reserve(bytes)).unwrap_or(in_store)
    }
}

#[cfg(test)]
mod tests {
    use super::MemoryBudget;

    #[test]
    fn two_reservations_never_get_the_same_memory() {
        let budget = MemoryBudget::new(100 << 20);
        let first = budget.reserve_of(1000 << 20, 600 << 20).unwrap();
        let refusal = budget.reserve_of(1000 << 20, 600 << 20).err().unwrap().to_string();
        assert!(refusal.contains("short of memory by 300"), "{refusal}");
        drop(first);
        assert!(budget.reserve_of(1000 << 20, 900 << 20).is_ok());
    }
}
