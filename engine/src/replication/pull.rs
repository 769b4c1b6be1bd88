//! Takes into the catalog what other daemons wrote to the bucket.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use forkling_bucket::Version;
use forkling_snapshot::Checkpoint;
use parking_lot::Mutex;

use super::places::Places;
use crate::cluster::{Body, Cluster, Entry, Known, REQUESTS};
use crate::model::Cause;
use crate::sandbox::{Event, PauseCause, SandboxGuard, Sandboxes, state};
use crate::storage::{Change, CheckpointRecord, Key, SandboxRecord, Survives};
use crate::util::{KeyGuard, on_threads};
use crate::{Error, Project, Result, Settings, State};

pub(super) struct Puller {
    pub cluster: Arc<Cluster>,
    pub sandboxes: Arc<Sandboxes>,
    pub places: Places,
    /// When callers last asked for each record.
    pub pulled_at: Mutex<HashMap<Key, Instant>>,
}

/// A record that another process wrote.
struct Update {
    key: Key,
    before: Option<Known>,
    found: Option<Known>,
    /// In the order of [`Body::checkpoints`].
    checkpoints: Vec<Arc<Checkpoint>>,
}

fn version(known: Option<&Known>) -> Option<&Version> {
    known.map(|known| &known.version)
}

impl Update {
    fn entry(&self) -> Option<&Arc<Entry>> {
        self.found.as_ref().map(|found| &found.entry)
    }

    fn body(&self) -> &Body {
        self.entry().map_or(&Body::Removed, |entry| &entry.body)
    }
}

impl Puller {
    pub fn pull(&self, key: &Key) -> Result<()> {
        self.note_use(key);
        while let Some(update) = self.fetch(key)? {
            if self.apply(&update)? {
                break;
            }
        }
        Ok(())
    }

    pub fn note_use(&self, key: &Key) {
        if self.cluster.session.fleet.is_some() {
            self.pulled_at.lock().insert(key.clone(), Instant::now());
        }
    }

    /// Pulls the records that are known to have changed. One that fails is logged, and is tried again next time.
    pub fn pull_stale(&self) -> Result<()> {
        let records = &self.cluster.records;
        let warn = |key: &Key, error: Error| {
            tracing::warn!("cannot take in the record {key}: {error}");
            records.note_stale([key.clone()]);
        };
        let fetch = |key: &Key| {
            if !self.cluster.session.lease.is_in_touch() {
                records.note_stale([key.clone()]);
                return None;
            }
            self.fetch(key).map_err(|error| warn(key, error)).ok()?
        };
        let stale = records.take_stale();
        let mut updates = Vec::from_iter(on_threads(REQUESTS, &stale, fetch).into_iter().flatten());
        if updates.is_empty() {
            return Ok(());
        }
        // Removals free names, and what descends from another comes after it.
        updates.sort_by_key(|update| update.body().time());
        for update in updates {
            match self.apply(&update) {
                Ok(true) => {}
                Ok(false) => records.note_stale([update.key]),
                Err(error) => warn(&update.key, error),
            }
        }
        self.give_names()
    }

    /// Gives nothing if the bucket has no news.
    fn fetch(&self, key: &Key) -> Result<Option<Update>> {
        let Cluster { records, session, uploads, holds, .. } = &*self.cluster;
        let lock = records.locks.lock(key);
        let before = records.known(key);
        let found = records.read(key)?;
        let is_removed = found.as_ref().is_some_and(|found| found.entry.body.is_removed());
        // A crash can come between a removal in the bucket and that from the catalog.
        let is_left_over = is_removed && !key.is_tag() && !records.local(key)?.is_removed();
        if !is_left_over && version(found.as_ref()) == version(before.as_ref()) {
            return Ok(None);
        }
        if !is_left_over && found.as_ref().is_some_and(|found| records.is_own_write(&found.entry)) {
            records.remember(key, found);
            records.note_changes([key.clone()]);
            return Ok(None);
        }
        drop(lock);

        holds.ensure()?;
        let mut checkpoints = Vec::new();
        if let Some(Known { entry, .. }) = &found {
            // Its owner may have started since this daemon last looked.
            if records.other_owner(entry).is_some_and(|owner| !session.is_alive(&owner)) {
                session.lease.renew()?;
            }
            for durable in entry.body.checkpoints() {
                let manifest = entry.manifests.get(&durable.id.to_string()).map_or("", String::as_str);
                checkpoints.push(uploads.take_in(durable.id, manifest)?);
            }
        }
        Ok(Some(Update { key: key.clone(), before, found, checkpoints }))
    }

    /// The record's lock, unless something newer has been learnt since the update was fetched.
    fn lock_if_current(&self, update: &Update) -> Option<KeyGuard<'_, Key>> {
        let records = &self.cluster.records;
        let lock = records.locks.lock(&update.key);
        (version(records.known(&update.key).as_ref()) == version(update.before.as_ref())).then_some(lock)
    }

    /// Returns false if another update came between, which may have been an older one.
    fn apply(&self, update: &Update) -> Result<bool> {
        let _cause = Cause::daemon(Some(Cause::ELSEWHERE));
        let records = &self.cluster.records;
        let registry = &self.sandboxes.registry;
        if let Key::Sandbox(id) = &update.key
            && let Some(sandbox) = registry.sandbox_by_id(id)
        {
            let Ok(mut guard) = self.sandboxes.lock(&sandbox) else { return Ok(true) };
            let Some(_lock) = self.lock_if_current(update) else { return Ok(false) };
            self.overrule(&mut guard, update)?;
            records.remember(&update.key, update.found.clone());
            return Ok(true);
        }
        let _naming = registry.lock_names();
        let Some(_lock) = self.lock_if_current(update) else { return Ok(false) };
        let local = records.local(&update.key)?;
        // Of two changes to a tag the later one stands. A checkpoint that either side has removed stays so.
        let is_overtaken = records.is_unpublished(&update.key, &local)
            && (local.is_removed() || update.key.is_tag() && local.time() > update.body().time());
        let if_free = |project, name: &Option<String>| {
            name.clone().filter(|name| registry.check_name_is_free(project, name).is_ok())
        };
        match (&update.key, update.body()) {
            (Key::Sandbox(_), Body::Sandbox(theirs)) => {
                let record =
                    SandboxRecord { name: if_free(&theirs.project, &theirs.name), ..as_seen_here(theirs)? };
                self.write(update, |change| change.add_sandbox(&record))?;
                self.place(record.id.as_str(), update);
                registry.add_stopped(record);
            }
            _ if is_overtaken => {}
            (_, Body::Checkpoint(theirs)) if local.is_removed() => {
                let record =
                    CheckpointRecord { name: if_free(&theirs.project, &theirs.name), ..theirs.clone() };
                self.write(update, |change| change.add_kept(&record))?;
                self.place(&record.checkpoint.id.to_string(), update);
                registry.add_durable_checkpoint(record);
            }
            // Of two changes to its annotations, the one that reaches the bucket last stands.
            (Key::Checkpoint(id), Body::Checkpoint(theirs))
                if !records.is_unpublished(&update.key, &local) =>
            {
                if let Some(checkpoint) = registry.checkpoint_by_id(&id.to_string()) {
                    self.sandboxes
                        .configure_checkpoint(&checkpoint, |_| Ok(Settings::clone(&theirs.settings)))?;
                }
            }
            (Key::Checkpoint(id), Body::Removed) => {
                if let Some(checkpoint) = registry.checkpoint_by_id(&id.to_string()) {
                    self.sandboxes.remove_checkpoint(&checkpoint)?;
                }
                self.places.follow(&id.to_string(), None);
            }
            (Key::Sandbox(id), _) => self.places.follow(id, None),
            (Key::Tag(_, tag), Body::Tag { build, assigned_at }) => self.write(update, |change| {
                change.add_build(build)?;
                change.tag(build, std::slice::from_ref(tag), *assigned_at)
            })?,
            (Key::Tag(name, tag), _) => self.write(update, |change| change.untag(name, Some(tag)))?,
            _ => {}
        }
        records.remember(&update.key, update.found.clone());
        Ok(true)
    }

    /// Makes `edit` in the catalog, together with the update's checkpoints.
    fn write(&self, update: &Update, edit: impl FnOnce(&mut Change<'_>) -> Result<()>) -> Result<()> {
        let storage = &self.sandboxes.storage;
        storage.gc.request();
        storage.catalog.write(Survives::PowerCut, |change| {
            for (checkpoint, durable) in update.checkpoints.iter().zip(update.body().checkpoints()) {
                change.add_checkpoint(checkpoint, durable.sealed_at)?;
            }
            edit(change)
        })
    }

    /// Gives a sandbox or checkpoint its place in the tree, and the processor time that it has used.
    fn place(&self, id: &str, update: &Update) {
        self.places.follow(id, update.entry());
        if let Some(cpu) = update.entry().and_then(|entry| entry.cpu.as_ref()) {
            self.sandboxes.storage.catalog.lineage().adopt_cpu_use(id, cpu);
        }
    }

    /// The bucket is right. If the sandbox had got further here, that state is kept as a checkpoint.
    fn overrule(&self, guard: &mut SandboxGuard<'_>, update: &Update) -> Result<()> {
        let sandboxes = &self.sandboxes;
        if guard.sandbox.is_running() {
            sandboxes.pause(guard, PauseCause::Replaced)?;
        }
        let ours = guard.record();
        let id = ours.checkpoint.id;
        let has_moved_on = match update.body() {
            Body::Sandbox(theirs) => theirs.checkpoint.id != id || theirs.state == State::Running,
            _ => true,
        };
        if has_moved_on {
            sandboxes.keep_flushed_disk(guard)?;
        }
        let mut published =
            update.before.iter().chain(&update.found).flat_map(|known| known.entry.body.checkpoints());
        let is_safe = published.any(|durable| durable.id == id)
            || sandboxes.registry.checkpoint_by_id(&id.to_string()).is_some();
        if !is_safe {
            let name = Some(rescued_name(&ours));
            let rescued = CheckpointRecord { name, ..CheckpointRecord::of_sandbox(&ours, ours.checkpoint) };
            sandboxes.storage.catalog.write(Survives::PowerCut, |change| change.add_kept(&rescued))?;
            sandboxes.list_side(rescued);
            tracing::warn!("{}", taken_over(&ours));
        }
        let Body::Sandbox(theirs) = update.body() else { return sandboxes.remove_here(guard) };
        let record = SandboxRecord { name: ours.name, ..as_seen_here(theirs)? };
        self.write(update, |change| change.update_sandbox(&record, None))?;
        self.place(record.id.as_str(), update);
        sandboxes.adopt(guard, record);
        Ok(())
    }

    /// Fails if the pause that gave `record` came too late.
    pub fn check_not_overruled(&self, record: &SandboxRecord) -> Result<()> {
        match self.sandboxes.registry.exact_checkpoint(&record.project, &rescued_name(record)) {
            Some(_) => Err(taken_over(record)),
            None => Ok(()),
        }
    }

    /// Gives out the names that were taken when their records came, or that came later.
    pub fn give_names(&self) -> Result<()> {
        let registry = &self.sandboxes.registry;
        let is_free = |project: &Project, name: &str| registry.check_name_is_free(project, name).is_ok();
        let names = self.cluster.records.names().into_iter();
        for (key, project, name) in names.filter(|(_, project, name)| is_free(project, name)) {
            let _naming = registry.lock_names();
            if !is_free(&project, &name) {
                continue;
            }
            if let Key::Checkpoint(id) = &key
                && let Some(checkpoint) = registry.checkpoint_by_id(&id.to_string())
            {
                self.sandboxes.name_checkpoint(&checkpoint, &name)?;
            } else if let Key::Sandbox(id) = &key
                && let Some(sandbox) = registry.sandbox_by_id(id)
                && let Ok(guard) = self.sandboxes.lock(&sandbox)
            {
                self.sandboxes.name(&guard, name)?;
            }
        }
        Ok(())
    }
}

/// A sandbox that runs elsewhere is shown as running only while that daemon's lease lasts.
pub(super) fn as_seen_here(theirs: &SandboxRecord) -> Result<SandboxRecord> {
    if theirs.state != State::Running {
        return Ok(theirs.clone());
    }
    state::after(theirs, Event::Interrupted(state::LOST.into()))
}

/// Names the checkpoint that keeps what a sandbox did here after another daemon had taken it.
fn rescued_name(ours: &SandboxRecord) -> String {
    format!("rescued-{:.12}", ours.checkpoint.id.to_string())
}

fn taken_over(ours: &SandboxRecord) -> Error {
    conflict!(
        "another daemon has taken sandbox {}; the state that it had here is kept as the checkpoint {}",
        ours.label(),
        rescued_name(ours)
    )
}
