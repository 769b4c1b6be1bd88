//! Keeps the layers of guests that are sealed again and again near what is live, in RAM and in the store.
//!
//! After a seal, a background thread copies the live pages of layers that are mostly dead into one new layer. The next
//! seal of that guest, or of any that starts from the checkpoint, turns to it. Layers never change, so that is always
//! right, and the old ones go when their last user does.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use forkling_snapshot::{Checkpoint, CheckpointId, Destination, Layer, Merge, Pins, Store};
use parking_lot::Mutex;

use super::Catalog;
use crate::runtime::MemoryBudget;
use crate::util::BackgroundTask;
use crate::{Error, Result};

/// Lets the guests of a fork answer first.
const DELAY: Duration = Duration::from_millis(100);
/// After this many further seals, the next one waits for the compaction.
const MAX_LAG: usize = 16;
/// The latest checkpoints, whose guests inherit a compaction.
const REMEMBERED: usize = 16;

pub(crate) struct Compactor {
    store: Store,
    catalog: Arc<Catalog>,
    memory: Arc<MemoryBudget>,
    waiting: Mutex<VecDeque<Weak<Compaction>>>,
    /// The latest is last.
    recent: Mutex<VecDeque<(CheckpointId, Arc<Compaction>)>>,
    task: BackgroundTask,
}

/// The compaction of one checkpoint, which also serves all that descends from it.
pub(crate) struct Compaction {
    /// Locked while the work is done.
    stage: Mutex<Stage>,
    later_seals: AtomicUsize,
}

enum Stage {
    Waiting(Arc<Checkpoint>),
    Done(Option<Arc<Merge>>),
}

impl Compaction {
    /// Never waits.
    pub fn is_done(&self) -> bool {
        self.stage.try_lock().is_some_and(|stage| matches!(*stage, Stage::Done(_)))
    }

    pub fn is_overdue(&self) -> bool {
        self.later_seals.load(Ordering::Relaxed) >= MAX_LAG
    }

    /// Nothing if it is not done, or was not worthwhile.
    pub fn merge(&self) -> Option<Arc<Merge>> {
        match &*self.stage.lock() {
            Stage::Done(merge) => merge.clone(),
            Stage::Waiting(_) => None,
        }
    }
}

impl Compactor {
    pub fn new(store: &Store, catalog: &Arc<Catalog>, memory: &Arc<MemoryBudget>) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            catalog: catalog.clone(),
            memory: memory.clone(),
            waiting: Mutex::default(),
            recent: Mutex::default(),
            task: BackgroundTask::default(),
        })
    }

    /// Starts the background thread. `notify` hears when layers may have fallen out of use.
    pub fn start(self: &Arc<Self>, notify: impl Fn() + Send + 'static) -> Result<()> {
        let compactor = self.clone();
        let compact = move || {
            compactor.catch_up();
            notify();
        };
        self.task.start("compactor", DELAY, compact).map_err(Error::failed)
    }

    pub fn stop(&self) {
        self.task.stop();
        self.forget_all();
    }

    /// The compaction for a guest that has just been sealed: the one that it still waits for, or else a new one.
    pub fn follow(&self, sealed: &Arc<Checkpoint>, unfinished: Option<Arc<Compaction>>) -> Arc<Compaction> {
        let compaction = match unfinished {
            Some(compaction) => {
                compaction.later_seals.fetch_add(1, Ordering::Relaxed);
                compaction
            }
            None => {
                let stage = Stage::Waiting(sealed.clone()).into();
                let compaction = Arc::new(Compaction { stage, later_seals: 0.into() });
                self.waiting.lock().push_back(Arc::downgrade(&compaction));
                self.task.request();
                compaction
            }
        };
        let mut recent = self.recent.lock();
        recent.push_back((sealed.id(), compaction.clone()));
        let oldest = if recent.len() > REMEMBERED { recent.pop_front() } else { None };
        drop(recent);
        drop(oldest);
        compaction
    }

    /// The compaction for a guest that starts from `checkpoint`.
    pub fn inherit(&self, checkpoint: &Checkpoint) -> Option<Arc<Compaction>> {
        let recent = self.recent.lock();
        recent.iter().find(|(id, _)| *id == checkpoint.id()).map(|(_, compaction)| compaction.clone())
    }

    /// Lets go of the compactions of checkpoints that nothing can start from any more.
    pub fn forget_unneeded(&self, needed: &Pins) {
        let mut recent = self.recent.lock();
        let (kept, unneeded): (_, VecDeque<_>) =
            recent.drain(..).partition(|(id, _)| needed.checkpoints.contains(id));
        *recent = kept;
        drop(recent);
        drop(unneeded);
    }

    pub fn forget_all(&self) {
        self.forget_unneeded(&Pins::default());
    }

    /// Does all that is waiting.
    pub fn catch_up(&self) {
        while let Some(compaction) = { self.waiting.lock().pop_front() } {
            if let Some(compaction) = compaction.upgrade() {
                self.finish(&compaction);
            }
        }
    }

    /// Does it now, or waits for the thread that is at it. If it fails, the next seal asks for another.
    pub fn finish(&self, compaction: &Compaction) {
        let mut stage = compaction.stage.lock();
        if let Stage::Waiting(checkpoint) = &*stage {
            let merge =
                self.merge(checkpoint).inspect_err(|error| tracing::warn!("cannot compact layers: {error}"));
            *stage = Stage::Done(merge.ok().flatten().map(Arc::new));
        }
    }

    fn merge(&self, checkpoint: &Checkpoint) -> Result<Option<Merge>> {
        // A template's layers stay in any case, and are shared.
        let lasting = self.catalog.template_layers()?;
        let layers =
            checkpoint.layers().into_iter().map(Layer::id).filter(|id| !lasting.contains(id)).collect();
        if !checkpoint.needs_compaction(&layers)? {
            return Ok(None);
        }
        let reservation = self.memory.reserve(checkpoint.merge_bytes(&layers)?);
        let destination = if reservation.is_ok() { Destination::Ram } else { Destination::Store };
        Ok(self.store.merge(checkpoint, &layers, destination)?)
    }
}
