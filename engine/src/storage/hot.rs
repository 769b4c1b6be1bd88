//! Keeps recently used durable checkpoints, and with them their layers, in RAM.

use std::collections::VecDeque;
use std::sync::Arc;

use forkling_snapshot::{Checkpoint, Pins, Store};
use parking_lot::Mutex;

/// Each keeps descriptors open, however few pages it has.
const MAX_CHECKPOINTS: usize = 1024;
/// Guests refill the cache of disk reads as it is emptied, so a loop that dropped less would never get further.
pub(super) const WORTH_DROPPING: u64 = 8 << 20;

pub(crate) struct HotCheckpoints {
    /// The most recently used is last.
    recent: Mutex<VecDeque<Arc<Checkpoint>>>,
    budget: u64,
}

impl HotCheckpoints {
    pub fn new(budget: u64) -> Self {
        Self { recent: Mutex::default(), budget }
    }

    pub fn used(&self, checkpoint: &Arc<Checkpoint>) {
        let mut recent = self.recent.lock();
        recent.retain(|kept| !Arc::ptr_eq(kept, checkpoint));
        recent.push_back(checkpoint.clone());
    }

    /// Takes out those that `needed` does not name, for the caller to drop: freeing layers takes time.
    pub fn take_unneeded(&self, needed: &Pins) -> VecDeque<Arc<Checkpoint>> {
        let mut recent = self.recent.lock();
        let (kept, unneeded) = recent.drain(..).partition(|kept| needed.checkpoints.contains(&kept.id()));
        *recent = kept;
        unneeded
    }

    /// Returns false if there was none.
    pub fn drop_oldest(&self) -> bool {
        let oldest = self.recent.lock().pop_front();
        oldest.is_some()
    }

    /// Lets go of the oldest until layers fit the budget. Layers that sandboxes map stay regardless.
    /// `drop_worker` ends a cached worker, which maps layers too, and returns false if there was none.
    pub fn trim(&self, store: &Store, drop_worker: impl Fn() -> bool) {
        while self.recent.lock().len() > MAX_CHECKPOINTS && self.drop_oldest() {}
        while store.resident_bytes() > self.budget
            && (self.drop_oldest() || drop_worker() || store.drop_disk_reads(WORTH_DROPPING))
        {}
    }
}
