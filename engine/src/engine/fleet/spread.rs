//! Forks onto other daemons: a wide fork, or one that this daemon has no room for.

use std::sync::Arc;
use std::time::Duration;

use forkling_snapshot::Checkpoint;
use parking_lot::Mutex;

use crate::cluster::{ANCESTORS, Fleet, Question, Seed};
use crate::engine::Engine;
use crate::sandbox::{MAX_FORKS, Named};
use crate::storage::Key;
use crate::util::on_threads;
use crate::{Error, ErrorKind, ForkOptions, Result, SandboxInfo};

/// A fork goes to one more daemon for each so many children. Fewer are not worth an upload and a download.
const SHARE: usize = 16;

impl Engine {
    /// Forks wherever there is room. All start or none does.
    pub(in crate::engine) fn fork_in_fleet(
        &self,
        source: &Named,
        options: ForkOptions,
    ) -> Result<Vec<SandboxInfo>> {
        let Some((fleet, _)) = self.fleet().filter(|_| self.may_spread(source, &options)) else {
            return self.fork_here(source, options);
        };
        let peers = Vec::from_iter(fleet.with_room().into_iter().map(|peer| Some(peer.daemon)));
        // `None` is this daemon.
        let mut daemons =
            Vec::from_iter(self.check_takes_guests().ok().map(|()| None).into_iter().chain(peers));
        if daemons.is_empty() || daemons[0].is_none() && (options.count <= SHARE || daemons.len() == 1) {
            match self.fork_here(source, options.clone()) {
                Err(error) if error.kind() == ErrorKind::Exhausted && daemons.len() > 1 => {
                    _ = daemons.remove(0)
                }
                outcome => return outcome,
            }
        }
        let (seed, checkpoint) = self.seed_of(source)?;
        let used = options.count.div_ceil(SHARE).min(daemons.len());
        let spare = Mutex::new(daemons.split_off(used));
        let fork_share = |place: &usize| {
            let count = options.count / used + usize::from(*place < options.count % used);
            let fork_on = |daemon: &Option<String>| {
                let options = ForkOptions { count, ..options.clone() };
                let Some(peer) = daemon else {
                    return Ok(self.sandboxes.fork_seed(&seed, &checkpoint, options));
                };
                let (actor, seed) = (self.actor().to_owned(), seed.clone().into());
                fleet.try_ask(peer, &Question::Fork { actor, seed, options: options.into() })
            };
            let mut outcome = fork_on(&daemons[*place]);
            // Those that have no share come first, and then those that have.
            let mut others = std::iter::from_fn(|| spare.lock().pop()).chain(daemons.iter().cloned());
            while let Ok(Err(error)) = &outcome
                && matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::Failed)
                && let Some(other) = others.find(|other| *other != daemons[*place])
            {
                outcome = fork_on(&other);
            }
            // One that did not answer may have started its share, so that is not started again.
            outcome.map_err(|error| error.during("some of the forks may have started")).flatten()
        };
        let shares = on_threads(used, &Vec::from_iter(0..used), |place| {
            let _actor = self.act();
            fork_share(place)
        });
        let failure = shares.iter().find_map(|share| share.as_ref().err().cloned());
        let children = Vec::from_iter(shares.into_iter().flatten().flatten());
        let Some(error) = failure else { return Ok(children) };
        on_threads(used, &children, |child| self.remove_child(fleet, child));
        Err(error)
    }

    /// A budget is counted, and a mount's deleted files are passed on, by one daemon.
    fn may_spread(&self, source: &Named, options: &ForkOptions) -> bool {
        let has_mounts = match source {
            Named::Sandbox(sandbox) => !sandbox.record().settings.mounts.is_empty(),
            Named::Checkpoint(checkpoint) => !checkpoint.record().settings.mounts.is_empty(),
        };
        let has_budget = self.storage.catalog.lineage().budget(&source.id()).is_some();
        !has_mounts && !has_budget && !options.reboot && (1..=MAX_FORKS).contains(&options.count)
    }

    fn remove_child(&self, fleet: &Fleet, child: &SandboxInfo) {
        let removed = match child.daemon.as_ref().filter(|daemon| **daemon != fleet.daemon) {
            Some(peer) => self.remove_on(fleet, peer, child.id.as_str()),
            None => self.remove(child.id.as_str()),
        };
        removed.unwrap_or_else(|error| {
            tracing::warn!("the fork {} of a fork that failed stays: {error}", child.id)
        });
    }

    pub(in crate::engine) fn remove_on(&self, fleet: &Fleet, peer: &str, id: &str) -> Result<()> {
        let (actor, project) = (self.actor().to_owned(), self.project.clone());
        fleet.ask(peer, &Question::Remove { actor, project, id: id.to_owned() })
    }

    /// [`Self::start_clock`] for a sandbox that may have been made on a peer.
    #[doc(hidden)]
    pub fn start_clock_of(&self, new: &SandboxInfo, timeout: Duration) -> Result<SandboxInfo> {
        let id = new.id.to_string();
        match self.fleet().zip(new.daemon.as_ref()).filter(|((fleet, _), daemon)| fleet.daemon != **daemon) {
            Some(((fleet, _), peer)) => {
                fleet.ask(peer, &Question::StartClock { project: self.project.clone(), id, timeout })
            }
            None => self.start_clock(&id, timeout),
        }
    }

    /// Puts the present state of `source` into the bucket.
    pub(super) fn seed_of(&self, source: &Named) -> Result<(Seed, Arc<Checkpoint>)> {
        let (_, cluster) = self.fleet().ok_or_else(|| failed!("this daemon is in no fleet"))?;
        let (checkpoint, record) = self.sandboxes.present_state(source)?;
        let source = source.id();
        let lineage = self.storage.catalog.lineage();
        let ancestors = Vec::from_iter(
            lineage.upwards(&lineage.place(&source).head.unwrap_or(source.clone())).take(ANCESTORS),
        );
        drop(lineage);
        self.storage.gc.request();
        self.storage.persist(&checkpoint)?;
        let manifest = cluster.upload(&checkpoint)?;
        // So that the forks' daemons find their origin.
        self.sandboxes.save_checkpoints()?;
        let is_origin = |key: &Key| key.is_of(&ancestors[0]) && cluster.records.known(key).is_none();
        self.replicator.push(format_args!("{source} is sealed"), is_origin)?;
        Ok((Seed { record, manifest, ancestors, source }, checkpoint))
    }

    pub(super) fn fork_share(&self, seed: &Seed, options: ForkOptions) -> Result<Vec<SandboxInfo>> {
        let _actor = self.act();
        self.check_takes_guests()?;
        let origin = seed.ancestors.first().filter(|origin| !self.storage.catalog.lineage().has(origin));
        origin.and_then(|origin| Key::of_id(origin)).map(|key| self.replicator.look(&key)).transpose()?;
        let forked = self.sandboxes.fork_seed(seed, &self.replicator.take_in_seed(seed)?, options);
        // If it has begun to stop meanwhile, another daemon can take the share.
        forked.map_err(|error| {
            self.sandboxes
                .gate
                .check_open()
                .map_or_else(|why| Error::new(ErrorKind::Exhausted, why), |()| error)
        })
    }
}
