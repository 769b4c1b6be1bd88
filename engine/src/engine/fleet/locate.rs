//! Chooses the daemon for a request.

use std::sync::Arc;

use crate::cluster::{Body, Cluster, Entry, Fleet, Question, rank};
use crate::engine::Engine;
use crate::host::memory;
use crate::sandbox::{Named, untagged};
use crate::storage::{Durable, Key};
use crate::util::random_bytes;
use crate::{Error, ErrorKind, PeerStatus, Result};

/// A new sandbox stays where it was asked for, unless a peer has reserved this much less of its memory.
const IMBALANCE: f64 = 0.1;

/// Where a request is to be served.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// By this daemon. It has the id of the sandbox or checkpoint, if there is one.
    Here(Option<String>),
    /// By the peer of this name.
    Peer(String),
    /// By the daemon of this name, which is out of reach but not yet given up.
    Away(String),
}

/// What a reference may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match {
    /// A sandbox's whole id, in any project.
    Id,
    /// A whole id or a name.
    Exact,
    /// That, or the start of an id.
    Prefix,
}

/// What matters of a request for choosing its daemon.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    /// How it names its sandbox or checkpoint.
    pub by: Match,
    /// It may start a guest from what it names.
    pub may_start: bool,
    /// Another daemon has chosen this one.
    pub was_forwarded: bool,
}

/// What a reference stands for.
enum Subject {
    Published(String, Arc<Entry>),
    Located(Location),
}

impl Engine {
    pub(in crate::engine) fn fleet(&self) -> Option<(&Arc<Fleet>, &Cluster)> {
        let ownership = &self.sandboxes.ownership;
        ownership.fleet().zip(ownership.cluster.as_deref())
    }

    /// What this daemon tells its peers of itself. Outside a fleet it has no name.
    pub fn peer_status(&self) -> PeerStatus {
        let running = self.sandboxes.registry.running();
        let fleet = self.sandboxes.ownership.fleet();
        PeerStatus {
            daemon: fleet.map(|fleet| fleet.daemon.clone()).unwrap_or_default(),
            is_draining: fleet.is_some_and(|fleet| fleet.is_draining()),
            is_cut_off: !self.reaches_store(),
            has_room: self.has_room(),
            running: running.len(),
            reserved_memory_bytes: running.iter().map(|(_, guest)| guest.worker().spec().memory()).sum(),
            memory_bytes: memory::total(),
        }
    }

    /// A guest that started at the very edge of the reserve would soon be paused again.
    fn has_room(&self) -> bool {
        self.check_ready().is_ok()
            && self.runtime.memory.has_headroom(self.runtime.workers.caches().warm_bytes)
    }

    /// Gives nothing unless the answer is known without a request to the store.
    pub fn locate_quickly(&self, reference: &str, routing: Routing) -> Option<Location> {
        let Some((fleet, cluster)) = self.fleet() else { return Some(Location::Here(None)) };
        if let Some(Named::Sandbox(sandbox)) = self.find_here(reference, routing.by)
            && sandbox.is_running()
        {
            return Some(Location::Here(Some(sandbox.record().id.to_string())));
        }
        // A peer that no longer runs it passes the request on.
        let key = Key::of_id(reference).or_else(|| fleet.recent_name(&self.project.qualify(reference)));
        let (key, entry) = key
            .filter(|_| !routing.was_forwarded)
            .and_then(|key| Some((key.clone(), cluster.records.latest(&key)?)))?;
        let owner = fleet
            .peer(entry.owner.as_ref().filter(|_| self.is_named_by(&key, &entry, reference, routing.by))?)?;
        (!owner.is_draining).then_some(Location::Peer(owner.daemon))
    }

    fn find_here(&self, reference: &str, by: Match) -> Option<Named> {
        let registry = &self.sandboxes.registry;
        match by {
            Match::Id => registry.sandbox_by_id(reference).map(Named::Sandbox),
            _ => registry.exactly(&self.project, reference),
        }
    }

    fn is_named_by(&self, key: &Key, entry: &Entry, reference: &str, by: Match) -> bool {
        let is_own = by == Match::Id || entry.body.project().as_ref() == Some(&self.project);
        is_own && key.is_of(reference)
            || by != Match::Id && entry.body.name() == Some((&self.project, reference))
    }

    /// A sandbox that runs is served by its daemon. All else goes where its layers are, unless it cannot start there.
    pub fn locate(&self, reference: &str, routing: Routing) -> Result<Location> {
        let Some((fleet, cluster)) = self.fleet() else { return Ok(Location::Here(None)) };
        if let Some(here) = self.locate_quickly(reference, Routing { was_forwarded: true, ..routing }) {
            return Ok(here);
        }
        let (id, entry) = match self.subject(untagged(reference), routing.by)? {
            Subject::Published(id, entry) => (id, entry),
            Subject::Located(location) => return Ok(location),
        };
        let here = Location::Here(Some(id.clone()));
        if self.is_stranded(&id, &entry) {
            // One that was paused in a hand-over counts as running, whatever is asked of it.
            let is_wanted = routing.may_start || entry.owner.is_none();
            let elsewhere = self.keeper_of(&id, &entry).filter(|_| !routing.was_forwarded);
            let brought_back = || self.bring_back(&id).ok().flatten();
            return Ok(elsewhere.or_else(|| is_wanted.then(brought_back)?).map_or(here, Location::Peer));
        }
        let is_moving = matches!(&entry.body, Body::Sandbox(record) if record.settings.lifetime.handed_over);
        match entry.owner.clone().or_else(|| entry.daemon.clone().filter(|_| is_moving)) {
            Some(own) if own == fleet.daemon => return Ok(here),
            Some(other) if fleet.peer(&other).is_some() => return Ok(Location::Peer(other)),
            Some(other) => return Ok(Location::Away(other)),
            None => {}
        }
        if let Some(keeper) = self.keeper_of(&id, &entry).filter(|_| !routing.was_forwarded) {
            return Ok(Location::Peer(keeper));
        }
        if !routing.may_start || !cluster.session.lease.is_in_touch() || self.check_can_start(&id).is_ok() {
            return Ok(here);
        }
        let can_start =
            |peer: &PeerStatus| fleet.ask::<()>(&peer.daemon, &Question::CanStart { id: id.clone() }).is_ok();
        Ok(fleet.with_room().into_iter().find(can_start).map_or(here, |peer| Location::Peer(peer.daemon)))
    }

    /// The peer that has its layers, or else the one that it falls to. All daemons choose alike, so that two requests
    /// for a sandbox that does not run meet on one daemon.
    pub(in crate::engine) fn keeper_of(&self, id: &str, entry: &Entry) -> Option<String> {
        let (fleet, _) = self.fleet()?;
        let last = entry.daemon.as_ref().and_then(|last| fleet.peer(last));
        match last {
            None if entry.daemon.as_ref() == Some(&fleet.daemon) && fleet.takes_work() => None,
            Some(last) if last.takes_work() => Some(last.daemon),
            // While the store fails for all, only the last daemon knows it.
            last => fleet.peer_for(id).or(last.map(|last| last.daemon).filter(|_| !fleet.takes_work())),
        }
    }

    fn subject(&self, reference: &str, by: Match) -> Result<Subject> {
        let unknown = Subject::Located(Location::Here(None));
        let Some((fleet, Cluster { records, session, .. })) = self.fleet() else { return Ok(unknown) };
        let is_in_touch = session.lease.is_in_touch();
        // While the store fails, what was last known and the peers lead to a sandbox that runs.
        let (mut subject, mut failure) = (None, session.lease.trouble());
        let mut is_it = |key: &Key| {
            let id = key.id().unwrap_or_default();
            // A checkpoint's state never changes, and the daemon that has its layers hears of its removal first.
            let is_fixed = matches!(key, Key::Checkpoint(_)) && records.latest(key).is_some();
            let read = (!is_fixed && is_in_touch).then(|| self.replicator.look(key));
            let entry = read.and_then(|read| read.map_err(|error| failure = Some(error)).ok()).flatten();
            subject = match entry.or_else(|| records.latest(key)) {
                Some(entry) => {
                    self.is_named_by(key, &entry, reference, by).then_some(Subject::Published(id, entry))
                }
                None if self.find_here(&id, by).is_some() => Some(Subject::Located(Location::Here(Some(id)))),
                None => {
                    let maker = self.replicator.maker_of((by != Match::Id).then_some(&self.project), key);
                    maker.map(|daemon| Subject::Located(Location::Peer(daemon)))
                }
            };
            Ok(subject.is_some())
        };
        if by == Match::Id || !is_in_touch {
            Key::of_id(reference).map_or(Ok(false), |key| is_it(&key))?;
        } else if let Some(key) = self.replicator.first_key(&self.project, reference, is_it)?
            && !key.is_of(reference)
        {
            fleet.note_name(self.project.qualify(reference), key);
        }
        if let Some(subject) = subject {
            return Ok(subject);
        }
        if self.find_here(reference, by).is_some() {
            return Ok(unknown);
        }
        failure.map_or(Ok(()), Err)?;
        if by == Match::Prefix {
            let mut ids = Vec::from_iter(
                self.replicator.heard_from(&self.project, reference)?.iter().filter_map(Key::id),
            );
            ids.extend(self.sandboxes.registry.find(&self.project, reference).map(|found| found.id()));
            if let [only] = &ids[..] {
                return self.subject(only, Match::Exact);
            }
        }
        Ok(unknown)
    }

    /// Succeeds if this daemon has the room for a guest, and a processor that suits this one.
    pub(super) fn check_can_start(&self, id: &str) -> Result<()> {
        self.check_takes_guests()?;
        let key = Key::of_id(id).ok_or_else(|| Error::no_sandbox(id))?;
        self.replicator.note_use(&key);
        let known = |cluster: &Cluster| cluster.records.known(&key);
        if self.fleet().is_some_and(|(_, cluster)| known(cluster).is_none() || cluster.records.is_stale(&key))
        {
            self.replicator.pull_key(&key)?;
        }
        let entry =
            self.fleet().and_then(|(_, cluster)| known(cluster)).ok_or_else(|| Error::no_sandbox(id))?.entry;
        let check = |durable: Durable| self.runtime.check_startable(&*self.storage.store.load(durable.id)?);
        entry.body.checkpoints().into_iter().try_for_each(check)
    }

    pub(super) fn check_takes_guests(&self) -> Result<()> {
        let is_draining = self.fleet().is_some_and(|(fleet, _)| fleet.is_draining());
        let full = || Error::new(ErrorKind::Exhausted, "the daemon is draining, or short of memory");
        ensure!(!is_draining && self.has_room(), full());
        Ok(())
    }

    /// The daemon for a new sandbox. Requests with the same `affinity` get the same one.
    pub fn place(&self, affinity: Option<&str>, was_forwarded: bool) -> Location {
        let here = Location::Here(None);
        let Some((fleet, _)) = self.fleet() else { return here };
        if let Some(peer) = affinity.filter(|_| !was_forwarded).and_then(|subject| fleet.peer_for(subject)) {
            return Location::Peer(peer);
        }
        let (own, mut peers) = (self.peer_status(), fleet.with_room());
        if own.has_room && !own.is_draining {
            peers.retain(|peer| !was_forwarded && affinity.is_none() && peer.load() + IMBALANCE < own.load());
        }
        if let Some(subject) = affinity {
            let first = peers.into_iter().max_by_key(|peer| rank(&peer.daemon, subject));
            return first.map_or(here, |peer| Location::Peer(peer.daemon));
        }
        // Loads are up to a second old, so not all requests of that second go to the same peer.
        let choice = usize::from_ne_bytes(random_bytes()) % (peers.len() / 2 + 1);
        peers.into_iter().nth(choice).map_or(here, |peer| Location::Peer(peer.daemon))
    }

    /// The id of the sandbox or checkpoint that `reference` stands for, wherever it is.
    #[doc(hidden)]
    pub fn id_of(&self, reference: &str) -> Result<String> {
        if let Some(found) = self.find_here(reference, Match::Exact) {
            return Ok(found.id());
        }
        match self.subject(reference, Match::Exact)? {
            Subject::Published(id, _) => Ok(id),
            Subject::Located(Location::Peer(_)) if Key::of_id(reference).is_some() => {
                Ok(reference.to_owned())
            }
            Subject::Located(_) => Ok(self.replicator.find_anywhere(&self.project, reference)?.id()),
        }
    }

    /// The peer that all daemons choose for `subject`, unless that is this one.
    pub fn peer_for(&self, subject: &str) -> Option<String> {
        self.fleet()?.0.peer_for(subject)
    }
}
