//! When pushes and pulls happen: before a look-up, for a caller who waits, and in the background.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use super::pull::Puller;
use super::push::push_changes;
use crate::cluster::Cluster;
use crate::sandbox::{Named, Sandbox, Sandboxes, UserCheckpoint, untagged};
use crate::storage::{Key, SandboxRecord};
use crate::util::BackgroundTask;
use crate::{Error, Project, Result};

/// Lets a guest that has just started answer first.
const PUBLISH_DELAY: Duration = Duration::from_millis(20);
const LONGEST_ROUND: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct Replicator {
    sandboxes: Arc<Sandboxes>,
    /// `None` without a bucket.
    active: Option<Arc<Active>>,
}

struct Active {
    puller: Puller,
    lease_renewal: BackgroundTask,
    lapse_check: BackgroundTask,
    regular_round: BackgroundTask,
}

impl Replicator {
    pub fn new(sandboxes: &Arc<Sandboxes>) -> Self {
        let active = sandboxes.ownership.cluster.clone().map(|cluster| Active {
            puller: Puller { cluster, sandboxes: sandboxes.clone() },
            lease_renewal: BackgroundTask::default(),
            lapse_check: BackgroundTask::default(),
            regular_round: BackgroundTask::default(),
        });
        Self { sandboxes: sandboxes.clone(), active: active.map(Arc::new) }
    }

    /// Starts the background threads.
    pub fn start(&self) -> Result<()> {
        let Some(active) = &self.active else { return Ok(()) };
        let Cluster { session, records, .. } = &*active.puller.cluster;
        let start = |task: &BackgroundTask, name, delay, job: fn(&Arc<Active>)| {
            let active = active.clone();
            task.start(name, delay, move || job(&active)).map_err(Error::failed)
        };
        start(&active.lease_renewal, "lease", session.lease.length / 10, Active::renew_lease)?;
        start(&active.lapse_check, "catch-up", Duration::ZERO, Active::check_after_lapse)?;
        start(&records.publisher, "publisher", PUBLISH_DELAY, Active::publish)?;
        start(&active.regular_round, "bucket round", LONGEST_ROUND.min(session.grace / 8), Active::do_round)?;
        for task in [&active.lease_renewal, &records.publisher, &active.regular_round] {
            task.request_in(Duration::ZERO);
        }
        Ok(())
    }

    pub fn stop(&self) {
        let Some(active) = &self.active else { return };
        let publisher = &active.puller.cluster.records.publisher;
        for task in [&active.regular_round, publisher, &active.lapse_check, &active.lease_renewal] {
            task.stop();
        }
    }

    /// Ends this daemon's part in the bucket, once all is pushed.
    pub fn leave(&self) {
        self.stop();
        let Some(active) = &self.active else { return };
        let Cluster { session, holds, .. } = &*active.puller.cluster;
        // Both run out by themselves too.
        let _ = holds.release().and_then(|()| session.lease.give_up());
    }

    fn with_bucket(&self, work: impl FnOnce(&Puller) -> Result<()>) -> Result<()> {
        self.active.as_ref().map_or(Ok(()), |active| work(&active.puller))
    }

    /// Brings the sandbox or checkpoint that `reference` stands for up to date.
    pub fn pull(&self, project: &Project, reference: &str) -> Result<()> {
        self.with_bucket(|puller| puller.pull_reference(project, reference))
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
        self.with_bucket(|puller| puller.pull(&Key::Checkpoint(checkpoint.record().checkpoint.id)))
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

    pub fn pull_template(&self, name: &str, tag: &str) -> Result<()> {
        self.with_bucket(|puller| puller.pull_template(name, tag))
    }

    /// Unlike [`Self::pull_template`], it reads one record even if there is no such template.
    pub fn pull_tag(&self, name: &str, tag: &str) -> Result<()> {
        self.with_bucket(|puller| puller.pull(&Key::Tag(name.to_owned(), tag.to_owned())))
    }

    pub fn pull_all(&self) -> Result<()> {
        self.with_bucket(Puller::pull_all)
    }

    pub fn push_all(&self) -> Result<()> {
        self.with_bucket(|puller| push_changes(puller, |_| true))
    }

    /// Pushes what `is_wanted` picks, for a caller that is waiting to hear that `what` is done.
    pub fn push(&self, what: impl Display, is_wanted: impl Fn(&Key) -> bool) -> Result<()> {
        self.with_bucket(|puller| push_changes(puller, is_wanted)).map_err(|error| {
            error.during(format_args!(
                "{what} on this machine, but not yet in the bucket; the daemon keeps trying"
            ))
        })
    }

    /// Fails if the pause that gave `record` came after another daemon had taken the sandbox.
    pub fn check_not_overruled(&self, record: &SandboxRecord) -> Result<()> {
        self.with_bucket(|puller| puller.check_not_overruled(record))
    }
}

impl Active {
    fn renew_lease(self: &Arc<Self>) {
        let active = self.clone();
        self.puller.cluster.session.lease.renew_in_background(move |is_renewed| {
            let Cluster { session, records, .. } = &*active.puller.cluster;
            if is_renewed {
                // What could not be published is tried again at this pace.
                records.note_changes([]);
            }
            if session.lease.has_unchecked_lapse() {
                active.lapse_check.request();
            }
        });
        self.lease_renewal.request();
    }

    /// Finds the sandboxes that other daemons have taken while the lease had lapsed, and stops them here.
    fn check_after_lapse(self: &Arc<Self>) {
        let lease = &self.puller.cluster.session.lease;
        let Some(term) = lease.term().filter(|_| lease.is_in_touch()) else { return };
        match self.puller.pull_all() {
            Ok(()) => lease.note_checked(term),
            Err(error) => tracing::warn!("cannot find out what other daemons have taken: {error}"),
        }
    }

    fn publish(self: &Arc<Self>) {
        if let Err(error) = push_changes(&self.puller, |_| true) {
            tracing::warn!("an upload will be tried again: {error}");
        }
    }

    fn do_round(self: &Arc<Self>) {
        let Puller { cluster, sandboxes } = &self.puller;
        let round = || -> Result<()> {
            sandboxes.storage.evict()?;
            if cluster.session.lease.is_in_touch() {
                cluster.holds.renew()?;
                self.puller.pull_all()?;
                if cluster.is_collection_due() {
                    cluster.collect()?;
                }
            }
            Ok(())
        };
        round().unwrap_or_else(|error| tracing::warn!("cannot look after the bucket: {error}"));
        self.regular_round.request();
    }
}
