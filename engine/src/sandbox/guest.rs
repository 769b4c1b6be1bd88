//! A sandbox's running guest: its virtual machine, and what is tracked for as long as that runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use forkling_snapshot::Checkpoint;
use forkling_vmm::{Stopped, Worker};
use parking_lot::Mutex;

use super::activity::Activity;
use super::progress::Progress;
use crate::runtime::{Runtime, SealTarget, Task, Vm};
use crate::storage::{Compaction, DiskJournal, FlushedDisk, JournalMark, SandboxRecord, Storage};
use crate::{Project, Result, SandboxId, Settings};

/// How many cold pages are left for seals to compare. A guest that was sealed while it ran is likely to be
/// again, with somebody waiting.
const SPARED_AT_A_SEAL: usize = 64;

pub(crate) struct Guest {
    pub vm: Arc<Vm>,
    pub journal: Arc<DiskJournal>,
    pub progress: Mutex<Progress>,
    activity: Mutex<Activity>,
    /// The part of its processor time that has been booked, and when that was.
    pub(super) charged: Mutex<(Duration, Instant)>,
    /// Whom that is booked to: its project, and the settings that it started with.
    pub(super) account: (Project, Arc<Settings>),
    /// What its next seal turns to, if that is done by then.
    compaction: Mutex<Option<Arc<Compaction>>>,
    /// Whether it has been given a request since it started.
    was_asked: AtomicBool,
}

/// A guest's state at one instant.
pub(crate) struct Sealed {
    pub checkpoint: Arc<Checkpoint>,
    /// How far its flushes had come, if it ran on with its memory.
    pub mark: Option<JournalMark>,
}

impl Guest {
    /// For `vm`, which has started from `checkpoint`. `flushed` is the flushed disk that a fork inherits.
    pub(super) fn new(
        storage: &Storage,
        record: &SandboxRecord,
        vm: Arc<Vm>,
        checkpoint: &Checkpoint,
        flushed: Option<FlushedDisk>,
    ) -> Arc<Self> {
        let mut progress = Progress::default();
        if checkpoint.id() != record.checkpoint.id {
            progress.note_activity();
        }
        let journal = storage.journals.begin(&record.id, vm.has_agent, flushed);
        vm.worker.flush_through(journal.clone());
        Arc::new(Self {
            vm,
            journal,
            progress: progress.into(),
            activity: Activity::new(Instant::now()).into(),
            charged: (Duration::ZERO, Instant::now()).into(),
            account: (record.project.clone(), record.settings.clone()),
            compaction: storage.compactor.inherit(checkpoint).into(),
            was_asked: false.into(),
        })
    }

    pub fn worker(&self) -> &Arc<Worker> {
        &self.vm.worker
    }

    /// Stops the guest for as short a time as it can, seals it, and lets it run on. Every fork of a running sandbox,
    /// every checkpoint and every recovery point comes through here.
    pub(super) fn seal_and_run_on(
        &self,
        runtime: &Runtime,
        storage: &Storage,
        target: SealTarget,
        owner: Option<&SandboxId>,
    ) -> Result<Sealed> {
        let compaction = self.compaction.lock().clone();
        if let Some(compaction) = compaction.filter(|compaction| target.is_large || compaction.is_overdue()) {
            storage.compactor.finish(&compaction);
        }
        let _mounts = self.vm.hold_mounts();
        let mut stopped = self.worker().stop_briefly(target.destination)?;
        let checkpoint = self.seal(storage, &mut stopped, &target, owner)?;
        let mark = Some(self.journal.mark());
        drop(stopped);
        let mut compaction = self.compaction.lock();
        *compaction = Some(storage.compactor.follow(&checkpoint, compaction.take()));
        drop(compaction);
        runtime.workers.follow_up(self.worker(), Task::MarkColdPages { spared: SPARED_AT_A_SEAL });
        Ok(Sealed { checkpoint, mark })
    }

    /// Seals the stopped guest, and turns it to the compacted layers if those are ready.
    pub(super) fn seal(
        &self,
        storage: &Storage,
        stopped: &mut Stopped<'_>,
        target: &SealTarget,
        owner: Option<&SandboxId>,
    ) -> Result<Arc<Checkpoint>> {
        let sealed = self.vm.seal(&storage.store, stopped, target, owner)?;
        let finished = self.compaction.lock().take_if(|compaction| compaction.is_done());
        let Some(merge) = finished.and_then(|compaction| compaction.merge()) else { return Ok(sealed) };
        let merged = merge.apply(&storage.store, &sealed);
        stopped.adopt(&merged.memory, &merged.disk);
        Ok(merged)
    }

    /// Does now the compaction that its last seal asked for. Returns whether another seal would have fewer layers.
    pub(super) fn compact(&self, storage: &Storage) -> bool {
        let Some(compaction) = self.compaction.lock().clone() else { return false };
        storage.compactor.finish(&compaction);
        compaction.merge().is_some()
    }

    /// Notes that it is being given a request. What the first one uses is made ready for later starts.
    pub(super) fn note_request(&self, runtime: &Runtime) {
        self.note_activity();
        self.progress.lock().note_activity();
        runtime.workers.watch_growth(self.worker());
        if !self.was_asked.swap(true, Ordering::Relaxed) {
            runtime.workers.follow_up(self.worker(), Task::Learn);
        }
    }

    pub(super) fn note_activity(&self) {
        self.activity.lock().note(Instant::now());
    }

    /// When it was last given a request, or seen to work.
    pub fn active_at(&self) -> SystemTime {
        SystemTime::now() - self.activity.lock().latest.elapsed()
    }

    /// How long it has gone without a request or work.
    pub fn quiet_for(&self) -> Duration {
        if self.vm.console.is_taken() {
            self.note_activity();
        }
        self.activity.lock().quiet_for(Instant::now(), self.worker().cpu_time())
    }

    /// Also asks the worker. A guest can be waiting for a processor, or for an answer on an open connection.
    pub(super) fn has_been_idle_for(&self, time: Duration) -> Result<bool> {
        if self.quiet_for() < time || self.worker().is_runnable() {
            return Ok(false);
        }
        let silent = self.worker().time_without_connections()?;
        if let Some(last_connection) = Instant::now().checked_sub(silent) {
            self.activity.lock().note(last_connection);
        }
        Ok(silent >= time)
    }
}
