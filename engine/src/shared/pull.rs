//! Takes into the catalog what other daemons wrote to the bucket.

use std::collections::HashMap;
use std::sync::Arc;

use forkling_bucket::Version;
use forkling_snapshot::{Checkpoint, CheckpointId};

use super::entry::{Body, Entry, FOLDER};
use super::turns::Held;
use super::{Key, Known, REQUESTS, Shared};
use crate::catalog::{Change, Kept, Record, Survives};
use crate::engine::Core;
use crate::fork::on_threads;
use crate::lifecycle::Cause;
use crate::lookup::Named;
use crate::sandbox::{Sandbox, Turn};
use crate::{Error, PauseOptions, Result, SandboxId, State, recovery};

/// Starts the name of a checkpoint that keeps what a sandbox did here after another daemon had taken it.
const RESCUED: &str = "rescued-";

/// A record that another process wrote.
struct News {
    key: Key,
    before: Option<Known>,
    found: Option<Known>,
    /// In the order of [`Body::checkpoints`].
    checkpoints: Vec<Arc<Checkpoint>>,
}

fn version(known: Option<&Known>) -> Option<&Version> {
    known.map(|known| &known.version)
}

impl News {
    fn entry(&self) -> Option<&Entry> {
        self.found.as_ref().map(|found| &*found.entry)
    }

    fn body(&self) -> &Body {
        self.entry().map_or(&Body::Removed, |entry| &entry.body)
    }

    /// The record's turn, unless something newer has been learnt meanwhile.
    fn turn<'a>(&self, shared: &'a Shared) -> Option<Held<'a, Key>> {
        let held = shared.turns.take(&self.key);
        (version(shared.known(&self.key).as_ref()) == version(self.before.as_ref())).then_some(held)
    }
}

impl Core {
    /// Brings what `reference` stands for up to date, without asking the bucket what it cannot know better.
    pub(crate) fn catch_up_on(&self, reference: &str) -> Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        let key = match self.find_here(reference) {
            Ok(Named::Sandbox(sandbox)) if sandbox.is_running() => return Ok(()),
            Ok(found @ Named::Sandbox(_)) => Key::Sandbox(found.id()),
            Ok(Named::Checkpoint(entry)) if entry.kept.name.as_deref() != Some(reference) => return Ok(()),
            Ok(Named::Checkpoint(entry)) => Key::Checkpoint(entry.kept.checkpoint.id),
            Err(_) if SandboxId::is_one(reference) => Key::Sandbox(reference.to_owned()),
            Err(_) => return self.pull_all(),
        };
        self.pull(shared, &key)?;
        self.find_here(reference).map_or_else(|_| self.pull_all(), |_| Ok(()))
    }

    pub(crate) fn catch_up_on_template(&self, name: &str, tag: &str) -> Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        self.pull(shared, &Key::Tag(name.to_owned(), tag.to_owned()))?;
        self.catalog.build(name, tag)?.map_or_else(|| self.pull_all(), |_| Ok(()))
    }

    pub(super) fn pull(&self, shared: &Shared, key: &Key) -> Result<()> {
        self.news(shared, key)?.map_or(Ok(()), |news| self.apply(shared, &news))
    }

    /// A record that cannot be read is logged, and does not keep the others from being.
    pub(crate) fn pull_all(&self) -> Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        let listed = shared.bucket.list(FOLDER)?.into_iter();
        let mut listed: HashMap<_, _> =
            listed.filter_map(|found| Some((Key::parse(&found.name)?, found.version))).collect();
        let mut stale = Vec::new();
        for (key, known) in &*shared.known.lock() {
            stale.extend((listed.remove(key).as_ref() != Some(&known.version)).then(|| key.clone()));
        }
        stale.extend(listed.into_keys());
        let warn = |key: &Key, error: Error| tracing::warn!("cannot take in the record {key}: {error}");
        let read = |key: &Key| {
            shared
                .is_in_touch()
                .then(|| self.news(shared, key).map_err(|error| warn(key, error)).ok())
                .flatten()
                .flatten()
        };
        let mut all = Vec::from_iter(on_threads(REQUESTS, &stale, read).into_iter().flatten());
        // Removals free names, and what descends from another comes after it.
        all.sort_by_key(|news| news.body().time());
        all.iter().for_each(|news| self.apply(shared, news).unwrap_or_else(|error| warn(&news.key, error)));
        self.give_names(shared)
    }

    fn news(&self, shared: &Shared, key: &Key) -> Result<Option<News>> {
        let held = shared.turns.take(key);
        let (before, found) = (shared.known(key), shared.read(key)?);
        let is_removed = found.as_ref().is_some_and(|found| found.entry.body.is_removed());
        // A crash can come between a removal in the bucket and that from the catalog.
        let is_left_over = is_removed && !key.is_tag() && !self.local(shared, key)?.is_removed();
        if !is_left_over && version(found.as_ref()) == version(before.as_ref()) {
            return Ok(None);
        }
        if !is_left_over && found.as_ref().is_some_and(|found| found.entry.writer == shared.writer) {
            self.remember(shared, key, found);
            shared.note_changes([key.clone()]);
            return Ok(None);
        }
        drop(held);
        self.hold(shared)?;
        let mut checkpoints = Vec::new();
        if let Some(Known { entry, .. }) = &found {
            // It may have started since this daemon last looked.
            shared
                .other_owner(entry)
                .filter(|owner| !shared.lease.is_alive(owner))
                .map(|_| shared.lease.renew())
                .transpose()?;
            for id in entry.body.checkpoints().into_iter().map(|durable| durable.id) {
                let manifest = entry.manifests.get(&id.to_string()).map_or("", String::as_str);
                checkpoints.push(self.take_in(shared, id, manifest)?);
            }
        }
        Ok(Some(News { key: key.clone(), before, found, checkpoints }))
    }

    fn apply(&self, shared: &Shared, news: &News) -> Result<()> {
        let existing = |id: &str| self.sandboxes.read().by_id(id);
        if let Key::Sandbox(id) = &news.key
            && let Some(sandbox) = existing(id)
        {
            let Ok(mut turn) = self.turn(&sandbox) else { return Ok(()) };
            let Some(_held) = news.turn(shared) else { return Ok(()) };
            self.overrule(&mut turn, news)?;
            self.remember(shared, &news.key, news.found.clone());
            return Ok(());
        }
        let _naming = self.naming.lock();
        let Some(_held) = news.turn(shared) else { return Ok(()) };
        let local = self.local(shared, &news.key)?;
        // Of two changes to a tag the later one stands. A checkpoint that either side has removed stays so.
        let is_overtaken = shared.is_news(&news.key, &local)
            && (local.is_removed() || news.key.is_tag() && local.time() > news.body().time());
        let free = |name: &Option<String>| name.clone().filter(|name| self.check_name_is_free(name).is_ok());
        match (&news.key, news.body()) {
            (Key::Sandbox(_), Body::Sandbox(theirs)) => {
                let record = Record { name: free(&theirs.name), ..as_seen_here(theirs) };
                self.adopt(news, record.id.as_str(), |change| change.add_sandbox(&record))?;
                self.alarms.set(record.id.as_str(), record.due_ms());
                self.sandboxes.write().insert(
                    record.id.to_string(),
                    record.name.clone(),
                    Sandbox::new(record),
                );
            }
            _ if is_overtaken => {}
            (_, Body::Checkpoint(theirs)) if local.is_removed() => {
                let kept = Kept { name: free(&theirs.name), ..theirs.clone() };
                self.adopt(news, &kept.checkpoint.id.to_string(), |change| change.add_kept(&kept))?;
                self.list_kept(kept);
            }
            (Key::Checkpoint(id), Body::Removed) => {
                let entry = self.checkpoints.read().by_id(&id.to_string());
                entry.map(|entry| self.remove_checkpoint(&entry)).transpose()?;
            }
            (Key::Tag(_, tag), Body::Tag { build, assigned_at }) => self.write_news(news, |change| {
                change.add_build(build)?;
                change.tag(build, std::slice::from_ref(tag), *assigned_at)
            })?,
            (Key::Tag(name, tag), _) => self.write_news(news, |change| change.untag(name, Some(tag)))?,
            _ => {}
        }
        self.remember(shared, &news.key, news.found.clone());
        Ok(())
    }

    fn write_news(
        &self,
        news: &News,
        edit: impl FnOnce(&mut Change<'_>) -> rusqlite::Result<()>,
    ) -> Result<()> {
        self.collect.request();
        self.catalog.write(Survives::PowerCut, |change| {
            for (checkpoint, durable) in news.checkpoints.iter().zip(news.body().checkpoints()) {
                change.add_checkpoint(checkpoint, durable.sealed_at)?;
            }
            edit(change)
        })
    }

    /// The same for a sandbox or checkpoint that is new here.
    fn adopt(
        &self,
        news: &News,
        id: &str,
        edit: impl FnOnce(&mut Change<'_>) -> rusqlite::Result<()>,
    ) -> Result<()> {
        self.write_news(news, edit)?;
        self.catalog.lineage().add_under(id, news.entry().and_then(|entry| entry.origin.as_deref()));
        self.follow_head(id, news);
        Ok(())
    }

    fn follow_head(&self, id: &str, news: &News) {
        news.entry()
            .and_then(|entry| entry.head.as_ref())
            .inspect(|head| self.catalog.lineage().move_head(id, head));
    }

    /// The bucket is right. If the sandbox had got further here, that state is kept as a checkpoint.
    fn overrule(&self, turn: &mut Turn<'_>, news: &News) -> Result<()> {
        if turn.sandbox.is_running() {
            self.pause_in(turn, PauseOptions::default(), Cause::Replaced)?;
        }
        let ours = turn.status().record;
        let has_moved_on = match news.body() {
            Body::Sandbox(theirs) => {
                theirs.checkpoint.id != ours.checkpoint.id || theirs.state == State::Running
            }
            _ => true,
        };
        if has_moved_on {
            recovery::keep_flushed_disk(self, &ours)?;
        }
        let (id, published) = (ours.checkpoint.id, news.before.iter().chain(&news.found));
        let is_safe =
            published.flat_map(|known| known.entry.body.checkpoints()).any(|durable| durable.id == id)
                || self.checkpoints.read().by_id(&id.to_string()).is_some();
        if !is_safe {
            let kept = Kept { name: Some(rescued_name(id)), ..Kept::of_record(&ours, ours.checkpoint) };
            self.catalog.write(Survives::PowerCut, |change| change.add_kept(&kept))?;
            self.catalog.lineage().add(&id.to_string(), Some(ours.id.as_str()));
            self.list_kept(kept);
            tracing::warn!("{}", taken_over(&ours));
        }
        let Body::Sandbox(theirs) = news.body() else { return self.remove_here(turn) };
        let record = Record { name: ours.name, ..as_seen_here(theirs) };
        self.write_news(news, |change| change.update_sandbox(&record, None))?;
        self.follow_head(record.id.as_str(), news);
        turn.supersede_checkpoints();
        self.set(turn, record, None);
        Ok(())
    }

    /// Fails if the pause that gave `record` came too late.
    pub(crate) fn check_not_overruled(&self, record: &Record) -> Result<()> {
        let rescued = self.checkpoints.read().exactly(&rescued_name(record.checkpoint.id));
        rescued.map_or(Ok(()), |_| Err(taken_over(record)))
    }

    /// Gives out the names that were taken when their records came, or that came later.
    fn give_names(&self, shared: &Shared) -> Result<()> {
        let mut named = Vec::new();
        for (key, known) in &*shared.known.lock() {
            named.extend(known.entry.body.name().map(|name| (key.clone(), name.clone())));
        }
        for (key, name) in named.into_iter().filter(|(_, name)| self.check_name_is_free(name).is_ok()) {
            let _naming = self.naming.lock();
            let found = match &key {
                Key::Sandbox(id) => self.sandboxes.read().by_id(id).map(Named::Sandbox),
                Key::Checkpoint(id) => self.checkpoints.read().by_id(&id.to_string()).map(Named::Checkpoint),
                Key::Tag(..) => None,
            };
            match found.filter(|_| self.check_name_is_free(&name).is_ok()) {
                Some(Named::Checkpoint(entry)) => drop(self.name_checkpoint(&entry, &name)?),
                Some(Named::Sandbox(sandbox)) => {
                    let Ok(turn) = self.turn(&sandbox) else { continue };
                    let record = Record { name: Some(name), ..turn.status().record };
                    self.catalog.write(Survives::Crash, |change| change.name_sandbox(&record))?;
                    self.sandboxes.write().insert(
                        record.id.to_string(),
                        record.name.clone(),
                        sandbox.clone(),
                    );
                    turn.set(record, turn.status().guest);
                }
                None => {}
            }
        }
        Ok(())
    }
}

/// A sandbox that runs elsewhere is shown as running only while that daemon's lease lasts.
fn as_seen_here(theirs: &Record) -> Record {
    match theirs.state {
        State::Running => {
            let reason = Some("the daemon that ran it died, or lost touch with the bucket".to_owned());
            Record { state: State::Interrupted, reason, ..theirs.clone() }
        }
        _ => theirs.clone(),
    }
}

fn rescued_name(id: CheckpointId) -> String {
    format!("{RESCUED}{:.12}", id.to_string())
}

fn taken_over(ours: &Record) -> Error {
    Error::conflict(format!(
        "another daemon has taken sandbox {}; the state that it had here is kept as the checkpoint {}",
        ours.label(),
        rescued_name(ours.checkpoint.id)
    ))
}
