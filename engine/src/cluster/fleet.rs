//! This daemon's peers: who they are, how to ask them, and which of them a job falls to.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Question;
use super::entry::encode;
use super::lease::{Lease, rank};
use crate::Result;
use crate::storage::Key;

const RECENT_NAMES: usize = 10_000;

/// What makes an engine one of a fleet, besides its store.
#[derive(Clone, derive_more::Debug)]
pub struct FleetConfig {
    /// The same on every daemon. What the bucket has of keys, secrets and webhooks is encrypted with it.
    #[debug(skip)]
    pub secret: String,
    /// The folder for volumes, which every daemon has mounted.
    pub volumes: Option<PathBuf>,
    /// The way to the other daemons.
    pub transport: Arc<dyn Transport>,
}

/// Carries questions between daemons. The receiver gives each to [`Engine::answer`](crate::Engine::answer).
pub trait Transport: fmt::Debug + Send + Sync {
    /// The other daemons that have answered lately.
    fn peers(&self) -> Vec<PeerStatus>;

    /// Whether they and this daemon have found one another since it started.
    fn has_joined(&self) -> bool;

    /// Asks them all at once, and waits for each one's answer or failure.
    fn ask(&self, daemons: &[String], question: &[u8]) -> Vec<Result<Vec<u8>>>;
}

/// What a daemon tells its peers of itself, every second.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct PeerStatus {
    /// Its name in the bucket, which starts with its host's.
    pub daemon: String,
    /// It is passing its sandboxes on, and will then stop.
    pub is_draining: bool,
    /// The store does not answer it.
    pub is_cut_off: bool,
    /// It reaches the store, and has the memory to start a guest.
    pub has_room: bool,
    /// How many sandboxes it runs.
    pub running: usize,
    /// The memory that those may grow to.
    pub reserved_memory_bytes: u64,
    /// The memory that it has.
    pub memory_bytes: u64,
}

impl PeerStatus {
    /// Whether it can see to a sandbox that it does not run.
    pub(crate) fn takes_work(&self) -> bool {
        !self.is_draining && !self.is_cut_off
    }

    /// Its reserved memory as a share of all. Guests share pages, so this can pass 1.
    pub fn load(&self) -> f64 {
        self.reserved_memory_bytes as f64 / self.memory_bytes.max(1) as f64
    }
}

pub(crate) struct Fleet {
    /// This daemon's name.
    pub daemon: String,
    pub config: FleetConfig,
    lease: Arc<Lease>,
    is_draining: AtomicBool,
    /// The ids of the sandboxes that are between their pause here and their resume elsewhere.
    handing_over: Mutex<HashSet<String>>,
    turn: AtomicUsize,
    /// When each stranded sandbox was last tried.
    tried: Mutex<HashMap<String, Instant>>,
    recoveries: AtomicU64,
    /// What some names stood for when they were last looked up.
    recent_names: Mutex<HashMap<String, Key>>,
}

/// Lasts for one hand-over.
pub(crate) struct HandOver<'a>(&'a Fleet, &'a str);

impl Drop for HandOver<'_> {
    fn drop(&mut self) {
        self.0.handing_over.lock().remove(self.1);
    }
}

impl Fleet {
    pub(super) fn new(daemon: String, config: FleetConfig, lease: Arc<Lease>) -> Self {
        let (is_draining, handing_over, turn, tried, recoveries, recent_names) = Default::default();
        Self { daemon, config, lease, is_draining, handing_over, turn, tried, recoveries, recent_names }
    }

    pub fn note_hand_over<'a>(&'a self, id: &'a str) -> HandOver<'a> {
        self.handing_over.lock().insert(id.to_owned());
        HandOver(self, id)
    }

    pub fn is_handing_over(&self, id: &str) -> bool {
        self.handing_over.lock().contains(id)
    }

    pub fn next_turn(&self) -> usize {
        self.turn.fetch_add(1, SeqCst)
    }

    /// True at most once in each `interval` for one id.
    pub fn may_try_again(&self, id: &str, interval: Duration) -> bool {
        let mut tried = self.tried.lock();
        if tried.len().is_power_of_two() {
            tried.retain(|_, then| then.elapsed() < interval);
        }
        let is_due = tried.get(id).is_none_or(|then| then.elapsed() >= interval);
        tried.extend(is_due.then(|| (id.to_owned(), Instant::now())));
        is_due
    }

    pub fn count_recovery(&self) {
        self.recoveries.fetch_add(1, SeqCst);
    }

    pub fn recoveries(&self) -> u64 {
        self.recoveries.load(SeqCst)
    }

    pub fn note_name(&self, qualified: String, key: Key) {
        let mut names = self.recent_names.lock();
        if names.len() >= RECENT_NAMES {
            names.clear();
        }
        names.insert(qualified, key);
    }

    pub fn recent_name(&self, qualified: &str) -> Option<Key> {
        self.recent_names.lock().get(qualified).cloned()
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(SeqCst)
    }

    pub fn set_draining(&self, is_draining: bool) {
        self.is_draining.store(is_draining, SeqCst);
    }

    pub fn peers(&self) -> Vec<PeerStatus> {
        self.config.transport.peers()
    }

    pub fn peer(&self, daemon: &str) -> Option<PeerStatus> {
        self.peers().into_iter().find(|peer| peer.daemon == daemon)
    }

    /// The peers that can take more guests, least loaded first.
    pub fn with_room(&self) -> Vec<PeerStatus> {
        let mut peers = self.peers();
        peers.retain(|peer| peer.has_room && !peer.is_draining);
        peers.sort_by(|a, b| a.load().total_cmp(&b.load()));
        peers
    }

    pub fn takes_work(&self) -> bool {
        !self.is_draining() && self.lease.is_in_touch()
    }

    /// The peer that `subject` falls to, of those that take work, or `None` if it falls to this daemon.
    pub fn peer_for(&self, subject: &str) -> Option<String> {
        let others = self.peers().into_iter().filter(PeerStatus::takes_work).map(|peer| peer.daemon);
        let own = self.takes_work().then(|| self.daemon.clone());
        others.chain(own).max_by_key(|daemon| rank(daemon, subject)).filter(|first| *first != self.daemon)
    }

    /// For what must not go ahead on part of the truth. It fails unless every daemon whose lease lasts answers.
    pub fn ask_every<T: DeserializeOwned>(&self, question: &Question) -> Result<Vec<T>> {
        // One may have come or gone since the last look at the leases.
        self.lease.renew()?;
        let mut daemons = self.lease.living();
        daemons.extend(self.peers().into_iter().map(|peer| peer.daemon));
        daemons.sort();
        daemons.dedup();
        daemons.retain(|daemon| *daemon != self.daemon);
        self.ask_these(&daemons, question).into_iter().map(Result::flatten).collect()
    }

    /// The outer result says whether it answered, and the inner one has its answer.
    pub fn try_ask<T: DeserializeOwned>(&self, daemon: &str, question: &Question) -> Result<Result<T>> {
        self.ask_these(&[daemon.to_owned()], question).remove(0)
    }

    pub fn ask<T: DeserializeOwned>(&self, daemon: &str, question: &Question) -> Result<T> {
        self.try_ask(daemon, question)?
    }

    /// The answers of all peers, by their names. Those that fail are left out.
    pub fn ask_all<T: DeserializeOwned>(&self, question: &Question) -> Vec<(String, T)> {
        let daemons = Vec::from_iter(self.peers().into_iter().map(|peer| peer.daemon));
        let answers = self.ask_these(&daemons, question);
        let answered = |(daemon, answer): (String, Result<Result<T>>)| match answer.flatten() {
            Ok(answer) => Some((daemon, answer)),
            Err(error) => {
                tracing::debug!("going on without the daemon {daemon}: {error}");
                None
            }
        };
        daemons.into_iter().zip(answers).filter_map(answered).collect()
    }

    fn ask_these<T: DeserializeOwned>(
        &self,
        daemons: &[String],
        question: &Question,
    ) -> Vec<Result<Result<T>>> {
        let decode = |answer: Result<Vec<u8>>| {
            serde_json::from_slice(&answer?)
                .map_err(|error| failed!("a peer's answer makes no sense: {error}"))
        };
        self.config.transport.ask(daemons, encode(question).as_bytes()).into_iter().map(decode).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::rank;

    #[test]
    fn subjects_spread_evenly_and_only_those_of_a_daemon_that_goes_move() {
        let first = |daemons: &[&'static str], subject: usize| {
            *daemons.iter().max_by_key(|daemon| rank(daemon, &subject.to_string())).unwrap()
        };
        let before = Vec::from_iter((0..3000).map(|subject| first(&["a", "b", "c"], subject)));
        assert!((900..1100).contains(&before.iter().filter(|daemon| **daemon == "c").count()));
        for (subject, daemon) in before.into_iter().enumerate().filter(|(_, daemon)| *daemon != "c") {
            assert_eq!(first(&["a", "b"], subject), daemon);
        }
    }
}
