//! The bucket's records. None is written but in place of the one last seen.

use std::collections::HashMap;
use std::sync::Arc;

use forkling_bucket::Error::{Changed, Missing};
use forkling_bucket::Version;
use parking_lot::Mutex;

use super::entry::{FOLDER, MAX_ENTRY, encode};
use super::feed::Feed;
use super::index::Index;
use super::names::Names;
use super::uploads::Uploads;
use super::{Body, Claim, Entry, Known, Manifests, REQUESTS, Session};
use crate::storage::{Change, CpuUse, HEARD, Key, SandboxRecord, Survives};
use crate::util::{BackgroundTask, KeyGuard, KeyedLocks, random_name, try_on_threads};
use crate::{Project, Result};

/// Whoever drops a manifest from a record first leaves a mark here.
pub(super) const RELEASED: &str = "released";
/// So many of its ancestors stand in a record.
pub(crate) const ANCESTORS: usize = 8;

pub(crate) struct Records {
    session: Arc<Session>,
    uploads: Arc<Uploads>,
    /// Tells this process's writes from all others.
    writer: String,
    index: Mutex<Index>,
    names: Names,
    pub feed: Feed,
    /// What may differ from its record, with a count of its changes.
    changed: Mutex<HashMap<Key, u64>>,
    /// A record's lock comes after the registry's naming lock and after its sandbox's lock.
    pub locks: KeyedLocks<Key>,
    /// Requested while there are changes.
    pub publisher: BackgroundTask,
    /// Requested while the feed lacks a write.
    pub announcer: BackgroundTask,
}

impl Records {
    pub(super) fn open(session: &Arc<Session>, uploads: &Arc<Uploads>) -> Result<Arc<Self>> {
        let catalog = &session.storage.catalog;
        let parse = |key: &str, version, json: &str| -> Result<_> {
            let entry = Entry::decode(json.as_bytes(), key)?.into();
            Ok(Key::parse(key).map(|key| (key, Known { version, entry })))
        };
        let mut index = Index::default();
        for (key, version, json) in catalog.records()? {
            parse(&key, version, &json)?
                .into_iter()
                .for_each(|(key, known)| index.take_in(&key, Some(known)));
        }
        for (key, row) in catalog.documents(HEARD)? {
            let (version, json) = row.split_once('\n').unwrap_or_default();
            parse(&key, version.into(), json)?.iter().for_each(|(key, known)| _ = index.hear(key, known));
        }
        let changed = catalog.keys()?.into_iter().chain(index.taken_in.keys().cloned()).map(|key| (key, 0));
        let records = Arc::new(Self {
            session: session.clone(),
            uploads: uploads.clone(),
            writer: random_name(),
            changed: Mutex::new(changed.collect()),
            index: index.into(),
            names: Names::new(session.clone()),
            feed: Feed::new(session.clone()),
            locks: KeyedLocks::default(),
            publisher: BackgroundTask::default(),
            announcer: BackgroundTask::default(),
        });
        let weak = Arc::downgrade(&records);
        catalog.on_change(move |keys| {
            if let Some(records) = weak.upgrade() {
                records.note_changes(keys);
            }
        });
        Ok(records)
    }

    /// The record that the catalog goes by.
    pub fn known(&self, key: &Key) -> Option<Known> {
        self.index.lock().taken_in.get(key).cloned()
    }

    /// That one, or else the one that was heard of.
    pub fn latest(&self, key: &Key) -> Option<Arc<Entry>> {
        let index = self.index.lock();
        index.taken_in.get(key).or_else(|| index.heard(key)).map(|known| known.entry.clone())
    }

    /// What `pick` makes of the records that are only heard of, and whose ids start with `prefix`.
    pub fn heard<T>(&self, prefix: &str, mut pick: impl FnMut(&Key, &Arc<Entry>) -> Option<T>) -> Vec<T> {
        self.index.lock().heard_from(prefix).filter_map(|(key, entry)| pick(key, entry)).collect()
    }

    /// The same for all records.
    pub fn all<T>(&self, mut pick: impl FnMut(&Key, &Known) -> Option<T>) -> Vec<T> {
        self.index.lock().all().filter_map(|(key, known)| pick(key, known)).collect()
    }

    /// Notes records that others wrote, and returns those of them that are now the ones heard of. The others are old, or
    /// are left for [`Self::take_stale`].
    pub fn hear(&self, mut records: Vec<(Key, Known)>) -> Vec<(Key, Known)> {
        let mut index = self.index.lock();
        records.retain(|(key, known)| index.hear(key, known));
        records
    }

    /// For records that the bucket no longer has. Returns the keys of those that were only heard of.
    pub fn forget_heard(&self, gone: Vec<(Key, Version)>) -> Vec<Key> {
        let mut index = self.index.lock();
        gone.into_iter()
            .filter(|(key, version)| index.forget_heard(key, version))
            .map(|(key, _)| key)
            .collect()
    }

    /// Stores what is now heard of these keys, so that the next daemon need not read them again.
    pub fn save_heard<'a>(&self, keys: impl Iterator<Item = &'a Key>) -> Result<()> {
        self.session.storage.catalog.write(Survives::Crash, |change| {
            let mut heard = keys.map(|key| (key, self.index.lock().heard(key).cloned()));
            heard.try_for_each(|(key, known)| put_heard(change, key, known.as_ref()))
        })
    }

    /// Makes a record one that is only heard of. The caller holds its lock.
    pub fn release(&self, key: &Key, known: Known) {
        let mut index = self.index.lock();
        index.take_in(key, None);
        index.hear(key, &known);
    }

    /// The sandboxes that run, or should.
    pub fn active(&self) -> Vec<(Key, Arc<Entry>)> {
        self.index.lock().active.iter().map(|(key, entry)| (key.clone(), entry.clone())).collect()
    }

    /// The keys that the catalog has an old record of.
    pub fn take_stale(&self) -> Vec<Key> {
        self.index.lock().stale.drain().collect()
    }

    pub fn is_stale(&self, key: &Key) -> bool {
        self.index.lock().stale.contains(key)
    }

    pub fn note_stale(&self, keys: impl IntoIterator<Item = Key>) {
        let keys = Vec::from_iter(keys);
        self.index.lock().stale.extend(keys);
    }

    /// Every sandbox and checkpoint that is taken in, and has a name in the bucket.
    pub fn names(&self) -> Vec<(Key, Project, String)> {
        let named = |(key, known): (&Key, &Known)| {
            known.entry.body.name().map(|(project, name)| (key.clone(), project.clone(), name.to_owned()))
        };
        self.index.lock().taken_in.iter().filter_map(named).collect()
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
    pub fn changes(&self) -> Vec<(Key, u64)> {
        self.changed.lock().iter().map(|(key, count)| (key.clone(), *count)).collect()
    }

    /// Does nothing if it has changed again.
    pub fn note_published(&self, key: &Key, count: u64) {
        let mut changed = self.changed.lock();
        if changed.get(key) == Some(&count) {
            changed.remove(key);
        }
    }

    /// The version of every record in the bucket. No request waits for this, but for a new home's first listing.
    pub fn list(&self) -> Result<HashMap<Key, Version>> {
        let listed = self.session.bucket.list(FOLDER)?.into_iter();
        Ok(listed.filter_map(|found| Some((Key::parse(&found.name)?, found.version))).collect())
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
        // Two records can have one name, as when a home that had names joins a bucket. Each then goes without the other's.
        let name =
            |here: Option<String>| here.or_else(|| Some(self.known(key)?.entry.body.name()?.1.to_owned()));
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
        // One from before the fleet does not say what it takes in the bucket.
        let lacks_sizes =
            self.session.fleet.is_some() && entry.layers.is_empty() && !entry.manifests.is_empty();
        let budget = key.id().and_then(|id| self.session.storage.catalog.lineage().cpu_use(&id));
        let has_other_budget = budget.and_then(|it| it.limit()) != entry.cpu.as_ref().and_then(CpuUse::limit);
        !is_closed && (lacks_sizes || has_other_budget || encode(body) != encode(&entry.body))
    }

    /// The same, but false if only a running sandbox's recovery point is newer.
    pub fn has_news(&self, key: &Key, body: &Body) -> bool {
        match (body, self.known(key).as_ref().map(|known| &known.entry.body)) {
            (Body::Sandbox(ours), Some(Body::Sandbox(theirs))) if body.is_running() => {
                let ours = SandboxRecord { checkpoint: theirs.checkpoint, ..ours.clone() };
                self.is_unpublished(key, &Body::Sandbox(ours))
            }
            _ => self.is_unpublished(key, body),
        }
    }

    /// Notes what the bucket has. The caller holds the record's lock.
    pub fn remember(&self, key: &Key, found: Option<Known>) {
        let row = found.as_ref().map(|known| (known.version.as_str(), encode(&*known.entry)));
        // Without the row, the next daemon takes the record for another's, and goes by it.
        let noted = self.session.storage.catalog.write(Survives::Crash, |change| change.put_record(key, row));
        noted.unwrap_or_else(|error| tracing::warn!("cannot note the record {key}: {error}"));
        if let Some(own) = found.as_ref().filter(|found| self.is_own_write(&found.entry)) {
            self.feed.note_written(key, own);
            self.names.forget_early(key);
            self.announcer.request_in(self.session.batch_delay());
        }
        self.index.lock().take_in(key, found);
    }

    pub fn claim_of(&self, project: &Project, name: &str) -> Result<Option<Claim>> {
        self.names.claim_of(project, name)
    }

    /// Returns the key that has the name afterwards.
    fn claim(&self, name: (&Project, &str), key: &Key) -> Result<Key> {
        self.names.claim(name, key, |holder| {
            let is_here = self.local(holder)?.name() == Some(name);
            // One that has been removed or replaced here has yet to be so in the bucket.
            if self.known(holder).is_some() && !is_here {
                return Ok(Some(false));
            }
            Ok(self
                .read(holder)?
                .map(|found| found.entry.body.name() == Some(name))
                .or(is_here.then_some(true)))
        })
    }

    /// Claims a name for what is about to be made. [`Self::drop_claim`] follows if it is never published.
    pub fn claim_early(&self, name: (&Project, &str), key: &Key) -> Result<()> {
        let kind = match self.claim(name, key)? {
            holder if holder == *key => {
                self.names.note_early(key, name);
                return Ok(());
            }
            Key::Sandbox(_) => "sandbox",
            _ => "checkpoint",
        };
        Err(conflict!("the name {} belongs to a {kind}; remove it or choose another name", name.1))
    }

    pub fn drop_claim(&self, key: &Key) -> Result<()> {
        if let Some((project, name)) = self.names.early(key) {
            self.names.release((&project, &name), key)?;
            self.names.forget_early(key);
        }
        Ok(())
    }

    /// Claims the name of every record, for a bucket from before there were claims.
    pub(super) fn claim_all(&self) -> Result<()> {
        let claim = |key: &Key| match self.read(key) {
            Ok(Some(found)) => found.entry.body.name().map_or(Ok(()), |name| self.claim(name, key).map(drop)),
            // One that is damaged is reported whenever it is needed.
            Err(_) if self.session.bucket.get(&object_of(key), MAX_ENTRY).is_ok() => Ok(()),
            other => other.map(drop),
        };
        try_on_threads(REQUESTS, &Vec::from_iter(self.list()?.into_keys()), claim).map(drop)
    }

    /// Replaces the known record. Returns false if another daemon wrote first.
    pub fn write(&self, lock: &KeyGuard<'_, Key>, body: Body, manifests: Manifests) -> Result<bool> {
        let bucket = &self.session.bucket;
        let key = &lock.key;
        let before = self.known(key);
        let last = before.as_ref().map(|known| &*known.entry);
        let entry = Arc::new(self.next_entry(key, last, body, manifests)?);
        let old = last.iter().flat_map(|last| last.manifests.values());
        for released in old.filter(|old| !entry.manifests.values().any(|new| new == *old)) {
            bucket.put(&format!("{RELEASED}/{}/{released}", entry.stamp), Vec::new())?;
        }
        let was_claimed =
            last.is_some_and(|last| last.body.name().is_some()) || self.names.early(key).is_some();
        if let Some(name) = entry.body.name().filter(|_| !was_claimed) {
            self.claim(name, key)?;
        }
        // A write that fails may have been made, and only a pull tells.
        let found =
            self.swap(key, before.as_ref(), entry.clone()).inspect_err(|_| self.note_stale([key.clone()]))?;
        let own = found.filter(|found| found.entry.stamp == entry.stamp);
        Ok(own.map(|own| self.remember(key, Some(own))).is_some())
    }

    /// Gives what the bucket has afterwards.
    fn swap(&self, key: &Key, before: Option<&Known>, entry: Arc<Entry>) -> Result<Option<Known>> {
        let expected = before.map(|known| known.version.as_str());
        match self.session.bucket.swap(&object_of(key), expected, encode(&*entry).into()) {
            Ok(version) => Ok(Some(Known { version, entry })),
            // It may have been this very write, whose answer was lost and whose retry was refused.
            Err(Changed(_) | Missing(_)) => self.read(key),
            Err(error) => Err(error.into()),
        }
    }

    fn next_entry(&self, key: &Key, last: Option<&Entry>, body: Body, manifests: Manifests) -> Result<Entry> {
        let Session { daemon, storage, fleet, .. } = &*self.session;
        let same_state = last.filter(|last| last.manifests == manifests);
        let mut entry = Entry {
            writer: self.writer.clone(),
            stamp: random_name(),
            serial: last.map_or(0, |last| last.serial) + 1,
            owner: body.is_running().then(|| daemon.clone()),
            daemon: same_state
                .filter(|_| !body.is_running())
                .map_or(Some(daemon.clone()), |last| last.daemon.clone()),
            manifests,
            ..Entry::of(body)
        };
        if let Some(last) = same_state.filter(|last| !last.layers.is_empty()) {
            entry.layers = last.layers.clone();
        } else if fleet.is_some() {
            for durable in entry.body.checkpoints() {
                entry.layers.extend(self.uploads.layer_sizes(durable.id)?);
            }
            let was_free = |upload| last.is_some_and(|last| last.layers.contains(&(upload, 0)));
            entry.layers.iter_mut().filter(|(upload, _)| was_free(*upload)).for_each(|(_, len)| *len = 0);
        }
        let Some(id) = key.id().filter(|_| !entry.body.is_removed()) else { return Ok(entry) };
        let lineage = storage.catalog.lineage();
        let mut ancestors = Vec::from_iter(lineage.upwards(&id).skip(1).take(ANCESTORS));
        // A new home may not have heard of them yet.
        if ancestors.is_empty() {
            ancestors.extend(last.iter().flat_map(|last| last.lineage().cloned()));
        }
        entry.origin = (!ancestors.is_empty()).then(|| ancestors.remove(0));
        Ok(Entry { ancestors, head: lineage.place(&id).head, cpu: lineage.cpu_use(&id), ..entry })
    }
}

/// Stores a record as one that is only heard of, or with `None` as no longer that.
pub(crate) fn put_heard(change: &Change<'_>, key: &Key, known: Option<&Known>) -> Result<()> {
    let row = known.map(|known| format!("{}\n{}", known.version, encode(&*known.entry)));
    change.put_document(HEARD, &key.to_string(), row.as_deref())
}

fn object_of(key: &Key) -> String {
    format!("{FOLDER}/{key}")
}
