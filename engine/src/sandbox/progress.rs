//! When a guest has done enough to be worth a recovery point.

use std::time::{Duration, Instant};

/// Between the recovery points of a guest that never goes quiet.
pub(crate) const WHILE_BUSY: Duration = Duration::from_secs(60);
/// A guest is busy while it uses a twentieth of a processor.
const BUSY_SHARE: u32 = 20;
/// One that never is has changed all the same once it has used this much.
const TRICKLE: Duration = Duration::from_millis(100);
/// Whatever else a guest does by itself is saved after this long.
const WHILE_QUIET: Duration = Duration::from_secs(900);
const RETRY: Duration = Duration::from_secs(10);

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

    pub fn look(&mut self, now: Instant, cpu_time: Duration, flushes: u64) {
        let (then, before) = std::mem::replace(&mut self.looked, (now, cpu_time));
        let is_busy = cpu_time.saturating_sub(before) * BUSY_SHARE > now - then;
        if std::mem::replace(&mut self.flushes, flushes) != flushes || is_busy {
            self.active_at = Some(now);
        }
    }

    /// `delay` is how long it must have been quiet.
    pub fn is_due(&self, now: Instant, delay: Duration) -> bool {
        let age = now - self.saved.0;
        let used = self.looked.1.saturating_sub(self.saved.1);
        let is_due = match self.active_at {
            Some(active_at) => now - active_at >= delay || age >= WHILE_BUSY.max(delay),
            None if used >= TRICKLE => age >= WHILE_BUSY.max(delay),
            None => !used.is_zero() && age >= WHILE_QUIET.max(delay),
        };
        is_due && self.retry_at.is_none_or(|time| now >= time)
    }

    /// Whether it has done anything since its last save.
    pub fn has_changed(&self) -> bool {
        self.active_at.is_some()
    }

    pub fn note_failure(&mut self, now: Instant) {
        self.active_at.get_or_insert(now);
        self.retry_at = Some(now + RETRY);
    }

    pub fn note_save(&mut self, now: Instant, cpu_time: Duration) {
        self.saved = (now, cpu_time);
        self.looked = self.saved;
        self.active_at = None;
        self.retry_at = None;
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
