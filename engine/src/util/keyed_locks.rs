//! A lock for each key, which takes no room while it is free.

use std::collections::HashSet;
use std::hash::Hash;

use parking_lot::{Condvar, Mutex};
use smart_default::SmartDefault;

#[derive(SmartDefault)]
pub(crate) struct KeyedLocks<K> {
    taken: Mutex<HashSet<K>>,
    freed: Condvar,
}

pub(crate) struct KeyGuard<'a, K: Eq + Hash> {
    locks: &'a KeyedLocks<K>,
    pub key: K,
}

impl<K: Clone + Eq + Hash> KeyedLocks<K> {
    pub fn lock(&self, key: &K) -> KeyGuard<'_, K> {
        self.freed.wait_while(&mut self.taken.lock(), |taken| !taken.insert(key.clone()));
        KeyGuard { locks: self, key: key.clone() }
    }
}

impl<K: Eq + Hash> Drop for KeyGuard<'_, K> {
    fn drop(&mut self) {
        self.locks.taken.lock().remove(&self.key);
        self.locks.freed.notify_all();
    }
}
