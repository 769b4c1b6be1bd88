//! The threads that keep a daemon's lease, publish its changes, and look after the bucket.

use std::sync::Arc;
use std::time::Duration;

use super::follow::Follower;
use super::push::push_changes;
use crate::cluster::Cluster;
use crate::storage::Key;
use crate::util::{BackgroundTask, now_ms};
use crate::{Error, Result};

/// Lets a guest that has just started answer first.
const PUBLISH_DELAY: Duration = Duration::from_millis(20);
const LONGEST_ROUND: Duration = Duration::from_secs(60);

pub(super) struct Active {
    pub follower: Follower,
    lease_renewal: BackgroundTask,
    catching_up: BackgroundTask,
    regular_round: BackgroundTask,
}

impl Active {
    pub fn new(follower: Follower) -> Arc<Self> {
        let (lease_renewal, catching_up, regular_round) = Default::default();
        Arc::new(Self { follower, lease_renewal, catching_up, regular_round })
    }

    pub fn cluster(&self) -> &Cluster {
        &self.follower.puller.cluster
    }

    fn round(&self) -> Duration {
        LONGEST_ROUND.min(self.cluster().session.grace / 8)
    }

    pub fn start(self: &Arc<Self>) -> Result<()> {
        let Cluster { session, records, .. } = self.cluster();
        let start = |task: &BackgroundTask, name, delay, job: fn(&Arc<Self>)| {
            let active = self.clone();
            task.start(name, delay, move || job(&active)).map_err(Error::failed)
        };
        start(&self.lease_renewal, "lease", session.lease.length / 10, Self::renew_lease)?;
        start(&self.catching_up, "catch-up", Duration::ZERO, Self::catch_up)?;
        start(&records.publisher, "publisher", PUBLISH_DELAY, Self::publish)?;
        start(&records.announcer, "announcer", session.lease.length / 10, Self::announce)?;
        start(&self.regular_round, "bucket round", self.round(), Self::do_round)?;
        for task in [&self.lease_renewal, &records.publisher, &self.regular_round] {
            task.request_in(Duration::ZERO);
        }
        Ok(())
    }

    pub fn stop(&self) {
        let records = &self.cluster().records;
        for task in [
            &self.regular_round,
            &records.publisher,
            &records.announcer,
            &self.catching_up,
            &self.lease_renewal,
        ] {
            task.stop();
        }
    }

    fn renew_lease(self: &Arc<Self>) {
        let active = self.clone();
        self.cluster().session.lease.renew_in_background(move |is_renewed| {
            let Cluster { session, records, .. } = active.cluster();
            if is_renewed {
                // What could not be published is tried again at this pace.
                records.note_changes([]);
            }
            if session.lease.has_unchecked_lapse() || session.fleet.is_some() {
                active.catching_up.request();
            }
        });
        self.lease_renewal.request();
    }

    /// Follows the feed. After a lapse of the lease, that stops the sandboxes here that other daemons have taken.
    fn catch_up(self: &Arc<Self>) {
        let Cluster { session, records, .. } = self.cluster();
        let lease = &session.lease;
        let Some(term) = lease.term().filter(|_| lease.is_in_touch()) else { return };
        if lease.has_unchecked_lapse() {
            let running = self.follower.puller.sandboxes.registry.running().into_iter();
            records.note_stale(running.map(|(sandbox, _)| Key::Sandbox(sandbox.record().id.to_string())));
        }
        match self.follower.follow() {
            Ok(()) => lease.note_checked(term),
            Err(error) => tracing::warn!("cannot find out what other daemons have written: {error}"),
        }
        // A daemon that has died may have acknowledged changes that it never announced.
        if self.follower.is_sweep_due() {
            self.regular_round.request_in(Duration::ZERO);
        }
    }

    fn publish(self: &Arc<Self>) {
        if let Err(error) = push_changes(&self.follower.puller, |_| true) {
            tracing::warn!("an upload will be tried again: {error}");
        }
    }

    fn announce(self: &Arc<Self>) {
        let records = &self.cluster().records;
        if let Err(error) = records.feed.announce() {
            tracing::warn!("a change will be announced later: {error}");
            records.announcer.request();
        }
    }

    fn do_round(self: &Arc<Self>) {
        let cluster = self.cluster();
        let round = || -> Result<()> {
            self.follower.puller.sandboxes.storage.evict()?;
            if cluster.session.lease.is_in_touch() {
                cluster.holds.renew()?;
                self.follower.follow()?;
                self.follower.sweep_if_due()?;
                if cluster.session.fleet.is_some() {
                    self.follower.puller.release_unused()?;
                }
                self.take_in_what_is_due()?;
                if cluster.is_collection_due() {
                    cluster.collect()?;
                }
            }
            Ok(())
        };
        round().unwrap_or_else(|error| tracing::warn!("cannot look after the bucket: {error}"));
        self.regular_round.request();
    }

    /// A time-out needs a daemon that has the record in its catalog, and the one that wrote it may be gone.
    fn take_in_what_is_due(&self) -> Result<()> {
        let Cluster { session, records, .. } = self.cluster();
        let soon_ms = now_ms() + 2000 * self.round().as_secs().max(1);
        let mut due = records.heard("", |key, entry| {
            let is_due = entry.owner.is_none() && entry.body.due_ms().is_some_and(|due_ms| due_ms < soon_ms);
            is_due.then(|| (key.clone(), entry.daemon.clone()))
        });
        due.retain(|(key, daemon)| match daemon {
            Some(own) if *own == session.daemon => true,
            Some(other) if session.is_alive(other) => false,
            _ => session.lease.is_first_for(&key.to_string()),
        });
        due.iter().for_each(|(key, _)| self.follower.puller.note_use(key));
        records.note_stale(due.into_iter().map(|(key, _)| key));
        self.follower.puller.pull_stale()
    }
}
