//! Finds sandboxes and checkpoints by what users type.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use smart_default::SmartDefault;

use crate::Result;

#[derive(SmartDefault)]
pub(super) struct Directory<T> {
    by_id: BTreeMap<String, Arc<T>>,
    by_name: HashMap<String, String>,
}

impl<T> Directory<T> {
    pub fn insert(&mut self, id: String, name: Option<String>, value: Arc<T>) {
        self.by_name.extend(name.map(|name| (name, id.clone())));
        self.by_id.insert(id, value);
    }

    pub fn remove(&mut self, id: &str, name: Option<&str>) {
        self.by_id.remove(id);
        if let Some(name) = name {
            self.by_name.remove(name);
        }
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
            (Some((first, _)), Some((second, _))) => Err(invalid!(
                "{reference:?} starts several ids, such as {first} and {second}; type more of it"
            )),
            (found, _) => Ok(found.map(|(_, found)| found.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_beats_the_start_of_an_id_and_a_start_must_be_unique() {
        let mut directory = Directory::default();
        directory.insert("abc".into(), None, Arc::new(1));
        directory.insert("abd".into(), None, Arc::new(2));
        directory.insert("xyz".into(), Some("a".into()), Arc::new(3));
        let find = |reference| directory.find(reference).map(|found| found.map(|number| *number)).ok();
        assert_eq!(
            ["abc", "a", "x", "q", ""].map(find),
            [Some(Some(1)), Some(Some(3)), Some(Some(3)), Some(None), Some(None)]
        );
        assert_eq!(find("ab"), None);
    }
}
