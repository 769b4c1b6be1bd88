//! When pushes and pulls happen for a caller: before a look-up, and after a change that it waits for.

use std::fmt::Display;
use std::sync::Arc;

use forkling_snapshot::Checkpoint;

use super::background::Active;
use super::follow::Follower;
use super::places::Places;
use super::pull::{Puller, as_seen_here};
use super::push::push_changes;
use crate::cluster::{Batch, Body, Cluster, Entry, Question, Seed};
use crate::sandbox::{Named, Sandbox, Sandboxes, UserCheckpoint, untagged};
use crate::storage::{Key, SandboxRecord};
use crate::{CheckpointInfo, Project, Result, SandboxInfo};

/// A sandbox or checkpoint whose state can be read here, for as long as this lives.
pub(crate) struct Readable {
    pub named: Named,
    _pin: Option<Arc<Checkpoint>>,
}

#[derive(Clone)]
pub(crate) struct Replicator {
    sandboxes: Arc<Sandboxes>,
    /// `None` without a bucket.
    active: Option<Arc<Active>>,
}

impl Replicator {
    pub fn new(sandboxes: &Arc<Sandboxes>) -> Result<Self> {
        let follower = sandboxes.ownership.cluster.clone().map(|cluster| {
            let places = Places::new(sandboxes.storage.catalog.clone());
            Follower::new(Puller {
                cluster,
                sandboxes: sandboxes.clone(),
                places,
                pulled_at: Default::default(),
            })
        });
        Ok(Self { sandboxes: sandboxes.clone(), active: follower.transpose()?.map(Active::new) })
    }

    /// Starts the background threads.
    pub fn start(&self) -> Result<()> {
        self.active.as_ref().map_or(Ok(()), Active::start)
    }

    pub fn stop(&self) {
        self.active.iter().for_each(|active| active.stop());
    }

    /// Ends this daemon's part in the bucket, once all is pushed.
    pub fn leave(&self) {
        self.stop();
        let Some(active) = &self.active else { return };
        let Cluster { session, holds, records, .. } = active.cluster();
        // Without it, the next daemon reads a little more of the feed.
        let _ = active.follower.save_place();
        // Both run out by themselves too, and the others then sweep.
        let _ = records.feed.announce().and_then(|()| holds.release()).and_then(|()| session.lease.give_up());
    }

    fn with_bucket<T: Default>(&self, work: impl FnOnce(&Follower) -> Result<T>) -> Result<T> {
        self.active.as_ref().map_or_else(|| Ok(T::default()), |active| work(&active.follower))
    }

    /// Brings the sandbox or checkpoint with exactly this id or name up to date.
    pub fn pull_exactly(&self, project: &Project, reference: &str) -> Result<()> {
        self.with_bucket(|follower| follower.pull_exactly(project, reference))
    }

    /// The same for what a user typed, which may be the start of an id.
    fn pull(&self, project: &Project, reference: &str) -> Result<()> {
        self.with_bucket(|follower| follower.pull_any(project, reference))
    }

    pub fn pull_key(&self, key: &Key) -> Result<()> {
        self.with_bucket(|follower| follower.puller.pull(key))
    }

    /// What the bucket has now, unless that is a removal. The catalog stays as it is.
    pub fn look(&self, key: &Key) -> Result<Option<Arc<Entry>>> {
        self.with_bucket(|follower| follower.look(key))
    }

    /// The first key that `reference` may stand for, as an id or a name, and for which `is_it` is true.
    pub fn first_key(
        &self,
        project: &Project,
        reference: &str,
        is_it: impl FnMut(&Key) -> Result<bool>,
    ) -> Result<Option<Key>> {
        self.with_bucket(|follower| follower.first_key(project, reference, is_it))
    }

    /// The keys of what the catalog lacks, and has an id that starts with `prefix`.
    pub fn heard_from(&self, project: &Project, prefix: &str) -> Result<Vec<Key>> {
        self.with_bucket(|follower| follower.heard_from(project, prefix))
    }

    /// The peer that has made `key`, if the bucket does not have it yet.
    pub fn maker_of(&self, project: Option<&Project>, key: &Key) -> Option<String> {
        self.active.as_ref()?.follower.ask_peers_for(project, key, false)
    }

    /// The project's sandboxes that the bucket has and the catalog lacks.
    pub fn heard_sandboxes(&self, project: &Project) -> Vec<SandboxInfo> {
        let describe = |cluster: &Cluster, entry: &Entry| match &entry.body {
            Body::Sandbox(record) => Some(cluster.annotate(as_seen_here(record).ok()?.info(), entry)),
            _ => None,
        };
        self.heard(project, describe)
    }

    /// The same for checkpoints.
    pub fn heard_checkpoints(&self, project: &Project) -> Vec<CheckpointInfo> {
        self.heard(project, |_, entry| match &entry.body {
            Body::Checkpoint(record) => Some(CheckpointInfo { in_bucket: true, ..record.info(true) }),
            _ => None,
        })
    }

    fn heard<T>(&self, project: &Project, describe: impl Fn(&Cluster, &Entry) -> Option<T>) -> Vec<T> {
        let Some(cluster) = &self.sandboxes.ownership.cluster else { return Vec::new() };
        let own =
            cluster.records.heard("", |_, entry| (entry.body.project()? == *project).then(|| entry.clone()));
        own.iter().filter_map(|entry| describe(cluster, entry)).collect()
    }

    /// Pulls a sandbox, and finds it by what a user typed. Refuses one that another daemon is running.
    pub fn find_sandbox(&self, project: &Project, reference: &str) -> Result<Arc<Sandbox>> {
        self.pull(project, reference)?;
        let sandbox = self.sandboxes.registry.find_sandbox(project, reference)?;
        self.sandboxes.ownership.check_not_elsewhere(&sandbox.record())?;
        Ok(sandbox)
    }

    /// While the store fails, this gives what was last known.
    pub fn find_to_show(&self, project: &Project, reference: &str) -> Result<Arc<Sandbox>> {
        let is_in_touch = self.sandboxes.ownership.check_in_touch().is_ok();
        let pulled = if is_in_touch { self.pull(project, reference) } else { Ok(()) };
        self.sandboxes.registry.find_sandbox(project, reference).or_else(|error| pulled.and(Err(error)))
    }

    pub fn find_checkpoint(&self, project: &Project, reference: &str) -> Result<Arc<UserCheckpoint>> {
        self.pull(project, untagged(reference))?;
        self.sandboxes.registry.find_checkpoint(project, reference)
    }

    /// A look-up by id does not ask the bucket, since only a checkpoint's annotations can change.
    pub fn pull_annotations(&self, checkpoint: &UserCheckpoint) -> Result<()> {
        self.pull_key(&Key::Checkpoint(checkpoint.record().checkpoint.id))
    }

    /// A sandbox or a checkpoint. Refuses a sandbox that another daemon is running.
    pub fn find(&self, project: &Project, reference: &str) -> Result<Named> {
        let found = self.find_anywhere(project, reference)?;
        if let Named::Sandbox(sandbox) = &found {
            self.sandboxes.ownership.check_not_elsewhere(&sandbox.record())?;
        }
        Ok(found)
    }

    /// The same, wherever it runs.
    pub fn find_anywhere(&self, project: &Project, reference: &str) -> Result<Named> {
        self.pull(project, untagged(reference))?;
        self.sandboxes.registry.find(project, reference)
    }

    /// The same. Of a sandbox that a peer runs, it gives a checkpoint that no listing shows.
    pub fn find_to_read(&self, project: &Project, reference: &str) -> Result<Readable> {
        let named = self.find_anywhere(project, reference)?;
        let Named::Sandbox(sandbox) = &named else { return Ok(Readable { named, _pin: None }) };
        let ownership = &self.sandboxes.ownership;
        let Some((fleet, owner)) = ownership.fleet().zip(ownership.running_on(&sandbox.record().id)) else {
            return ownership.check_not_elsewhere(&sandbox.record()).map(|()| Readable { named, _pin: None });
        };
        let seed: Seed = fleet.ask(&owner, &Question::Seed { project: project.clone(), id: named.id() })?;
        let pin = Some(self.take_in_seed(&seed)?);
        Ok(Readable { named: Named::Checkpoint(UserCheckpoint::unlisted(seed.record)), _pin: pin })
    }

    /// The seed's checkpoint, whose layers are read from the bucket as they are needed.
    pub fn take_in_seed(&self, seed: &Seed) -> Result<Arc<Checkpoint>> {
        let cluster = self.active.as_ref().ok_or_else(|| failed!("this daemon has no store"))?.cluster();
        cluster.admit()?;
        self.sandboxes.storage.gc.request();
        cluster.uploads.take_in(seed.record.checkpoint.id, &seed.manifest)
    }

    /// A build's id can stand for `tag`, and then only the feed leads to its record.
    pub fn pull_template(&self, name: &str, tag: &str) -> Result<()> {
        self.pull_tag(name, tag)?;
        if self.sandboxes.storage.catalog.build(name, tag)?.is_none() {
            self.refresh(Some(&Project::split(name).0))?;
        }
        Ok(())
    }

    pub fn pull_tag(&self, name: &str, tag: &str) -> Result<()> {
        self.pull_key(&Key::Tag(name.to_owned(), tag.to_owned()))
    }

    /// Hears of what other daemons have done in the project, or in all.
    pub fn refresh(&self, project: Option<&Project>) -> Result<()> {
        self.with_bucket(|follower| follower.refresh(project))
    }

    /// The same before something of the project's is removed, so it fails unless every daemon answers.
    pub fn refresh_from_all(&self, project: &Project) -> Result<()> {
        self.with_bucket(|follower| {
            let Some(fleet) = &follower.puller.cluster.session.fleet else { return follower.follow() };
            follower.hear_batches(fleet.ask_every(&Question::News { project: Some(project.clone()) })?)?;
            follower.follow()
        })
    }

    pub fn note_use(&self, key: &Key) {
        self.active.iter().for_each(|active| active.follower.puller.note_use(key));
    }

    pub fn push_all(&self) -> Result<()> {
        self.with_bucket(|follower| {
            push_changes(&follower.puller, |_| true).and_then(|()| announce(follower))
        })
    }

    /// Pushes what `is_wanted` picks, for a caller that is waiting to hear that `what` is done.
    pub fn push(&self, what: impl Display, is_wanted: impl Fn(&Key) -> bool) -> Result<()> {
        self.with_bucket(|follower| push_changes(&follower.puller, is_wanted)).map_err(|error| {
            error.during(format_args!(
                "{what} on this machine, but not yet in the bucket; the daemon keeps trying"
            ))
        })?;
        self.announce_unless_asked();
        Ok(())
    }

    /// Lets other daemons list what a caller is about to be told of. Peers ask for that instead.
    pub fn announce_unless_asked(&self) {
        if self.sandboxes.ownership.fleet().is_none() {
            // The announcer tries again.
            let _ = self.with_bucket(announce);
        }
    }

    /// Publishes what a listing of the project would show. Gives what the feed does not have yet.
    pub fn news(&self, project: Option<&Project>) -> Result<Batch> {
        self.sandboxes.save_checkpoints()?;
        self.with_bucket(|Follower { puller, .. }| {
            let records = &puller.cluster.records;
            let is_news = |key: &Key| {
                records.local(key).is_ok_and(|body| {
                    body.project().zip(project).is_none_or(|(own, wanted)| own == *wanted)
                        && records.has_news(key, &body)
                })
            };
            // One upload that fails must not hide the rest.
            push_changes(puller, is_news)
                .unwrap_or_else(|error| tracing::debug!("not all is published: {error}"));
            Ok(records.feed.unannounced())
        })
    }

    /// Fails if the pause that gave `record` came after another daemon had taken the sandbox.
    pub fn check_not_overruled(&self, record: &SandboxRecord) -> Result<()> {
        self.with_bucket(|follower| follower.puller.check_not_overruled(record))
    }
}

fn announce(follower: &Follower) -> Result<()> {
    follower.puller.cluster.records.feed.announce()
}
