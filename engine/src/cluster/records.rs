//! The bucket's records, as this daemon last saw them. None is written but in place of the one last seen.

use std::collections::HashMap;
use std::sync::Arc;

use forkling_bucket::Error::{Changed, Missing};
use forkling_bucket::Version;
use parking_lot::Mutex;

use super::Session;
use super::entry::{Body, Entry, FOLDER, MAX_ENTRY, Manifests, encode};
use crate::storage::{Key, Survives};
use crate::util::{BackgroundTask, KeyGuard, KeyedLocks, random_name};
use crate::{Project, Result, State};

/// Whoever drops a manifest from a record first leaves a mark here.
pub(super) const RELEASED: &str = "released";

/// A record, and the version that a write must name to replace it.
#[derive(Clone)]
pub(crate) struct Known {
    pub version: Version,
    pub entry: Arc<Entry>,
}

pub(crate) struct Records {
    session: Arc<Session>,
    /// Tells this process's writes from all others.
    writer: String,
    known: Mutex<HashMap<Key, Known>>,
    /// What may differ from its record, with a count of its changes.
    changed: Mutex<HashMap<Key, u64>>,
    /// A record's lock comes after the registry's naming lock and after its sandbox's lock.
    pub locks: KeyedLocks<Key>,
    /// Requested while there are changes.
    pub publisher: BackgroundTask,
}

impl Records {
    pub(super) fn open(session: &Arc<Session>) -> Result<Arc<Self>> {
        let catalog = &session.storage.catalog;
        let mut known = HashMap::new();
        for (key, version, json) in catalog.records()? {
            let entry = Entry::decode(json.as_bytes(), &key)?.into();
            known.extend(Key::parse(&key).map(|key| (key, Known { version, entry })));
        }
        let changed = catalog.keys()?.into_iter().chain(known.keys().cloned()).map(|key| (key, 0));
        let records = Arc::new(Self {
            session: session.clone(),
            writer: random_name(),
            changed: Mutex::new(changed.collect()),
            known: known.into(),
            locks: KeyedLocks::default(),
            publisher: BackgroundTask::default(),
        });
        let weak = Arc::downgrade(&records);
        catalog.on_change(move |keys| {
            if let Some(records) = weak.upgrade() {
                records.note_changes(keys);
            }
        });
        Ok(records)
    }

    pub fn known(&self, key: &Key) -> Option<Known> {
        self.known.lock().get(key).cloned()
    }

    /// Every sandbox and checkpoint that has a name in the bucket.
    pub fn names(&self) -> Vec<(Key, Project, String)> {
        let known = self.known.lock();
        let named = |(key, known): (&Key, &Known)| {
            known.entry.body.name().map(|(project, name)| (key.clone(), project.clone(), name.clone()))
        };
        known.iter().filter_map(named).collect()
    }

    pub fn is_own_write(&self, entry: &Entry) -> bool {
        entry.writer == self.writer
    }

    /// The daemon that the record says runs the sandbox, unless that is this one.
    pub fn other_owner(&self, entry: &Entry) -> Option<String> {
        entry.owner.clone().filter(|owner| *owner != self.session.daemon)
    }

    pub fn note_changes(&self, keys: impl IntoIterator<Item = Key>) {
        let mut changed = self.changed.lock();
        for key in keys {
            *changed.entry(key).or_default() += 1;
        }
        if !changed.is_empty() {
            self.publisher.request();
        }
    }

    /// What may differ from its record, each with the count that [`Self::note_published`] takes.
    pub fn changes(&self, is_wanted: impl Fn(&Key) -> bool) -> Vec<(Key, u64)> {
        let changed = self.changed.lock();
        changed.iter().filter(|(key, _)| is_wanted(key)).map(|(key, count)| (key.clone(), *count)).collect()
    }

    /// Does nothing if it has changed again.
    pub fn note_published(&self, key: &Key, count: u64) {
        let mut changed = self.changed.lock();
        if changed.get(key) == Some(&count) {
            changed.remove(key);
        }
    }

    /// Lists the bucket, and returns the keys whose records are not the known ones.
    pub fn stale(&self) -> Result<Vec<Key>> {
        let listed = self.session.bucket.list(FOLDER)?.into_iter();
        let mut listed: HashMap<_, _> =
            listed.filter_map(|found| Some((Key::parse(&found.name)?, found.version))).collect();
        let mut stale = Vec::new();
        for (key, known) in &*self.known.lock() {
            if listed.remove(key).as_ref() != Some(&known.version) {
                stale.push(key.clone());
            }
        }
        stale.extend(listed.into_keys());
        Ok(stale)
    }

    /// What the bucket has now.
    pub fn read(&self, key: &Key) -> Result<Option<Known>> {
        let Some((bytes, version)) = self.session.bucket.get(&object_of(key), MAX_ENTRY)? else {
            return Ok(None);
        };
        Ok(Some(Known { version, entry: Entry::decode(&bytes, &key.to_string())?.into() }))
    }

    /// What the catalog has.
    pub fn local(&self, key: &Key) -> Result<Body> {
        let catalog = &self.session.storage.catalog;
        // Two daemons can give out one name at the same moment. Each then goes without the other's.
        let name =
            |here: Option<String>| here.or_else(|| Some(self.known(key)?.entry.body.name()?.1.clone()));
        let body = match key {
            Key::Sandbox(id) => catalog.sandbox(id)?.map(|mut record| {
                record.name = name(record.name);
                Body::Sandbox(record)
            }),
            Key::Checkpoint(id) => catalog.one_kept(*id)?.map(|mut record| {
                record.name = name(record.name);
                Body::Checkpoint(record)
            }),
            Key::Tag(name, tag) => {
                let Some(build) = catalog.build(name, tag)? else { return Ok(Body::Removed) };
                let assigned = catalog.tags(&build)?.into_iter().find(|(found, _)| found == tag);
                assigned.map(|(_, assigned_at)| Body::Tag { build: build.into(), assigned_at })
            }
        };
        Ok(body.unwrap_or(Body::Removed))
    }

    /// Whether the bucket should be told of `body`.
    pub fn is_unpublished(&self, key: &Key, body: &Body) -> bool {
        let Some(Known { entry, .. }) = self.known(key) else { return !body.is_removed() };
        let is_closed = self.other_owner(&entry).is_some() || entry.body.is_removed() && !key.is_tag();
        !is_closed && encode(body) != encode(&entry.body)
    }

    /// Notes what the bucket has. The caller holds the record's lock.
    pub fn remember(&self, key: &Key, found: Option<Known>) {
        let row = found.as_ref().map(|known| (known.version.as_str(), encode(&*known.entry)));
        // Without the row, the next daemon takes the record for another's, and goes by it.
        let noted = self.session.storage.catalog.write(Survives::Crash, |change| change.put_record(key, row));
        noted.unwrap_or_else(|error| tracing::warn!("cannot note the record {key}: {error}"));
        match found {
            Some(found) => self.known.lock().insert(key.clone(), found),
            None => self.known.lock().remove(key),
        };
    }

    /// Replaces the known record. Returns false if another daemon wrote first.
    pub fn write(&self, lock: &KeyGuard<'_, Key>, body: Body, manifests: Manifests) -> Result<bool> {
        let Session { bucket, daemon, storage, .. } = &*self.session;
        let key = &lock.key;
        let before = self.known(key);
        let stamp = random_name();
        let old = before.iter().flat_map(|known| known.entry.manifests.values());
        for released in old.filter(|old| !manifests.values().any(|new| new == *old)) {
            bucket.put(&format!("{RELEASED}/{stamp}/{released}"), Vec::new())?;
        }
        let place = match key {
            Key::Sandbox(id) => storage.catalog.lineage().place(id),
            Key::Checkpoint(id) => storage.catalog.lineage().place(&id.to_string()),
            Key::Tag(..) => Default::default(),
        };
        let is_running = matches!(&body, Body::Sandbox(record) if record.state == State::Running);
        let entry = Arc::new(Entry {
            version: body.version(),
            writer: self.writer.clone(),
            stamp,
            owner: is_running.then(|| daemon.clone()),
            origin: place.origin,
            head: place.head,
            manifests,
            body,
        });
        let expected = before.as_ref().map(|known| known.version.as_str());
        let written = match bucket.swap(&object_of(key), expected, encode(&*entry).into()) {
            Ok(version) => Known { version, entry },
            // It may have been this very write, whose answer was lost and whose retry was refused.
            Err(Changed(_) | Missing(_)) => match self.read(key)? {
                Some(found) if found.entry.stamp == entry.stamp => found,
                _ => return Ok(false),
            },
            Err(error) => return Err(error.into()),
        };
        self.remember(key, Some(written));
        Ok(true)
    }
}

fn object_of(key: &Key) -> String {
    format!("{FOLDER}/{key}")
}
