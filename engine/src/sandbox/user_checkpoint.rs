//! A checkpoint that a user asked for, in RAM.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Sandbox, Sealed};
use crate::storage::CheckpointRecord;
use crate::{CheckpointInfo, EventInfo};

pub(crate) struct UserCheckpoint {
    /// Only its settings change, and only while `stage` is held.
    pub(super) record: Mutex<Arc<CheckpointRecord>>,
    /// Held while it is saved, removed or built upon. It is taken before any sandbox's lock.
    pub(super) stage: Mutex<Stage>,
    /// So that listings never wait.
    pub(super) is_durable: AtomicBool,
}

pub(super) enum Stage {
    Sealed(Box<PendingSeal>),
    Durable,
    Removed,
}

/// A seal that is not durable yet.
pub(super) struct PendingSeal {
    pub sealed: Sealed,
    pub sandbox: Weak<Sandbox>,
    /// Among that sandbox's seals. With 0, the sandbox never falls back to this one.
    pub number: u64,
    /// For the log, if a user asked for it.
    pub event: Option<EventInfo>,
}

impl UserCheckpoint {
    pub(super) fn new(record: CheckpointRecord, stage: Stage) -> Arc<Self> {
        let is_durable = matches!(stage, Stage::Durable).into();
        Arc::new(Self { record: Arc::new(record).into(), stage: stage.into(), is_durable })
    }

    /// One to be read from, for a checkpoint that the caller keeps in the store.
    pub fn unlisted(record: CheckpointRecord) -> Arc<Self> {
        Self::new(record, Stage::Durable)
    }

    pub fn record(&self) -> Arc<CheckpointRecord> {
        self.record.lock().clone()
    }

    pub fn id(&self) -> String {
        self.record().checkpoint.id.to_string()
    }

    /// What to call it in a message.
    pub fn label(&self) -> String {
        self.record().name.clone().unwrap_or_else(|| self.id())
    }

    pub fn info(&self) -> CheckpointInfo {
        self.record().info(self.is_durable.load(Ordering::Relaxed))
    }
}
