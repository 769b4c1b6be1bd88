//! Brings back the sandboxes that ran on a daemon which was lost, or that found no daemon in a hand-over.

use std::sync::Arc;
use std::time::Duration;

use crate::cluster::{Body, Entry, Question};
use crate::engine::Engine;
use crate::model::Cause;
use crate::sandbox::state::is_stranded;
use crate::storage::Key;
use crate::util::on_threads;
use crate::{Error, Result};

const AT_ONCE: usize = 8;
/// Between two tries for one sandbox.
const RETRY: Duration = Duration::from_secs(15);

impl Engine {
    /// Whether the sandbox should run, and no daemon that lives is seeing to that.
    pub(super) fn is_stranded(&self, id: &str, entry: &Entry) -> bool {
        let (Some((fleet, cluster)), Body::Sandbox(record)) = (self.fleet(), &entry.body) else {
            return false;
        };
        let session = &cluster.session;
        let is_peer = |daemon: &String| fleet.peer(daemon).is_some();
        match (&entry.owner, &entry.daemon) {
            (Some(own), _) if *own == fleet.daemon => self
                .sandboxes
                .registry
                .sandbox_by_id(id)
                .is_some_and(|sandbox| is_stranded(&sandbox.record())),
            // After an outage of the store, every lease looks lapsed at first.
            (Some(other), _) => session.lease.is_settled() && !session.is_alive(other),
            (None, Some(own)) if *own == fleet.daemon => is_stranded(record) && !fleet.is_handing_over(id),
            (None, other) => is_stranded(record) && !other.as_ref().is_some_and(is_peer),
        }
    }

    /// Starts a stranded sandbox here, or else on a peer, whose name it gives.
    pub(super) fn bring_back(&self, id: &str) -> Result<Option<String>> {
        let Some((fleet, _)) = self.fleet() else { return Ok(None) };
        let mut outcome = self.take_over(id).map(|()| None);
        for peer in fleet.with_room() {
            if outcome.is_ok() {
                break;
            }
            let taken = fleet.ask::<()>(&peer.daemon, &Question::TakeOver { id: id.to_owned() });
            outcome = taken.map(|()| Some(peer.daemon));
        }
        outcome
    }

    /// Does nothing if the sandbox is no longer stranded.
    pub(super) fn take_over(&self, id: &str) -> Result<()> {
        self.check_takes_guests()?;
        self.replicator.pull_key(&Key::Sandbox(id.to_owned()))?;
        let sandbox = self.sandboxes.registry.sandbox_by_id(id).ok_or_else(|| Error::no_sandbox(id))?;
        if self.sandboxes.ownership.running_on(&sandbox.record().id).is_some() {
            return Ok(());
        }
        self.check_can_start(id)?;
        let _cause = Cause::daemon(Some(Cause::HAND_OVER));
        let has_gone_back = self.sandboxes.take_over(&sandbox)?;
        self.fleet().iter().filter(|_| has_gone_back).for_each(|(fleet, _)| fleet.count_recovery());
        Ok(())
    }

    /// Starts the stranded sandboxes that fall to this daemon. The daemon calls this every second or so.
    pub fn bring_back_stranded(&self) {
        let Some((fleet, cluster)) = self.fleet().filter(|_| self.check_ready().is_ok()) else { return };
        let mut stranded = cluster.records.active();
        let alive = cluster.session.lease.living();
        stranded.retain(|(_, entry)| {
            entry.owner.as_ref().is_none_or(|owner| *owner == fleet.daemon || !alive.contains(owner))
        });
        let is_due = |(key, entry): (Key, Arc<Entry>)| {
            key.id()
                .filter(|id| self.is_stranded(id, &entry) && self.keeper_of(id, &entry).is_none())
                .filter(|id| !fleet.is_draining() && fleet.may_try_again(id, RETRY))
        };
        on_threads(AT_ONCE, &Vec::from_iter(stranded.into_iter().filter_map(is_due)), |id| {
            let brought_back =
                self.bring_back(id).and_then(|_| self.replicator.look(&Key::Sandbox(id.clone())));
            brought_back
                .map(drop)
                .unwrap_or_else(|error| tracing::warn!("cannot bring sandbox {id} back yet: {error}"));
        });
    }

    /// How many sandboxes this daemon has taken back to a recovery point since it started.
    pub fn recoveries(&self) -> u64 {
        self.fleet().map_or(0, |(fleet, _)| fleet.recoveries())
    }

    /// Whether the sandbox with this id has gone back to a recovery point, and no caller has been told.
    pub fn has_gone_back(&self, id: &str) -> bool {
        let sandbox = self.sandboxes.registry.sandbox_by_id(id);
        sandbox.is_some_and(|sandbox| sandbox.record().settings.lifetime.went_back.is_some())
    }

    /// What to tell the caller of that. Only one gets it.
    pub fn take_notice(&self, id: &str) -> Result<Option<String>> {
        let Some(sandbox) = self.sandboxes.registry.sandbox_by_id(id) else { return Ok(None) };
        let mut notice = None;
        let guard = self.sandboxes.lock(&sandbox)?;
        self.sandboxes.configure_as(&guard, None, |settings| notice = settings.lifetime.went_back.take())?;
        Ok(notice)
    }
}
