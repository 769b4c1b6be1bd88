//! Wakes those who follow the log of events.

use std::time::Instant;

use parking_lot::{Condvar, Mutex};

type Listener = Box<dyn Fn() + Send + Sync>;

/// Tells those who wait that the log has grown.
#[derive(Default)]
pub(crate) struct EventSignal {
    count: Mutex<u64>,
    changed: Condvar,
    listeners: Mutex<Vec<Listener>>,
}

impl EventSignal {
    pub(super) fn raise(&self) {
        *self.count.lock() += 1;
        self.changed.notify_all();
        self.listeners.lock().iter().for_each(|listener| listener());
    }

    /// `listener` must not wait, nor use the catalog.
    pub fn listen(&self, listener: impl Fn() + Send + Sync + 'static) {
        self.listeners.lock().push(Box::new(listener));
    }

    pub fn count(&self) -> u64 {
        *self.count.lock()
    }

    /// Returns false if the count is still `seen` at the deadline.
    pub fn wait(&self, seen: u64, deadline: Instant) -> bool {
        !self.changed.wait_while_until(&mut self.count.lock(), |count| *count == seen, deadline).timed_out()
    }
}
