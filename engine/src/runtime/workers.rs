//! Where a start gets its worker, and the background work that has one ready.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use forkling_snapshot::{Checkpoint, Pins, Store};
use forkling_vmm::{MachineSpec, Worker};
use parking_lot::Mutex;

use super::cache::{Source, Standby, WorkerCache};
use super::follow_up::{FollowUps, PATIENCE, TICK, Task};
use super::growth::{FIRST_LOOK, Growth};
use super::{MemoryBudget, Pool, end_all};
use crate::util::BackgroundTask;
use crate::{Caches, Error, Result, SandboxId};

/// A standby is made only while the host has this much memory beyond its reserve.
const STANDBY_ROOM: u64 = 64 << 20;

/// The workers that run no sandbox: spares, standbys and kept workers.
pub(crate) struct Workers {
    pub pool: Pool,
    store: Store,
    cache: Mutex<WorkerCache>,
    follow_ups: Mutex<FollowUps>,
    growth: Mutex<Growth>,
    /// Workers that a rollback has replaced. Tearing one down would slow its successor's first answer.
    retired: Mutex<Vec<Arc<Worker>>>,
    /// Starts that are under way.
    starting: AtomicUsize,
    /// Since when background work has been put off.
    deferred_since: Mutex<Option<Instant>>,
    /// Held while background work is done.
    working: Mutex<()>,
    pub processors: u64,
    memory: Arc<MemoryBudget>,
    task: BackgroundTask,
}

/// A start counts as under way until this is dropped.
pub(crate) struct Starting<'a>(&'a Workers);

impl Drop for Starting<'_> {
    fn drop(&mut self) {
        self.0.starting.fetch_sub(1, Ordering::Relaxed);
        self.0.task.request();
    }
}

impl Workers {
    pub fn new(pool: Pool, store: &Store, cache_bytes: u64, memory: &Arc<MemoryBudget>) -> Arc<Self> {
        Arc::new(Self {
            pool,
            store: store.clone(),
            cache: WorkerCache::new(cache_bytes).into(),
            follow_ups: Mutex::default(),
            growth: Mutex::default(),
            retired: Mutex::default(),
            starting: AtomicUsize::new(0),
            deferred_since: Mutex::default(),
            working: Mutex::default(),
            processors: std::thread::available_parallelism().map_or(1, NonZero::get) as u64,
            memory: memory.clone(),
            task: BackgroundTask::default(),
        })
    }

    /// Starts the background thread.
    pub fn start(self: &Arc<Self>) -> Result<()> {
        let workers = self.clone();
        self.task.start("workers", TICK, move || workers.tick()).map_err(Error::failed)?;
        self.task.request();
        Ok(())
    }

    fn tick(self: &Arc<Self>) {
        let (grown, next_look) = self.growth.lock().look();
        grown.iter().for_each(|worker| worker.allow_huge_pages());
        self.work_if_quiet();
        let next_expiry = self.cache.lock().next_expiry();
        for delay in next_look.into_iter().chain(next_expiry) {
            self.task.request_in(delay);
        }
    }

    /// Ends the background thread and every worker that runs no sandbox, and waits until they are gone.
    pub fn stop(&self) {
        self.task.stop();
        self.end_retired();
        self.clear_cache();
        self.pool.clear();
    }

    pub fn starting(&self) -> Starting<'_> {
        self.starting.fetch_add(1, Ordering::Relaxed);
        Starting(self)
    }

    /// The sandbox's kept worker if it stopped at `checkpoint`, or else a standby.
    pub fn claim(
        &self,
        sandbox: Option<&SandboxId>,
        spec: &MachineSpec,
        checkpoint: &Checkpoint,
    ) -> Option<Worker> {
        let kept = sandbox.and_then(|sandbox| self.take_kept(sandbox, checkpoint));
        let worker = kept.or_else(|| self.cache.lock().take_standby(spec, checkpoint))?;
        worker.set_expendable(false);
        Some(worker)
    }

    fn take_kept(&self, sandbox: &SandboxId, checkpoint: &Checkpoint) -> Option<Worker> {
        let (worker, state) = self.cache.lock().take_kept(sandbox)?;
        (state == checkpoint.state && worker.is_parked_with(&checkpoint.memory)).then_some(worker)
    }

    /// Whether a paused sandbox's worker may be kept.
    pub fn has_room_to_keep(&self, worker: &Worker) -> bool {
        let limit = self.cache.lock().limit;
        worker.own_bytes() <= limit && !self.memory.is_short()
    }

    /// Keeps a worker that was parked at `checkpoint`.
    pub fn keep(self: &Arc<Self>, sandbox: &SandboxId, checkpoint: &Checkpoint, worker: Worker) {
        self.make_expendable(&worker);
        self.hold(sandbox, checkpoint, worker);
    }

    fn hold(&self, sandbox: &SandboxId, checkpoint: &Checkpoint, worker: Worker) {
        let bytes = worker.own_bytes();
        let removed = self.cache.lock().keep(sandbox.clone(), checkpoint.state.clone(), worker, bytes);
        drop(removed);
        self.task.request();
    }

    /// Tells the sandbox's kept worker that `merged` has taken the place of `before`.
    pub fn exchange_kept(&self, sandbox: &SandboxId, before: &Checkpoint, merged: &Checkpoint) {
        if let Some(worker) = self.take_kept(sandbox, before)
            && worker.adopt(&merged.memory, &merged.disk).is_ok()
        {
            self.hold(sandbox, merged, worker);
        }
    }

    /// Ends the sandbox's kept worker, if it has one.
    pub fn drop_kept(&self, sandbox: &SandboxId) {
        let kept = self.cache.lock().take_kept(sandbox);
        if let Some((worker, _)) = kept {
            worker.kill_unless_ended();
        }
    }

    /// Notes that more guests are likely to start from `checkpoint`.
    pub fn want_standby(&self, spec: &MachineSpec, checkpoint: &Arc<Checkpoint>, source: Source) {
        let mut cache = self.cache.lock();
        if cache.limit > 0 && checkpoint.memory.size() > 0 {
            let removed = cache.want_standby(spec, checkpoint, source);
            drop(cache);
            drop(removed);
            self.task.request();
        }
    }

    /// Puts background work off while the guest is busy, and then does `task` for it.
    pub fn follow_up(&self, worker: &Arc<Worker>, task: Task) {
        self.follow_ups.lock().add(worker, task);
        self.task.request();
    }

    /// Sees whether the guest goes on to fill fresh memory.
    pub fn watch_growth(&self, worker: &Arc<Worker>) {
        if self.growth.lock().watch(worker) {
            self.task.request_in(FIRST_LOOK);
        }
    }

    /// Stops a worker for good, and ends it in the background.
    pub fn retire(&self, worker: Arc<Worker>) {
        worker.halt();
        self.retired.lock().push(worker);
        self.task.request();
    }

    /// Ends the cached worker that was used longest ago, and waits until it is gone. Returns false if there was none.
    pub fn drop_oldest(&self) -> bool {
        let Some(oldest) = self.cache.lock().take_oldest() else { return false };
        if let Some(worker) = &oldest.worker {
            worker.kill_unless_ended();
        }
        true
    }

    /// Ends every cached worker, and waits until they are gone.
    pub fn clear_cache(&self) {
        let _working = self.working.lock();
        let all = Vec::from_iter(std::iter::from_fn(|| self.cache.lock().take_oldest()));
        end_all(all.iter().filter_map(|entry| entry.worker.as_ref()));
    }

    /// Ends the standbys that nothing can start from any more. `stored` is what the catalog has.
    pub fn drop_unneeded(&self, stored: &Pins) {
        let unneeded = self.cache.lock().take_unneeded(stored);
        for worker in unneeded.iter().filter_map(|entry| entry.worker.as_ref()) {
            worker.kill_unless_ended();
        }
    }

    pub fn caches(&self) -> Caches {
        self.cache.lock().report(self.store.resident_bytes())
    }

    /// Does now all that is waiting for guests to be quiet.
    pub fn catch_up(self: &Arc<Self>) -> Result<()> {
        self.work(true)
    }

    fn work_if_quiet(self: &Arc<Self>) {
        let is_quiet = self.follow_ups.lock().look() && self.starting.load(Ordering::Relaxed) == 0;
        let mut deferred_since = self.deferred_since.lock();
        let is_overdue = deferred_since.get_or_insert_with(Instant::now).elapsed() >= PATIENCE;
        // With few processors, background work would take one from a guest that somebody is waiting for.
        let may_work = is_quiet || is_overdue || self.processors > 2;
        if may_work {
            *deferred_since = None;
        }
        drop(deferred_since);
        let done = if may_work {
            self.work(false)
        } else if self.pool.is_exhausted() {
            // The next start would have to make its own.
            self.pool.refill()
        } else {
            Ok(())
        };
        done.unwrap_or_else(|error| tracing::warn!("cannot make a spare worker: {error}"));
        if !may_work || !self.follow_ups.lock().is_empty() {
            self.task.request();
        }
    }

    /// With `all`, tasks are done for busy guests too.
    fn work(self: &Arc<Self>, all: bool) -> Result<()> {
        let _working = self.working.lock();
        let tasks = self.follow_ups.lock().take(all);
        for (worker, task) in tasks {
            let Some(worker) = worker.upgrade().filter(|worker| !worker.has_exited()) else { continue };
            let memory = worker.memory();
            let done = match task {
                Task::Learn => memory.learn().and_then(|()| memory.fetch_likely()).map_err(Into::into),
                Task::MarkColdPages { spared } => worker.mark_cold_pages(spared),
            };
            done.unwrap_or_else(|error| tracing::debug!("cannot do {task:?} for a guest: {error}"));
        }
        self.end_retired();
        let expired = self.cache.lock().take_expired();
        drop(expired);
        while !self.cache.lock().is_empty() && self.memory.is_short() && self.drop_oldest() {}
        let missing = self.cache.lock().missing_standbys();
        for (spec, checkpoint) in missing {
            let made = self.make_standby(&spec, &checkpoint);
            let made = made.inspect_err(|error| tracing::debug!("cannot make a standby: {error}"));
            let removed = self.cache.lock().supply_standby(&checkpoint, made.ok());
            drop(removed);
        }
        self.store.restock();
        self.pool.refill()
    }

    /// Fails while memory is short.
    fn make_standby(self: &Arc<Self>, spec: &MachineSpec, checkpoint: &Checkpoint) -> Result<Standby> {
        let _reservation = self.memory.reserve(STANDBY_ROOM)?;
        let _phase = tracing::debug_span!("standby");
        let worker = self.pool.launcher.launch(spec)?;
        self.make_expendable(&worker);
        worker.stand_by(&checkpoint.memory)?;
        let bytes = worker.own_bytes();
        Ok((worker, bytes))
    }

    /// Lets the kernel kill the worker first, and sees to it that its entry then goes.
    fn make_expendable(self: &Arc<Self>, worker: &Worker) {
        worker.set_expendable(true);
        let workers = Arc::downgrade(self);
        worker.when_ended(move || {
            if let Some(workers) = workers.upgrade() {
                workers.task.request();
            }
        });
    }

    fn end_retired(&self) {
        let retired = std::mem::take(&mut *self.retired.lock());
        retired.iter().for_each(|worker| worker.kill());
    }
}
