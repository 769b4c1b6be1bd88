//! Where requests wait for a busy sandbox without holding a thread.
//!
//! The engine's calls block while another call has the sandbox's lock, and all requests share one pool of threads. So
//! each sandbox has a queue with a few lanes, and only the request at the head of a lane goes on to the engine.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

/// How many requests one sandbox's queue holds, those at the heads of its lanes included.
pub(crate) const MAX_QUEUED: usize = 1024;

/// Requests in one lane go first come, first served. A call that can take long without the sandbox's lock, or that
/// must not wait for the lock, has a lane of its own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    /// Most calls.
    Change,
    /// A pause goes on to wait for the bucket.
    Pause,
    /// A console waits for its last user.
    Console,
    /// Looking does not need the lock.
    Inspect,
    /// A removal ends the guest that holds the others up.
    Remove,
    /// A request that is being served asks why its stream was cut.
    Diagnose,
}

#[derive(Default)]
struct Queue {
    len: usize,
    lanes: HashMap<Lane, Arc<AsyncMutex<()>>>,
}

/// The queues that are not empty, by sandbox.
#[derive(Default)]
pub(crate) struct Queues(Mutex<HashMap<String, Queue>>);

/// A request in a queue. Dropping it leaves the queue.
pub(crate) struct Waiter {
    queues: Arc<Queues>,
    sandbox: String,
    lane: Arc<AsyncMutex<()>>,
}

/// The head of a lane. Dropping it lets the next request go.
pub(crate) struct LaneGuard {
    _head: OwnedMutexGuard<()>,
    _waiter: Waiter,
}

impl Queues {
    /// Gives nothing if the sandbox's queue is full.
    pub fn join(self: &Arc<Self>, sandbox: &str, lane: Lane) -> Option<Waiter> {
        let mut queues = self.0.lock();
        let queue = queues.entry(sandbox.to_owned()).or_default();
        // A sandbox whose queue is full can still be looked at and removed, and what it has begun is finished.
        let is_limited = matches!(lane, Lane::Change | Lane::Pause | Lane::Console);
        if is_limited && queue.len >= MAX_QUEUED {
            return None;
        }
        queue.len += 1;
        let lane = queue.lanes.entry(lane).or_default().clone();
        Some(Waiter { queues: self.clone(), sandbox: sandbox.to_owned(), lane })
    }

    /// The requests in all queues.
    pub fn total(&self) -> usize {
        self.0.lock().values().map(|queue| queue.len).sum()
    }
}

impl Waiter {
    pub async fn wait(self) -> LaneGuard {
        LaneGuard { _head: self.lane.clone().lock_owned().await, _waiter: self }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let mut queues = self.queues.0.lock();
        let queue = queues.get_mut(&self.sandbox).expect("a queue lives as long as its waiters");
        queue.len -= 1;
        if queue.len == 0 {
            queues.remove(&self.sandbox);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::BoxFuture;

    use super::*;

    fn join(queues: &Arc<Queues>, sandbox: &str, lane: Lane) -> BoxFuture<'static, LaneGuard> {
        queues.join(sandbox, lane).unwrap().wait().boxed()
    }

    fn poll(request: &mut BoxFuture<'static, LaneGuard>) -> Option<LaneGuard> {
        request.now_or_never()
    }

    #[test]
    fn a_lane_serves_one_request_at_a_time_in_order() {
        let queues = Arc::default();
        let [mut first, mut second, mut third] = [(); 3].map(|()| join(&queues, "a", Lane::Change));
        let turn = poll(&mut first).unwrap();
        assert!(poll(&mut second).is_none());
        assert!(poll(&mut third).is_none());
        drop(turn);
        assert!(poll(&mut third).is_none());
        assert!(poll(&mut second).is_some());
        assert!(poll(&mut third).is_some());
    }

    #[test]
    fn other_lanes_and_other_sandboxes_do_not_wait() {
        let queues = Arc::default();
        let _turn = poll(&mut join(&queues, "a", Lane::Change)).unwrap();
        assert!(poll(&mut join(&queues, "a", Lane::Remove)).is_some());
        assert!(poll(&mut join(&queues, "b", Lane::Change)).is_some());
    }

    #[test]
    fn a_request_that_is_dropped_leaves_and_an_empty_queue_is_forgotten() {
        let queues = Arc::default();
        let [mut first, mut second, mut third] = [(); 3].map(|()| join(&queues, "a", Lane::Change));
        let turn = poll(&mut first).unwrap();
        assert!(poll(&mut second).is_none());
        drop(second);
        assert_eq!(queues.total(), 2);
        drop(turn);
        assert!(poll(&mut third).is_some());
        assert!(queues.0.lock().is_empty());
    }

    #[test]
    fn a_full_queue_refuses_changes_but_not_a_removal() {
        let queues = Arc::<Queues>::default();
        let mut waiters = Vec::from_iter((0..MAX_QUEUED).map(|_| queues.join("a", Lane::Change).unwrap()));
        assert!(queues.join("a", Lane::Change).is_none());
        assert!(queues.join("a", Lane::Pause).is_none());
        assert!(queues.join("a", Lane::Remove).is_some());
        assert!(queues.join("b", Lane::Change).is_some());
        waiters.pop();
        assert!(queues.join("a", Lane::Change).is_some());
    }
}
