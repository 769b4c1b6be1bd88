//! Pauses guests before the host runs out of memory or disk, so that none is killed and each has room to be saved.
//!
//! Caches go first. The less room there is, the more often it looks.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::sandbox::{Guest, PauseCause, Running, Sandbox, Sandboxes};

/// How fast one processor can fill memory, in bytes a second.
const GROWTH: u64 = 2 << 30;
const SOONEST: Duration = Duration::from_millis(10);
const LATEST: Duration = Duration::from_secs(2);
/// After a pause has failed.
const RETRY: Duration = Duration::from_secs(1);
/// How long a sandbox's lock is waited for, before another guest is tried.
const LOCK_TIMEOUT: Duration = Duration::from_millis(200);
/// A guest with less memory, private or mapped, is not worth pausing for it.
const LEAST_PRIVATE: u64 = 4 << 20;
const LEAST_RESIDENT: u64 = 32 << 20;

const SHORT_OF_MEMORY: &str = "the host was short of memory";
const SHORT_OF_DISK: &str = "the host was short of disk";

pub(super) struct Pressure {
    sandboxes: Arc<Sandboxes>,
    /// By the worker's process id.
    last_seen: Mutex<HashMap<i32, Seen>>,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    cpu_time: Duration,
    unsealed_bytes: u64,
}

impl Pressure {
    pub fn new(sandboxes: Arc<Sandboxes>) -> Self {
        Self { sandboxes, last_seen: Mutex::default() }
    }

    /// The memory below which guests are paused.
    fn floor(&self) -> u64 {
        self.sandboxes.runtime.memory.reserve / 2
    }

    /// How long guests need at least to use up the room that was last seen.
    pub fn safe_interval(&self) -> Duration {
        let Sandboxes { runtime, storage, .. } = &*self.sandboxes;
        let memory = runtime.memory.last_available().saturating_sub(self.floor());
        let room = memory.min(storage.budget.last_headroom());
        Duration::from_millis(room / (GROWTH / 1000 * runtime.workers.processors)).clamp(SOONEST, LATEST)
    }

    /// Returns when to look again.
    pub fn look(&self, running: &[Running]) -> Duration {
        let Sandboxes { runtime, storage, .. } = &*self.sandboxes;
        let began = Instant::now();
        let (growing, unsealed) = self.measure(running);
        let needed = if running.is_empty() { 0 } else { unsealed + storage.store.unsaved_bytes() };
        let is_short_of_disk = storage.budget.hold(needed) == 0;
        let looking = began.elapsed();

        if !running.is_empty() {
            self.drop_caches_while_short();
        }
        if runtime.memory.last_available() < self.floor() && !self.relieve_memory(running) {
            return RETRY;
        }
        running.iter().for_each(|(_, guest)| guest.worker().unhalt());
        if is_short_of_disk && !growing.is_empty() && !self.relieve_disk(&growing, needed) {
            return RETRY;
        }
        self.safe_interval().max(20 * looking).min(LATEST)
    }

    fn drop_caches_while_short(&self) {
        while self.sandboxes.runtime.memory.is_short() && self.sandboxes.storage.drop_a_cache_entry() {}
    }

    /// The guests that have more to save than at the last look, and what all have to save.
    fn measure<'a>(&self, running: &'a [Running]) -> (Vec<&'a Running>, u64) {
        let mut last_seen = self.last_seen.lock();
        let earlier = std::mem::take(&mut *last_seen);
        let mut growing = Vec::new();
        for entry @ (_, guest) in running {
            let worker = guest.worker();
            let before = earlier.get(&worker.pid()).copied().unwrap_or_default();
            let cpu_time = worker.cpu_time();
            let unsealed_bytes =
                if cpu_time == before.cpu_time { before.unsealed_bytes } else { worker.unsealed_bytes() };
            if unsealed_bytes > before.unsealed_bytes {
                growing.push(entry);
            }
            last_seen.insert(worker.pid(), Seen { cpu_time, unsealed_bytes });
        }
        (growing, last_seen.values().map(|seen| seen.unsealed_bytes).sum())
    }

    /// Pauses the largest guests until the host has its reserve again. Returns false if one that had to could not be.
    fn relieve_memory(&self, running: &[Running]) -> bool {
        let mut victims = Vec::new();
        for (sandbox, guest) in running {
            let private = guest.worker().memory().private_bytes();
            let resident = guest.worker().memory().resident_bytes();
            if private >= LEAST_PRIVATE || resident >= LEAST_RESIDENT {
                victims.push((private + resident, sandbox, guest));
            }
        }
        victims.sort_by_key(|(size, ..)| std::cmp::Reverse(*size));
        // A pause takes a while, and the others must not grow meanwhile, even while they save recovery points.
        victims.iter().for_each(|(_, _, guest)| guest.worker().halt());
        let mut all_paused = true;
        for (_, sandbox, guest) in victims {
            all_paused &= self.pause(sandbox, guest, SHORT_OF_MEMORY);
            self.drop_caches_while_short();
            if !self.sandboxes.runtime.memory.is_short() {
                return true;
            }
        }
        all_paused
    }

    /// Pauses the guests that are using up the last room. Returns false if one could not be.
    fn relieve_disk(&self, growing: &[&Running], needed: u64) -> bool {
        let storage = &self.sandboxes.storage;
        growing.iter().for_each(|(_, guest)| guest.worker().halt());
        storage.collect_or_warn();
        let mut all_paused = true;
        if storage.budget.hold(needed) == 0 {
            for (sandbox, guest) in growing {
                let fits = guest.worker().unsealed_bytes() < storage.budget.usable();
                all_paused &= fits && self.pause(sandbox, guest, SHORT_OF_DISK);
            }
        }
        // A guest whose writes the host refuses waits by itself.
        growing.iter().for_each(|(_, guest)| guest.worker().unhalt());
        all_paused
    }

    /// Returns whether the guest is gone.
    fn pause(&self, sandbox: &Arc<Sandbox>, guest: &Arc<Guest>, reason: &'static str) -> bool {
        let locked = sandbox.lock_within(Duration::ZERO).or_else(|| {
            // Whoever holds the lock may be waiting for the guest, which may run for that while there is room.
            if self.sandboxes.runtime.memory.available() > self.floor() / 2 {
                guest.worker().unhalt();
            }
            let locked = sandbox.lock_within(LOCK_TIMEOUT);
            guest.worker().halt();
            locked
        });
        let mut guard = match locked {
            Some(Ok(guard)) if sandbox.runs(guest) && !guest.worker().has_exited() => guard,
            Some(_) => return true,
            None => return false,
        };
        match self.sandboxes.pause(&mut guard, PauseCause::Pressure(reason)) {
            Ok(paused) => {
                tracing::warn!("sandbox {} is paused, because {reason}", paused.id);
                guest.worker().wait();
                true
            }
            Err(error) => {
                tracing::warn!("{reason}, and {error}");
                false
            }
        }
    }
}
