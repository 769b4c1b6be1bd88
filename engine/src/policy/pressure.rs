//! Pauses guests before the host runs out of memory or disk, so that none is killed and each has room to be saved.
//!
//! Caches go first. The less room there is, the more often it looks.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Running;
use crate::PauseOptions;
use crate::engine::Core;
use crate::guest::Guest;
use crate::lifecycle::Cause;

/// How fast one processor can fill memory, in bytes a second.
const GROWTH: u64 = 2 << 30;
const SOONEST: Duration = Duration::from_millis(10);
const LATEST: Duration = Duration::from_secs(2);
/// After a pause has failed.
const RETRY: Duration = Duration::from_secs(1);
/// How long a guest's turn is waited for, before another guest is tried.
const TURN_TIME: Duration = Duration::from_millis(200);
/// A guest with less memory, private or mapped, is not worth pausing for it.
const LEAST_PRIVATE: u64 = 4 << 20;
const LEAST_RESIDENT: u64 = 32 << 20;

const SHORT_OF_MEMORY: &str = "the host was short of memory";
const SHORT_OF_DISK: &str = "the host was short of disk";

#[derive(Default)]
pub(super) struct Pressure {
    /// By the worker's process id.
    last_seen: Mutex<HashMap<i32, Seen>>,
    /// Guests that could be neither paused nor allowed to grow.
    halted: Mutex<Vec<Weak<Guest>>>,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    cpu_time: Duration,
    unsealed_bytes: u64,
}

/// The memory below which guests are paused.
fn floor(core: &Core) -> u64 {
    core.runtime.memory.reserve / 2
}

/// How long guests need at least to use up the room that was last seen.
pub(super) fn safe_interval(core: &Core) -> Duration {
    let memory = core.runtime.memory.last_available().saturating_sub(floor(core));
    let room = memory.min(core.storage.budget.last_headroom());
    Duration::from_millis(room / (GROWTH / 1000 * core.runtime.processors)).clamp(SOONEST, LATEST)
}

impl Pressure {
    /// Returns when to look again.
    pub fn look(&self, core: &Core, running: &[Running]) -> Duration {
        let began = Instant::now();
        let (growing, unsealed) = self.measure(running);
        let needed = if running.is_empty() { 0 } else { unsealed + core.store.unsaved_bytes() };
        let is_short_of_disk = core.storage.budget.hold(needed) == 0;
        let looking = began.elapsed();

        while !running.is_empty() && core.runtime.memory.is_short() && core.drop_a_cache_entry() {}
        let mut has_failed = false;
        if core.runtime.memory.last_available() < floor(core) {
            has_failed = !self.relieve_memory(core, running);
        }
        if !has_failed {
            let halted = std::mem::take(&mut *self.halted.lock());
            halted.iter().filter_map(Weak::upgrade).for_each(|guest| guest.worker.unhalt());
        }
        if is_short_of_disk && !growing.is_empty() && !has_failed {
            has_failed = !relieve_disk(core, &growing, needed);
        }
        if has_failed { RETRY } else { safe_interval(core).max(20 * looking).min(LATEST) }
    }

    /// The guests that have more to save than at the last look, and what all have to save.
    fn measure<'a>(&self, running: &'a [Running]) -> (Vec<&'a Running>, u64) {
        let mut last_seen = self.last_seen.lock();
        let earlier = std::mem::take(&mut *last_seen);
        let mut growing = Vec::new();
        for entry in running {
            let worker = &entry.guest.worker;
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
    fn relieve_memory(&self, core: &Core, running: &[Running]) -> bool {
        let size =
            |Running { guest, .. }: &Running| (guest.worker.private_bytes(), guest.worker.resident_bytes());
        let mut victims: Vec<_> = running.iter().map(|entry| (size(entry), entry)).collect();
        victims.retain(|((private, resident), _)| *private >= LEAST_PRIVATE || *resident >= LEAST_RESIDENT);
        victims.sort_by_key(|((private, resident), _)| std::cmp::Reverse(private + resident));
        // A pause takes a while, and the others must not grow meanwhile.
        victims.iter().for_each(|(_, entry)| entry.guest.worker.halt());
        *self.halted.lock() = victims.iter().map(|(_, entry)| Arc::downgrade(&entry.guest)).collect();
        let mut all_paused = true;
        for (_, victim) in victims {
            if !pause(core, victim, SHORT_OF_MEMORY) {
                all_paused = false;
                victim.guest.worker.halt();
            }
            while core.runtime.memory.is_short() && core.drop_a_cache_entry() {}
            if !core.runtime.memory.is_short() {
                return true;
            }
        }
        all_paused
    }
}

/// Pauses the guests that are using up the last room. Returns false if one could not be.
fn relieve_disk(core: &Core, growing: &[&Running], needed: u64) -> bool {
    growing.iter().for_each(|entry| entry.guest.worker.halt());
    core.collect_or_warn();
    let mut all_paused = true;
    if core.storage.budget.hold(needed) == 0 {
        for victim in growing {
            let fits = victim.guest.worker.unsealed_bytes() < core.storage.budget.usable();
            all_paused &= fits && pause(core, victim, SHORT_OF_DISK);
        }
    }
    // A guest whose writes the host refuses waits by itself.
    growing.iter().for_each(|entry| entry.guest.worker.unhalt());
    all_paused
}

/// Returns whether the guest is gone.
fn pause(core: &Core, Running { sandbox, guest }: &Running, reason: &'static str) -> bool {
    // Whoever has the turn may be waiting for the worker.
    let turn = sandbox.take_turn_within(Duration::ZERO).or_else(|| {
        guest.worker.unhalt();
        sandbox.take_turn_within(TURN_TIME)
    });
    let mut turn = match turn {
        Some(Ok(turn)) if sandbox.runs(guest) && !guest.worker.has_exited() => turn,
        Some(_) => return true,
        None => return false,
    };
    let id = turn.status().record.id;
    match core.pause_in(&mut turn, PauseOptions::default(), Cause::Pressure(reason)) {
        Ok(_) => {
            tracing::warn!("sandbox {id} is paused, because {reason}");
            guest.worker.wait();
            true
        }
        Err(error) => {
            tracing::warn!("{reason}, and {error}");
            false
        }
    }
}
