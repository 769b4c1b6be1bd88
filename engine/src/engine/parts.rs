//! The parts of an open engine, and the order in which they stop.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::policy::{Scheduler, downtime};
use crate::replication::Replicator;
use crate::runtime::Runtime;
use crate::sandbox::Sandboxes;
use crate::storage::{Storage, Survives};
use crate::template::Templates;
use crate::{Home, HomeLock};

/// What all handles of one engine share.
pub struct Parts {
    pub(super) home: Home,
    pub(super) runtime: Arc<Runtime>,
    pub(super) storage: Arc<Storage>,
    pub(super) sandboxes: Arc<Sandboxes>,
    pub(super) replicator: Replicator,
    pub(super) templates: Templates,
    pub(super) scheduler: Arc<Scheduler>,
    /// The checkpoints that `each` is forking, once for each call.
    pub(super) trying: Mutex<Vec<String>>,
    /// Held by a shutdown.
    pub(super) closing: Mutex<()>,
    pub(super) _lock: HomeLock,
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.sandboxes.gate.close();
        self.sandboxes.team.stop();
        self.scheduler.stop();
        self.replicator.stop();
        self.sandboxes.stop_saver();
        self.storage.stop();
        self.runtime.workers.stop();
        let _ = self.sandboxes.save_usage();
        self.sandboxes.abandon_all();
        self.storage.collect_or_warn();
        let _ = self.storage.catalog.save_lineage(Survives::Crash);
        self.storage.catalog.close();
        downtime::note_alive(&self.home);
    }
}
