//! Finds sandboxes and checkpoints by what users type.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use smart_default::SmartDefault;

use crate::{Project, Result};

#[derive(SmartDefault)]
pub(super) struct Directory<T> {
    by_id: BTreeMap<String, (Project, Arc<T>)>,
    /// The names are qualified by their projects.
    by_name: HashMap<String, String>,
}

impl<T> Directory<T> {
    pub fn insert(&mut self, project: &Project, id: String, name: Option<&str>, value: Arc<T>) {
        self.by_name.extend(name.map(|name| (project.qualify(name), id.clone())));
        self.by_id.insert(id, (project.clone(), value));
    }

    pub fn remove(&mut self, id: &str, name: Option<&str>) {
        if let Some(((project, _), name)) = self.by_id.remove(id).zip(name) {
            self.by_name.remove(&project.qualify(name));
        }
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.by_id.values().map(|(_, value)| value.clone()).collect()
    }

    /// In any project.
    pub fn by_id(&self, id: &str) -> Option<Arc<T>> {
        self.by_id.get(id).map(|(_, value)| value.clone())
    }

    /// Finds one of the project's by its id, else by its name.
    pub fn exactly(&self, project: &Project, reference: &str) -> Option<Arc<T>> {
        let own = self.by_id.get(reference).filter(|(owner, _)| owner == project);
        Some(own.or_else(|| self.by_id.get(self.by_name.get(&project.qualify(reference))?))?.1.clone())
    }

    /// The same, or else by the start of its id.
    pub fn find(&self, project: &Project, reference: &str) -> Result<Option<Arc<T>>> {
        if let Some(found) = self.exactly(project, reference) {
            return Ok(Some(found));
        }
        let from = self.by_id.range(reference.to_owned()..);
        let matches = from.take_while(|(id, _)| !reference.is_empty() && id.starts_with(reference));
        let mut matches = matches.filter(|(_, (owner, _))| owner == project);
        match (matches.next(), matches.next()) {
            (Some((first, _)), Some((second, _))) => Err(invalid!(
                "{reference:?} starts several ids, such as {first} and {second}; type more of it"
            )),
            (found, _) => Ok(found.map(|(_, (_, found))| found.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_beats_the_start_of_an_id_and_a_start_must_be_unique() {
        let (mut directory, own) = (Directory::default(), Project::default());
        directory.insert(&"other".parse().unwrap(), "xq".into(), Some("q"), Arc::new(4));
        directory.insert(&own, "abc".into(), None, Arc::new(1));
        directory.insert(&own, "abd".into(), None, Arc::new(2));
        directory.insert(&own, "xyz".into(), Some("a"), Arc::new(3));
        let find = |reference| directory.find(&own, reference).map(|found| found.map(|number| *number)).ok();
        assert_eq!(
            ["abc", "a", "x", "q", ""].map(find),
            [Some(Some(1)), Some(Some(3)), Some(Some(3)), Some(None), Some(None)]
        );
        assert_eq!(find("ab"), None);
    }
}
