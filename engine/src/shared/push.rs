//! Writes this daemon's changes to the bucket. No record is written but in place of the one last seen.

use std::collections::BTreeMap;
use std::sync::Arc;

use forkling_bucket::Error::Changed;
use forkling_snapshot::Checkpoint;

use super::entry::{Body, Entry, MAX_ENTRY, VERSION, encode};
use super::objects::Id;
use super::turns::Held;
use super::{Key, Known, REQUESTS, Shared, collect, random_name};
use crate::catalog::{Record, Survives};
use crate::engine::Core;
use crate::fork::on_threads;
use crate::{Error, Result, SandboxId, State};

const ATTEMPTS: usize = 8;

/// Keeps a record as it is until the catalog has caught up with it, or the attempt has failed.
pub(crate) struct Claim<'a>(&'a Shared, Held<'a, Key>);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.note_changes([self.1.key.clone()]);
    }
}

impl Shared {
    pub(super) fn read(&self, key: &Key) -> Result<Option<Known>> {
        let Some((bytes, version)) = self.bucket.get(&key.object(), MAX_ENTRY)? else { return Ok(None) };
        Ok(Some(Known { version, entry: Entry::decode(&bytes, &key.to_string())?.into() }))
    }

    /// Whether the bucket should be told of `body`.
    pub(super) fn is_news(&self, key: &Key, body: &Body) -> bool {
        let Some(Known { entry, .. }) = self.known(key) else { return !body.is_removed() };
        let is_closed = self.other_owner(&entry).is_some() || entry.body.is_removed() && !key.is_tag();
        !is_closed && encode(body) != encode(&entry.body)
    }
}

impl Core {
    /// What the catalog says.
    pub(super) fn local(&self, shared: &Shared, key: &Key) -> Result<Body> {
        // Two daemons can give out one name at the same moment. Each then goes without the other's.
        let name = |here: Option<String>| here.or_else(|| shared.known(key)?.entry.body.name().cloned());
        let body = match key {
            Key::Sandbox(id) => self.catalog.sandbox(id)?.map(|mut record| {
                record.name = name(record.name);
                Body::Sandbox(record)
            }),
            Key::Checkpoint(id) => self.catalog.one_kept(*id)?.map(|mut kept| {
                kept.name = name(kept.name);
                Body::Checkpoint(kept)
            }),
            Key::Tag(name, tag) => {
                let Some(build) = self.catalog.build(name, tag)? else { return Ok(Body::Removed) };
                let assigned = self.catalog.tags(&build)?.into_iter().find(|(found, _)| found == tag);
                assigned.map(|(_, assigned_at)| Body::Tag { build: build.into(), assigned_at })
            }
        };
        Ok(body.unwrap_or(Body::Removed))
    }

    /// Notes what the bucket has. The caller has the record's turn.
    pub(super) fn remember(&self, shared: &Shared, key: &Key, found: Option<Known>) {
        let row = found.as_ref().map(|known| (known.version.as_str(), encode(&*known.entry)));
        // Without the row, the next daemon takes the record for another's, and goes by it.
        let stored = self.catalog.write(Survives::Crash, |change| change.put_record(key, row));
        stored.unwrap_or_else(|error| tracing::warn!("cannot note the record {key}: {error}"));
        match found {
            Some(found) => shared.known.lock().insert(key.clone(), found),
            None => shared.known.lock().remove(key),
        };
    }

    /// Returns false if another daemon wrote first.
    fn write(
        &self,
        shared: &Shared,
        held: &Held<'_, Key>,
        body: Body,
        manifests: BTreeMap<String, String>,
    ) -> Result<bool> {
        let (key, before, stamp) = (&held.key, shared.known(&held.key), random_name());
        let old = before.iter().flat_map(|known| known.entry.manifests.values());
        for released in old.filter(|old| !manifests.values().any(|new| new == *old)) {
            shared.bucket.put(&format!("{}/{stamp}/{released}", collect::RELEASED), Vec::new())?;
        }
        let place = match key {
            Key::Sandbox(id) => self.catalog.lineage().place(id),
            Key::Checkpoint(id) => self.catalog.lineage().place(&id.to_string()),
            Key::Tag(..) => Default::default(),
        };
        let is_running = matches!(&body, Body::Sandbox(record) if record.state == State::Running);
        let entry = Arc::new(Entry {
            version: VERSION,
            writer: shared.writer.clone(),
            stamp,
            owner: is_running.then(|| shared.daemon.clone()),
            origin: place.origin,
            head: place.head,
            manifests,
            body,
        });
        let expected = before.as_ref().map(|known| known.version.as_str());
        let written = match shared.bucket.swap(&key.object(), expected, encode(&*entry).into()) {
            Ok(version) => Some(Known { version, entry }),
            // It may have been this very write, whose answer was lost and whose retry was refused.
            Err(Changed(_) | forkling_bucket::Error::Missing(_)) => {
                shared.read(key)?.filter(|found| found.entry.stamp == entry.stamp)
            }
            Err(error) => return Err(error.into()),
        };
        Ok(written.map(|written| self.remember(shared, key, Some(written))).is_some())
    }

    fn push(&self, shared: &Shared, key: &Key) -> Result<()> {
        for _ in 0..ATTEMPTS {
            let body = self.local(shared, key)?;
            if shared.is_news(key, &body) {
                let load =
                    |id| Some(self.store.load(id)).filter(|loaded| loaded.is_ok() || self.catalog.has(id));
                let loaded = body.checkpoints().into_iter().filter_map(|durable| load(durable.id));
                let loaded: Vec<Arc<Checkpoint>> = loaded.collect::<Result<_, _>>()?;
                self.hold(shared)?;
                loaded.iter().try_for_each(|checkpoint| self.upload(shared, checkpoint))?;
                self.hold(shared)?;
            }
            let held = shared.turns.take(key);
            let body = self.local(shared, key)?;
            if !shared.is_news(key, &body) {
                return Ok(());
            }
            let manifest =
                |id| Some((format!("{id}"), Id::Manifest(id).key(shared.objects.get(Id::Manifest(id))?)));
            // It may have moved on to another checkpoint during the upload.
            let Some(manifests) = body.checkpoints().iter().map(|durable| manifest(durable.id)).collect()
            else {
                continue;
            };
            if self.write(shared, &held, body, manifests)? {
                return Ok(());
            }
            drop(held);
            self.pull(shared, key)?;
        }
        Err(Error::conflict(format!("the record {key} keeps changing")))
    }

    /// Returns once the bucket has the present state of all that `wanted` picks.
    pub(crate) fn publish(&self, wanted: impl Fn(&Key) -> bool) -> Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        let changed: Vec<_> = shared
            .changed
            .lock()
            .iter()
            .filter(|(key, _)| wanted(key))
            .map(|(key, count)| (key.clone(), *count))
            .collect();
        let failure = std::sync::OnceLock::<Error>::new();
        on_threads(REQUESTS / 2, &changed, |(key, count)| {
            // Each further one would only wait out its own retries.
            if failure.get().is_some() && !shared.is_in_touch() {
                return;
            }
            let outcome = self.push(shared, key);
            let mut changed = shared.changed.lock();
            match outcome {
                Ok(()) if changed.get(key) == Some(count) => _ = changed.remove(key),
                Ok(()) => {}
                Err(error) => _ = failure.set(error),
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// The same for a caller that is waiting to hear of `what`, which has been done on this machine.
    pub(crate) fn acknowledge(
        &self,
        what: impl std::fmt::Display,
        wanted: impl Fn(&Key) -> bool,
    ) -> Result<()> {
        self.publish(wanted).map_err(|error| {
            error.during(format_args!(
                "{what} on this machine, but not yet in the bucket; the daemon keeps trying"
            ))
        })
    }

    /// Writes a sandbox's next state, or its removal, to the bucket before it is carried out here, so that of
    /// two daemons only one does. The caller has the sandbox's turn.
    pub(crate) fn claim(&self, id: &SandboxId, next: Option<&Record>) -> Result<Option<Claim<'_>>> {
        let Some(shared) = &self.shared else { return Ok(None) };
        let claim = Claim(shared, shared.turns.take(&Key::Sandbox(id.to_string())));
        let Some(Known { entry, .. }) = shared.known(&claim.1.key) else { return Ok(Some(claim)) };
        let Body::Sandbox(last) = &entry.body else {
            return if next.is_none() { Ok(Some(claim)) } else { Err(Error::no_sandbox(id.as_str())) };
        };
        // The lease is looked at after the record was. An owner that comes back changes the record before it runs.
        shared.other_owner(&entry).map(|_| shared.lease.renew()).transpose()?;
        self.check_not_elsewhere(last)?;
        let (body, manifests) = match next {
            Some(next) => {
                // It must not be called paused at a checkpoint that it has left behind.
                let (state, reason) = if next.state == State::Running {
                    (next.state, None)
                } else {
                    (last.state, last.reason.clone())
                };
                let record = Record { state, reason, settings: next.settings.clone(), ..last.clone() };
                (Body::Sandbox(record), entry.manifests.clone())
            }
            None => (Body::Removed, BTreeMap::new()),
        };
        match self.write(shared, &claim.1, body, manifests)? {
            true => Ok(Some(claim)),
            false => Err(Error::conflict(format!("another daemon has just taken sandbox {}", last.label()))),
        }
    }

    /// The same for a sandbox that is about to start.
    pub(crate) fn claim_to_run(&self, record: &Record) -> Result<Option<Claim<'_>>> {
        self.admit()?;
        self.claim(&record.id, Some(record))
    }

    pub(crate) fn check_not_elsewhere(&self, record: &Record) -> Result<()> {
        self.shared.as_ref().and_then(|shared| shared.running_on(record.id.as_str())).map_or(
            Ok(()),
            |owner| {
                Err(Error::conflict(format!(
                    "sandbox {} is running on the daemon {owner}; pause it there first",
                    record.label()
                )))
            },
        )
    }

    /// With every sandbox paused: stores working sets, uploads what is left, and lets go of the lease and of
    /// all that is held.
    pub(crate) fn leave(&self) -> Result<()> {
        self.publish(|_| true)?;
        self.store
            .store_working_sets()
            .unwrap_or_else(|error| tracing::warn!("cannot store a working set: {error}"));
        let Some(shared) = &self.shared else { return Ok(()) };
        shared.stop_chores();
        // Both run out by themselves too.
        let _ = self.drop_holds(shared).and_then(|()| shared.lease.give_up());
        Ok(())
    }
}
