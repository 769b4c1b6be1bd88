//! Finds the live value with a given id without keeping it alive.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::{Arc, Weak};

use smart_default::SmartDefault;

#[derive(SmartDefault)]
pub(crate) struct Registry<K, V> {
    entries: HashMap<K, Weak<V>>,
    prune_at: usize,
}

impl<K: Copy + Eq + Hash, V> Registry<K, V> {
    pub fn get(&self, id: &K) -> Option<Arc<V>> {
        self.entries.get(id)?.upgrade()
    }

    pub fn get_or(&mut self, id: K, make: impl FnOnce() -> Arc<V>) -> Arc<V> {
        self.get(&id).unwrap_or_else(|| {
            if self.entries.len() >= self.prune_at {
                self.entries.retain(|_, value| value.strong_count() > 0);
                self.prune_at = 2 * self.entries.len() + 64;
            }
            let value = make();
            self.entries.insert(id, Arc::downgrade(&value));
            value
        })
    }

    pub fn values(&self) -> Vec<Arc<V>> {
        self.entries.values().filter_map(Weak::upgrade).collect()
    }

    pub fn live(&self) -> HashSet<K> {
        self.entries.iter().filter(|(_, value)| value.strong_count() > 0).map(|(id, _)| *id).collect()
    }
}
