//! The bucket's records as this daemon last saw them, in RAM.
//!
//! A record is *taken in* once the catalog has what it describes, which costs a manifest and a file. All others are
//! only *heard of*: that is enough to list them and to find their daemons.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use forkling_bucket::Version;

use super::{Entry, Known};
use crate::storage::Key;

#[derive(Default)]
pub(super) struct Index {
    pub taken_in: HashMap<Key, Known>,
    /// By id. Tags are always taken in.
    heard: BTreeMap<String, (Key, Known)>,
    /// Taken in, or tags, and known to have a newer record.
    pub stale: HashSet<Key>,
    /// Those of both kinds whose sandboxes run, or should, which are few among all.
    pub active: HashMap<Key, Arc<Entry>>,
}

impl Index {
    pub fn heard(&self, key: &Key) -> Option<&Known> {
        self.heard.get(&key.id()?).map(|(_, known)| known)
    }

    /// Those whose ids start with `prefix`.
    pub fn heard_from<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a Key, &'a Arc<Entry>)> {
        let from = self.heard.range(prefix.to_owned()..).take_while(move |(id, _)| id.starts_with(prefix));
        from.map(|(_, (key, known))| (key, &known.entry))
    }

    pub fn all(&self) -> impl Iterator<Item = (&Key, &Known)> {
        self.taken_in.iter().chain(self.heard.values().map(|(key, known)| (key, known)))
    }

    /// Notes a record that may come late or twice. Returns whether it is now the one heard of.
    pub fn hear(&mut self, key: &Key, known: &Known) -> bool {
        let is_news = |old: &Known| known.is_newer_than(old);
        match (key.id(), self.taken_in.get(key)) {
            (Some(id), None) => {
                let is_news = self.heard(key).is_none_or(is_news);
                if is_news {
                    self.heard.insert(id, (key.clone(), known.clone()));
                    self.note_activity(key, Some(known));
                }
                is_news
            }
            (_, taken_in) => {
                // A tag that is given again after its record was collected counts from the start.
                if taken_in.is_none_or(|old| is_news(old) || key.is_tag() && old.version != known.version) {
                    self.stale.insert(key.clone());
                }
                false
            }
        }
    }

    /// For a record that the bucket no longer has. Returns false if it has changed since it was `version`.
    pub fn forget_heard(&mut self, key: &Key, version: &Version) -> bool {
        let is_same = self.heard(key).is_some_and(|known| known.version == *version);
        if is_same {
            self.take_in(key, None);
        }
        is_same
    }

    fn note_activity(&mut self, key: &Key, known: Option<&Known>) {
        match known.filter(|known| known.entry.is_active()) {
            Some(known) => self.active.insert(key.clone(), known.entry.clone()),
            None => self.active.remove(key),
        };
    }

    /// `found` is what the catalog now goes by.
    pub fn take_in(&mut self, key: &Key, found: Option<Known>) {
        let heard = key.id().and_then(|id| self.heard.remove(&id));
        if heard.zip(found.as_ref()).is_some_and(|((_, heard), found)| heard.is_newer_than(found)) {
            self.stale.insert(key.clone());
        }
        self.note_activity(key, found.as_ref());
        match found {
            Some(found) => self.taken_in.insert(key.clone(), found),
            None => self.taken_in.remove(key),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Body;

    fn at(serial: u64) -> Known {
        Known { version: serial.to_string(), entry: Entry { serial, ..Entry::of(Body::Removed) }.into() }
    }

    #[test]
    fn a_record_that_comes_late_changes_nothing_and_one_that_overtakes_a_pull_is_not_lost() {
        let (mut index, key) = (Index::default(), Key::Sandbox("a".into()));
        assert_eq!([3, 2, 3].map(|serial| index.hear(&key, &at(serial))), [true, false, false]);
        index.take_in(&key, Some(at(2)));
        assert!(index.heard(&key).is_none() && index.stale.remove(&key));
        index.hear(&key, &at(2));
        assert!(index.stale.is_empty());
        index.hear(&key, &at(4));
        assert!(index.heard(&key).is_none() && index.stale.contains(&key));
    }
}
