//! Pauses sandboxes that are idle or have spent their budget. It looks only at those that can be, and else sleeps.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rayon_core::ThreadPool;

use crate::sandbox::{PauseCause, Sandbox, Sandboxes, Status};
use crate::storage::Survives;
use crate::{LEAST_IDLE_TIME, Result, SandboxId};

/// A budget is overdrawn by up to this for each vCPU that is busy.
pub(super) const TICK: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(5);
/// A crash forgets up to this much of the meters.
const SAVE_EVERY: Duration = Duration::from_secs(5);

pub(super) struct Monitor {
    sandboxes: Arc<Sandboxes>,
    pool: Arc<ThreadPool>,
    watched: Mutex<HashMap<SandboxId, Watched>>,
    saved_at: Mutex<Option<Instant>>,
}

struct Watched {
    sandbox: Weak<Sandbox>,
    /// When a pause may next be tried. `None` while one is under way.
    next_try: Option<Instant>,
}

impl Monitor {
    pub fn new(sandboxes: Arc<Sandboxes>, pool: Arc<ThreadPool>) -> Self {
        Self { sandboxes, pool, watched: Mutex::default(), saved_at: Mutex::default() }
    }

    /// Looks after the sandbox for as long as it runs with an idle time or a budget. Returns whether it does now.
    pub fn watch(&self, sandbox: &Arc<Sandbox>) -> bool {
        let status = sandbox.status();
        let is_watched = self.needs_watching(&status);
        if is_watched {
            let new = Watched { sandbox: Arc::downgrade(sandbox), next_try: Some(Instant::now()) };
            self.watched.lock().entry(status.record.id).or_insert(new);
        }
        is_watched
    }

    fn needs_watching(&self, Status { record, guest }: &Status) -> bool {
        let has_budget = || self.sandboxes.storage.catalog.lineage().budget(record.id.as_str()).is_some();
        guest.is_some() && (record.settings.idle_ms.is_some() || has_budget())
    }

    /// Returns whether any sandbox is left to look after.
    pub fn look(self: &Arc<Self>) -> bool {
        let Sandboxes { runtime, storage, .. } = &*self.sandboxes;
        let mut running = Vec::new();
        self.watched.lock().retain(|_, watched| {
            let Some(sandbox) = watched.sandbox.upgrade() else { return false };
            let status = sandbox.status();
            let is_watched = self.needs_watching(&status);
            if is_watched {
                running.extend(status.guest.map(|guest| (sandbox, status.record, guest)));
            }
            is_watched
        });
        // All first, since a family shares its budget.
        for (_, record, guest) in &running {
            self.sandboxes.charge(&record.id, guest);
        }
        let is_short = !running.is_empty() && runtime.memory.is_short();
        for (sandbox, record, guest) in &running {
            let idle_time = record.settings.idle().map(|idle| if is_short { LEAST_IDLE_TIME } else { idle });
            let is_idle = idle_time.is_some_and(|idle_time| guest.quiet_for() >= idle_time);
            if is_idle || self.sandboxes.check_budget(record.id.as_str()).is_err() {
                self.pause_on_the_pool(sandbox.clone(), record.id.clone());
            }
        }
        let mut saved_at = self.saved_at.lock();
        if saved_at.is_none_or(|time| time.elapsed() >= SAVE_EVERY) {
            *saved_at = Some(Instant::now());
            // What is not written now is tried again with the next write.
            let _ = storage.catalog.save_lineage(Survives::Crash);
        }
        !running.is_empty()
    }

    /// A pause takes a while, and the other sandboxes must not wait for it.
    fn pause_on_the_pool(self: &Arc<Self>, sandbox: Arc<Sandbox>, id: SandboxId) {
        let take_if_due = |watched: &mut Watched| watched.next_try.take_if(|time| *time <= Instant::now());
        if self.watched.lock().get_mut(&id).and_then(take_if_due).is_none() {
            return;
        }
        let monitor = self.clone();
        self.pool.spawn(move || {
            let mut next_try = Instant::now();
            if let Err(error) = monitor.pause(&sandbox, &id) {
                tracing::warn!("sandbox {id} runs on for now: {error}");
                next_try = Instant::now() + RETRY;
            }
            if let Some(watched) = monitor.watched.lock().get_mut(&id) {
                watched.next_try = Some(next_try);
            }
        });
    }

    fn pause(&self, sandbox: &Arc<Sandbox>, id: &SandboxId) -> Result<()> {
        let sandboxes = &self.sandboxes;
        // One that is busy is tried again at the next look.
        let Some(Ok(mut guard)) = sandboxes.lock_within(sandbox, TICK) else { return Ok(()) };
        match sandboxes.check_budget(id.as_str()) {
            Err(spent) if sandbox.is_running() => {
                sandboxes.pause(&mut guard, PauseCause::Budget(spent.to_string())).map(drop)
            }
            _ => sandboxes.pause_if_idle(&mut guard, sandboxes.runtime.memory.is_short()).map(drop),
        }
    }
}
