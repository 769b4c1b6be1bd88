//! When each sandbox's or checkpoint's time is up.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::util::now_ms;

/// Deadlines are times of day, and the host's clock may be set.
const LONGEST_SLEEP_MS: u64 = 10_000;

#[derive(Default)]
pub(crate) struct Deadlines {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    by_time: BTreeSet<(u64, String)>,
    by_id: HashMap<String, u64>,
    is_closed: bool,
}

impl Deadlines {
    /// Sets, moves or lifts a deadline, in milliseconds since 1970.
    pub fn set(&self, id: &str, time: Option<u64>) {
        let mut queue = self.queue.lock();
        if let Some(old) = queue.by_id.remove(id) {
            queue.by_time.remove(&(old, id.to_owned()));
        }
        if let Some(time) = time {
            queue.by_id.insert(id.to_owned(), time);
            queue.by_time.insert((time, id.to_owned()));
            self.changed.notify_one();
        }
    }

    pub fn close(&self) {
        self.queue.lock().is_closed = true;
        self.changed.notify_one();
    }

    /// Waits for the next one to pass, and gives its time and its id. Gives nothing after the close. While any is set,
    /// `heartbeat` is called every few seconds.
    pub fn next(&self, mut heartbeat: impl FnMut()) -> Option<(u64, String)> {
        let mut queue = self.queue.lock();
        loop {
            if !queue.by_time.is_empty() {
                MutexGuard::unlocked(&mut queue, &mut heartbeat);
            }
            if queue.is_closed {
                return None;
            }
            match queue.by_time.first().map(|(time, _)| time.saturating_sub(now_ms())) {
                Some(0) => {
                    let (time, id) = queue.by_time.pop_first()?;
                    queue.by_id.remove(&id);
                    return Some((time, id));
                }
                Some(left) => {
                    self.changed.wait_for(&mut queue, Duration::from_millis(left.min(LONGEST_SLEEP_MS)));
                }
                None => self.changed.wait(&mut queue),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deadlines_pass_in_order_and_only_at_their_latest_time() {
        let deadlines = Deadlines::default();
        for (id, time) in
            [("moved", Some(1)), ("lifted", Some(2)), ("kept", Some(3)), ("moved", Some(4)), ("lifted", None)]
        {
            deadlines.set(id, time);
        }
        assert_eq!(deadlines.next(|| ()), Some((3, "kept".into())));
        assert_eq!(deadlines.next(|| ()), Some((4, "moved".into())));
        deadlines.close();
        assert_eq!(deadlines.next(|| ()), None);
    }
}
