//! Gives huge pages to guests that are filling fresh memory, where each saves 511 faults.
//!
//! Other guests get none, since one written byte would cost the host 2 MiB, and the next seal as much to compare.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use forkling_vmm::Worker;

use super::follow_up::BUSY;

/// What a guest must gain, in one spell of work after a request.
const GROWTH: u64 = 16 << 20;
/// A spell of work is looked at this often at first, and ever more rarely.
pub(super) const FIRST_LOOK: Duration = Duration::from_millis(20);
/// A spell of work is over after this long without any.
const LULL: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(60);

struct Watch {
    worker: Weak<Worker>,
    since: Instant,
    due: Instant,
    /// When it was last given a request or seen to work.
    busy_at: Instant,
    /// At the last look.
    cpu_time: Duration,
    /// The least memory that it has been seen to have.
    least_bytes: u64,
}

impl Watch {
    /// Returns whether to look again. A guest that has grown goes into `grown`.
    fn look(&mut self, grown: &mut Vec<Arc<Worker>>) -> bool {
        let Some(worker) = self.worker.upgrade() else { return false };
        let before = std::mem::replace(&mut self.cpu_time, worker.cpu_time());
        if self.cpu_time.saturating_sub(before) >= BUSY {
            self.busy_at = Instant::now();
            let bytes = worker.own_bytes();
            self.least_bytes = self.least_bytes.min(bytes);
            if bytes - self.least_bytes >= GROWTH {
                grown.push(worker);
                return false;
            }
        }
        let age = self.since.elapsed();
        self.due = Instant::now() + FIRST_LOOK.max(age / 8);
        age < LONGEST && self.busy_at.elapsed() < LULL
    }
}

#[derive(Default)]
pub(super) struct Growth(Vec<Watch>);

impl Growth {
    /// Returns false if the guest is watched already.
    pub fn watch(&mut self, worker: &Arc<Worker>) -> bool {
        let now = Instant::now();
        if let Some(watch) = self.0.iter_mut().find(|watch| watch.worker.as_ptr() == Arc::as_ptr(worker)) {
            watch.since = now;
            watch.busy_at = now;
            return false;
        }
        self.0.push(Watch {
            worker: Arc::downgrade(worker),
            since: now,
            due: now + FIRST_LOOK,
            busy_at: now,
            cpu_time: worker.cpu_time(),
            least_bytes: u64::MAX,
        });
        true
    }

    /// Looks at the guests that are due, and returns those that have grown and when the next will be due.
    pub fn look(&mut self) -> (Vec<Arc<Worker>>, Option<Duration>) {
        let now = Instant::now();
        let mut grown = Vec::new();
        self.0.retain_mut(|watch| watch.due > now || watch.look(&mut grown));
        (grown, self.0.iter().map(|watch| watch.due.saturating_duration_since(now)).min())
    }
}
