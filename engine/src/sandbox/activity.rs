//! How long a guest has gone without a request or work.

use std::time::{Duration, Instant};

use crate::LEAST_IDLE_TIME;

/// A guest works if it uses a twentieth of a processor for a whole period.
const PERIOD: Duration = LEAST_IDLE_TIME;
const WORKING_SHARE: u32 = 20;

pub(super) struct Activity {
    /// The last request, or the end of the last period of work.
    pub latest: Instant,
    period_began: Instant,
    /// The guest's processor time then.
    cpu_before: Duration,
}

impl Activity {
    pub fn new(now: Instant) -> Self {
        Self { latest: now, period_began: now, cpu_before: Duration::ZERO }
    }

    pub fn note(&mut self, time: Instant) {
        self.latest = self.latest.max(time);
    }

    pub fn quiet_for(&mut self, now: Instant, cpu_time: Duration) -> Duration {
        let has_worked = cpu_time.saturating_sub(self.cpu_before) * WORKING_SHARE >= PERIOD;
        if has_worked {
            self.latest = now;
        }
        if has_worked || now - self.period_began >= PERIOD {
            self.period_began = now;
            self.cpu_before = cpu_time;
        }
        now - self.latest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_that_only_ticks_over_is_quiet_and_one_that_works_is_not() {
        let start = Instant::now();
        let quiet_after_ten_seconds = |ms_each_second| {
            let mut activity = Activity::new(start);
            let look = |second| {
                activity.quiet_for(start + PERIOD * second, Duration::from_millis(ms_each_second) * second)
            };
            (1..=10).map(look).fold(Duration::MAX, |_, quiet| quiet)
        };
        assert_eq!(quiet_after_ten_seconds(40), PERIOD * 10);
        assert_eq!(quiet_after_ten_seconds(60), Duration::ZERO);
    }
}
