//! Guests that have just been started, asked something or sealed. Background work waits until they are quiet.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use forkling_vmm::Worker;

/// A guest that is still busy after this long is not waited for.
pub(super) const PATIENCE: Duration = Duration::from_millis(100);
/// How often busy guests are looked at.
pub(super) const TICK: Duration = Duration::from_millis(10);
/// A guest is busy if it has used this much processor time since the last look.
pub(super) const BUSY: Duration = Duration::from_millis(1);

/// What to do for a guest once it is quiet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Task {
    /// Note what its start has used.
    Learn,
    /// Mark the pages that it has stopped writing, unless there are at most so many.
    MarkColdPages { spared: usize },
}

struct FollowUp {
    worker: Weak<Worker>,
    task: Task,
    since: Instant,
    /// The time and its processor time, at the last look.
    looked: (Instant, Duration),
    is_due: bool,
}

#[derive(Default)]
pub(super) struct FollowUps(Vec<FollowUp>);

impl FollowUps {
    pub fn add(&mut self, worker: &Arc<Worker>, task: Task) {
        let now = Instant::now();
        let looked = (now, worker.cpu_time());
        self.0.push(FollowUp { worker: Arc::downgrade(worker), task, since: now, looked, is_due: false });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Looks at each guest, and returns whether all are quiet.
    pub fn look(&mut self) -> bool {
        let now = Instant::now();
        for follow_up in self.0.iter_mut().filter(|follow_up| !follow_up.is_due) {
            let (then, before) = follow_up.looked;
            if now - then >= TICK / 2 {
                let used = follow_up.worker.upgrade().map_or(before, |worker| worker.cpu_time());
                follow_up.looked = (now, used);
                follow_up.is_due = used.saturating_sub(before) < BUSY || now - follow_up.since >= PATIENCE;
            }
        }
        self.0.iter().all(|follow_up| follow_up.is_due)
    }

    /// Takes out the tasks of quiet guests, or all tasks.
    pub fn take(&mut self, all: bool) -> Vec<(Weak<Worker>, Task)> {
        let due = self.0.extract_if(.., |follow_up| all || follow_up.is_due);
        due.map(|follow_up| (follow_up.worker, follow_up.task)).collect()
    }
}
