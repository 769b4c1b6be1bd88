//! Saves running guests' memory and disk, so that a crash takes back little.
//!
//! A recovery point is the sandbox's durable checkpoint. It has no place in the tree, and the next one replaces it.

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use forkling_snapshot::LayerId;
use parking_lot::Mutex;

use super::Running;
use crate::Result;
use crate::catalog::Durable;
use crate::checkpoint::{Advance, make_durable};
use crate::engine::Core;
use crate::fork::on_threads;
use crate::guest::{Guest, Sealed};

/// Between the recovery points of a guest that never goes quiet.
const WHILE_BUSY: Duration = Duration::from_secs(60);
/// A guest is busy while it uses a twentieth of a processor.
const BUSY_SHARE: u32 = 20;
/// One that never is has changed all the same once it has used this much.
const TRICKLE: Duration = Duration::from_millis(100);
/// Whatever else a guest does by itself is saved after this long.
const WHILE_QUIET: Duration = Duration::from_secs(900);
const RETRY: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 4;
/// So many of the latest keep their new layer in RAM, for a fork that may follow. Their guests have the same pages.
const KEPT_IN_RAM: usize = 8;

/// What one guest has done since its state was last saved.
pub(crate) struct Progress {
    /// The time and its processor time, at the last save.
    saved: (Instant, Duration),
    /// The same at the last look.
    looked: (Instant, Duration),
    /// Its journal's count at the last look.
    flushes: u64,
    /// Its latest request, flush or work, if that came after the last save.
    active_at: Option<Instant>,
    retry_at: Option<Instant>,
}

impl Default for Progress {
    fn default() -> Self {
        let start = (Instant::now(), Duration::ZERO);
        Self { saved: start, looked: start, flushes: 0, active_at: None, retry_at: None }
    }
}

impl Progress {
    pub fn note_activity(&mut self) {
        self.active_at = Some(Instant::now());
    }

    fn look(&mut self, now: Instant, cpu_time: Duration, flushes: u64) {
        let (then, before) = std::mem::replace(&mut self.looked, (now, cpu_time));
        let is_busy = cpu_time.saturating_sub(before) * BUSY_SHARE > now - then;
        if std::mem::replace(&mut self.flushes, flushes) != flushes || is_busy {
            self.active_at = Some(now);
        }
    }

    /// `delay` is how long it must have been quiet.
    fn is_due(&self, now: Instant, delay: Duration) -> bool {
        let (age, used) = (now - self.saved.0, self.looked.1.saturating_sub(self.saved.1));
        let is_due = match self.active_at {
            Some(active_at) => now - active_at >= delay || age >= WHILE_BUSY.max(delay),
            None if used >= TRICKLE => age >= WHILE_BUSY.max(delay),
            None => !used.is_zero() && age >= WHILE_QUIET.max(delay),
        };
        is_due && self.retry_at.is_none_or(|time| now >= time)
    }

    fn note_save(&mut self, now: Instant, cpu_time: Duration) {
        *self = Self {
            saved: (now, cpu_time),
            looked: (now, cpu_time),
            active_at: None,
            retry_at: None,
            ..*self
        };
    }
}

pub(super) struct RecoveryPoints {
    /// How long a guest must have been quiet.
    delay: Duration,
    /// The latest is last.
    in_ram: Mutex<VecDeque<LayerId>>,
}

impl RecoveryPoints {
    pub fn new(delay: Duration) -> Self {
        Self { delay, in_ram: Mutex::default() }
    }

    /// Between two looks. A guest is saved at most twice the delay after its last work.
    pub fn interval(&self) -> Duration {
        self.delay.min(WHILE_BUSY) / 2
    }

    fn is_due(&self, guest: &Guest) -> bool {
        let mut progress = guest.progress.lock();
        if guest.console.is_taken() {
            progress.note_activity();
        }
        progress.is_due(Instant::now(), self.delay)
    }

    pub fn save_due(&self, core: &Core, mut running: Vec<Running>) {
        running.retain(|Running { guest, .. }| {
            let flushes = guest.journal.get().map_or(0, |journal| journal.flushes());
            guest.progress.lock().look(Instant::now(), guest.worker.cpu_time(), flushes);
            self.is_due(guest)
        });
        on_threads(AT_ONCE, &running, |running| {
            let Err(error) = self.save(core, running) else { return };
            let mut progress = running.guest.progress.lock();
            progress.active_at.get_or_insert_with(Instant::now);
            progress.retry_at = Some(Instant::now() + RETRY);
            if !running.guest.worker.has_exited() {
                tracing::warn!(
                    "cannot save a recovery point of sandbox {}: {error}",
                    running.sandbox.status().record.id
                );
            }
        });
    }

    fn save(&self, core: &Core, running: &Running) -> Result<()> {
        let Some(mut sealed) = self.seal(core, running, |guest| self.is_due(guest))? else { return Ok(()) };
        if running.guest.compact(core) {
            let is_quiet = |guest: &Guest| guest.progress.lock().active_at.is_none();
            sealed = self.seal(core, running, is_quiet)?.unwrap_or(sealed);
        }
        let (Sealed { checkpoint, mark }, number) = sealed;
        let durable = Durable { id: checkpoint.id(), sealed_at: SystemTime::now() };
        let advance = Advance { sandbox: std::sync::Arc::downgrade(&running.sandbox), number, mark };
        make_durable(core, &checkpoint, durable, &advance, None)?;

        let mut in_ram = self.in_ram.lock();
        in_ram.extend(checkpoint.memory.newest_layer());
        if in_ram.len() > KEPT_IN_RAM
            && let Some(oldest) = in_ram.pop_front()
        {
            core.store.release_from_ram(oldest);
        }
        Ok(())
    }

    /// With the seal's number among its sandbox's. Gives nothing if the guest has ended, or `is_wanted` says no.
    fn seal(
        &self,
        core: &Core,
        Running { sandbox, guest }: &Running,
        is_wanted: impl Fn(&Guest) -> bool,
    ) -> Result<Option<(Sealed, u64)>> {
        let Ok(mut turn) = core.turn(sandbox) else { return Ok(None) };
        // A request may have come while it waited for the turn.
        if core.check_open().is_err() || !sandbox.runs(guest) || !is_wanted(guest) {
            return Ok(None);
        }
        let _operation = tracing::debug_span!("recovery point");
        let sealed = guest.seal_briefly(core, Some(&turn.status().record.id), guest.room_to_seal(core))?;
        guest.progress.lock().note_save(Instant::now(), guest.worker.cpu_time());
        turn.private.sealed += 1;
        Ok(Some((sealed, turn.private.sealed)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DELAY: Duration = Duration::from_secs(4);

    /// The seconds at which a guest is saved, if by each second it has used so many milliseconds.
    fn saves(seconds: u64, used: impl Fn(u64) -> u64) -> Vec<u64> {
        let mut progress = Progress::default();
        let start = progress.saved.0;
        let mut is_saved = |second: &u64| {
            let (now, cpu_time) =
                (start + Duration::from_secs(*second), Duration::from_millis(used(*second)));
            progress.look(now, cpu_time, 0);
            let is_due = progress.is_due(now, DELAY);
            if is_due {
                progress.note_save(now, cpu_time);
            }
            is_due
        };
        (2..=seconds).step_by(2).filter(|second| is_saved(second)).collect()
    }

    #[test]
    fn a_guest_is_saved_soon_after_its_work_and_each_minute_during_it() {
        assert_eq!(saves(2000, |second| 1000 * second.min(9)), [14]);
        assert_eq!(saves(200, |second| 1000 * second), [60, 120, 180]);
    }

    #[test]
    fn slight_work_is_saved_too_and_none_never() {
        assert_eq!(saves(200, |second| 2 * second), [60, 120, 180]);
        assert_eq!(saves(2000, |second| second / 100), [900, 1800]);
        assert_eq!(saves(2000, |_| 0), [0; 0]);
    }
}
