//! Where a seal puts the pages that it copies.

use std::sync::Arc;

use forkling_snapshot::Destination;
use forkling_vmm::Worker;

use super::memory_budget::{MemoryBudget, Reservation};
use crate::Result;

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
        let bytes = worker.private_bytes();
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
