//! Passes running sandboxes to peers: a pause here, an upload, and a resume there.

use crate::cluster::Question;
use crate::engine::Engine;
use crate::sandbox::PauseCause;
use crate::storage::Key;
use crate::{Quota, Result};

impl Engine {
    /// While it drains, peers send this daemon nothing new, and it starts what it can elsewhere.
    pub fn set_draining(&self, is_draining: bool) {
        self.fleet().iter().for_each(|(fleet, _)| fleet.set_draining(is_draining));
    }

    /// The ids of the sandboxes that run here, in all projects, but for the forks that `each` is trying commands in.
    pub fn to_hand_over(&self) -> Vec<String> {
        let ids = Vec::from_iter(
            self.sandboxes.registry.running().iter().map(|(it, _)| it.record().id.to_string()),
        );
        let (trying, lineage) = (self.trying.lock(), self.storage.catalog.lineage());
        ids.into_iter()
            .filter(|id| lineage.place(id).origin.is_none_or(|origin| !trying.contains(&origin)))
            .collect()
    }

    /// The draining daemon that last ran the sandbox.
    pub(in crate::engine) fn giver_of(&self, id: &str) -> Option<String> {
        let (fleet, cluster) = self.fleet()?;
        let last = cluster.records.latest(&Key::Sandbox(id.to_owned()))?.daemon.clone()?;
        let is_draining = fleet.peer(&last).map_or(fleet.is_handing_over(id), |peer| peer.is_draining);
        is_draining.then_some(last)
    }

    /// Uploads a sandbox's state while it runs on, so that it stands still only for what it writes afterwards.
    pub fn prepare_hand_over(&self, id: &str) -> Result<()> {
        let Some(sandbox) = self.sandboxes.registry.sandbox_by_id(id) else { return Ok(()) };
        let Some(guest) = sandbox.guest() else { return Ok(()) };
        self.sandboxes.save_recovery_point(&sandbox, &guest, || true)?;
        self.replicator.push(format_args!("sandbox {id} is saved"), |key| key.is_of(id))
    }

    /// Gives the peer that runs the sandbox afterwards. Without one it is paused, until a daemon has room for it.
    pub fn hand_over(&self, id: &str) -> Result<Option<String>> {
        let Some(((fleet, _), sandbox)) = self.fleet().zip(self.sandboxes.registry.sandbox_by_id(id)) else {
            return Ok(None);
        };
        let _operation = tracing::debug_span!("hand-over");
        let _moving = fleet.note_hand_over(id);
        let record = sandbox.record();
        // It keeps its place in the quota meanwhile.
        let demand = vec![(record.id, record.shape)];
        let _admission =
            self.sandboxes.team.quotas.admit(&record.project, Quota::default(), demand, Vec::new)?;
        let Some(mut guard) = self.sandboxes.lock(&sandbox).ok().filter(|_| sandbox.is_running()) else {
            return Ok(None);
        };
        self.sandboxes.pause(&mut guard, PauseCause::HandOver)?;
        drop(guard);
        self.replicator.push(format_args!("sandbox {id} is paused"), |key| key.is_of(id))?;

        let mut peers = fleet.with_room();
        // Loads are up to a second old, so those of the less loaded half take turns.
        let turn = fleet.next_turn() % (peers.len() / 2 + 1);
        peers.rotate_left(turn);
        for peer in peers {
            match fleet.ask::<()>(&peer.daemon, &Question::TakeOver { id: id.to_owned() }) {
                Ok(()) => {
                    // The feed tells of it soon in any case.
                    let _ = self.replicator.look(&Key::Sandbox(id.to_owned()));
                    return Ok(Some(peer.daemon));
                }
                Err(error) => {
                    tracing::warn!("the daemon {} has not taken sandbox {id}: {error}", peer.daemon)
                }
            }
        }
        Ok(None)
    }
}
