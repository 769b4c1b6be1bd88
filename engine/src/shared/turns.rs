//! A lock for each key, which takes no room while it is free.

use std::collections::HashSet;
use std::hash::Hash;

use parking_lot::{Condvar, Mutex};

pub(crate) struct Turns<K> {
    taken: Mutex<HashSet<K>>,
    freed: Condvar,
}

pub(crate) struct Held<'a, K: Eq + Hash> {
    turns: &'a Turns<K>,
    pub key: K,
}

impl<K> Default for Turns<K> {
    fn default() -> Self {
        Self { taken: Mutex::default(), freed: Condvar::new() }
    }
}

impl<K: Clone + Eq + Hash> Turns<K> {
    pub fn take(&self, key: &K) -> Held<'_, K> {
        self.freed.wait_while(&mut self.taken.lock(), |taken| !taken.insert(key.clone()));
        Held { turns: self, key: key.clone() }
    }
}

impl<K: Eq + Hash> Drop for Held<'_, K> {
    fn drop(&mut self) {
        self.turns.taken.lock().remove(&self.key);
        self.turns.freed.notify_all();
    }
}
