//! What keeps running guests' state safe and small: their flushed disks, the space to pause them, and compaction.

mod compactor;
mod disk_budget;
mod disk_journal;

use std::sync::Arc;

pub(crate) use compactor::{Compaction, Compactor};
pub(crate) use disk_budget::DiskBudget;
pub(crate) use disk_journal::{DiskJournal, FlushedDisk, JournalMark, Journals};
use forkling_snapshot::Store;

use crate::catalog::Catalog;
use crate::runtime::MemoryBudget;
use crate::{Home, Result};

pub(crate) struct Storage {
    pub journals: Arc<Journals>,
    pub budget: DiskBudget,
    pub compactor: Arc<Compactor>,
}

impl Storage {
    pub fn open(
        home: &Home,
        store: &Store,
        catalog: &Arc<Catalog>,
        memory: &Arc<MemoryBudget>,
    ) -> Result<Self> {
        Ok(Self {
            journals: Journals::new(home.disk_logs(), store, catalog),
            budget: DiskBudget::open(home.store(), store)?,
            compactor: Compactor::new(store, catalog, memory),
        })
    }
}
