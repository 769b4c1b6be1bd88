//! Finds sandboxes and checkpoints by what users type.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::{Error, Result};

pub(crate) struct Directory<T> {
    by_id: BTreeMap<String, Arc<T>>,
    by_name: HashMap<String, String>,
}

impl<T> Default for Directory<T> {
    fn default() -> Self {
        Self { by_id: BTreeMap::new(), by_name: HashMap::new() }
    }
}

impl<T> Directory<T> {
    pub fn insert(&mut self, id: String, name: Option<String>, value: Arc<T>) {
        self.by_name.extend(name.map(|name| (name, id.clone())));
        self.by_id.insert(id, value);
    }

    pub fn remove(&mut self, id: &str, name: Option<&str>) {
        self.by_id.remove(id);
        name.map(|name| self.by_name.remove(name));
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.by_id.values().cloned().collect()
    }

    pub fn by_id(&self, id: &str) -> Option<Arc<T>> {
        self.by_id.get(id).cloned()
    }

    /// Finds one by its id, else by its name.
    pub fn exactly(&self, reference: &str) -> Option<Arc<T>> {
        self.by_id.get(reference).or_else(|| self.by_id.get(self.by_name.get(reference)?)).cloned()
    }

    /// The same, or else by the start of its id.
    pub fn find(&self, reference: &str) -> Result<Option<Arc<T>>> {
        if let Some(found) = self.exactly(reference) {
            return Ok(Some(found));
        }
        let from = self.by_id.range(reference.to_owned()..);
        let mut matches = from.take_while(|(id, _)| !reference.is_empty() && id.starts_with(reference));
        match (matches.next(), matches.next()) {
            (Some((first, _)), Some((second, _))) => Err(Error::invalid(format!(
                "{reference:?} starts several ids, such as {first} and {second}; type more of it"
            ))),
            (found, _) => Ok(found.map(|(_, found)| found.clone())),
        }
    }
}
