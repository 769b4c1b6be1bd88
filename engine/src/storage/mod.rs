//! What is stored: the catalog, the files that it names, and the work that keeps those safe and small.

mod catalog;
mod compactor;
mod disk_budget;
mod disk_journal;
mod hot;
mod owner;
mod usage;

pub(crate) use catalog::{
    Blueprint, BuildRecord, Catalog, Change, CheckpointRecord, CpuUse, DIED, Durable, HEARD, Holding,
    KEPT_EVENTS, Key, Launch, Place, SandboxRecord, Spent, Stream, Survives, USAGE_DAYS, as_micros,
};
pub(crate) use compactor::Compaction;
pub(crate) use disk_journal::{DiskJournal, FlushedDisk, JournalMark};
pub(crate) use owner::Storage;
