//! Finds the other daemons by their addresses, and keeps track of which of them answer.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes, to_bytes};
use axum::extract::Request;
use forkling_engine::{Error, PeerStatus, Result, Transport};
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::net::lookup_host;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::link::Link;
use super::{Channel, Identity};

/// The paths of the control channel.
pub(crate) const STATUS: &str = "/status";
pub(crate) const ASK: &str = "/ask";

const RESOLVE_EVERY: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(250);
/// A peer that is silent for this long gets no more requests, and is asked nothing.
const SILENCE: Duration = Duration::from_secs(10);
/// After this long, what is under way with it ends too.
const GIVE_UP: Duration = Duration::from_secs(30);
const MAX_ANSWER: usize = 1 << 30;

/// A daemon's answer to a request for its status.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Greeting {
    pub status: PeerStatus,
    /// It has passed everything on, and is about to exit.
    pub has_left: bool,
    /// It counts the one who asks among its peers.
    pub knows_caller: bool,
    /// A hash of its operator's key.
    pub key: String,
}

enum Seen {
    NotYet,
    Answering(Greeting),
    /// This very daemon, or one that has left.
    NoPeer,
    Unreachable,
}

struct Peer {
    link: Arc<Link>,
    seen: Seen,
    /// Whether a name still leads to its address.
    is_listed: bool,
}

#[derive(derive_more::Debug)]
#[debug("Peers({names:?})")]
pub(crate) struct Peers {
    /// Each is `HOST:PORT`.
    names: Vec<String>,
    /// On the emulated host, what stands for the real machine's loopback address.
    gateway: Option<IpAddr>,
    pub identity: Arc<Identity>,
    runtime: Handle,
    /// This daemon's name, and the hash of its key.
    own: OnceLock<[String; 2]>,
    all: Mutex<HashMap<SocketAddr, Peer>>,
    /// Told when a peer comes or goes, and when this daemon's own state changes.
    pub changed: watch::Sender<()>,
    has_joined: AtomicBool,
}

impl Peers {
    pub fn new(
        names: Vec<String>,
        secret: &str,
        gateway: Option<IpAddr>,
        runtime: Handle,
    ) -> Result<Arc<Self>> {
        let (identity, (own, all, changed, has_joined)) = (Identity::new(secret)?.into(), Default::default());
        Ok(Arc::new(Self { names, gateway, identity, runtime, own, all, changed, has_joined }))
    }

    /// Starts looking for peers.
    pub fn start(self: &Arc<Self>, daemon: String, key: String) {
        let _ = self.own.set([daemon, key]);
        self.runtime.spawn(self.clone().resolve_for_ever());
    }

    async fn resolve(&self, name: &str) -> Option<Vec<SocketAddr>> {
        let name =
            name.strip_prefix("localhost:").map_or(name.to_owned(), |port| format!("127.0.0.1:{port}"));
        let mapped = |address: SocketAddr| match self.gateway.filter(|_| address.ip().is_loopback()) {
            Some(gateway) => SocketAddr::new(gateway, address.port()),
            None => address,
        };
        Some(timeout(SILENCE, lookup_host(name)).await.ok()?.ok()?.map(mapped).collect())
    }

    async fn resolve_for_ever(self: Arc<Self>) {
        let began = Instant::now();
        loop {
            let found = join_all(self.names.iter().map(|name| self.resolve(name))).await;
            let listed: HashSet<_> = found.iter().flatten().flatten().copied().collect();
            self.list(&listed);
            while !self.has_joined.load(SeqCst)
                && !listed.is_empty()
                && self.is_settling()
                && began.elapsed() < GIVE_UP
            {
                let _ = timeout(RETRY, self.changed.subscribe().changed()).await;
            }
            let is_late = began.elapsed() >= GIVE_UP;
            if is_late && !self.has_joined.load(SeqCst) {
                tracing::warn!(
                    "{:?} lead to no address, or to daemons whose --peers lack this one",
                    self.names
                );
            }
            if is_late || !listed.is_empty() || self.names.is_empty() {
                self.has_joined.store(true, SeqCst);
            }
            sleep(RESOLVE_EVERY).await;
        }
    }

    /// Whether an address has yet to be tried, or a peer has yet to find this daemon.
    fn is_settling(&self) -> bool {
        self.all.lock().values().any(|peer| match &peer.seen {
            Seen::NotYet => true,
            Seen::Answering(greeting) => !greeting.knows_caller,
            Seen::NoPeer | Seen::Unreachable => false,
        })
    }

    /// One that is no longer listed stays for as long as it answers, so that a failure of DNS splits no fleet.
    fn list(self: &Arc<Self>, listed: &HashSet<SocketAddr>) {
        let mut all = self.all.lock();
        all.iter_mut().for_each(|(address, peer)| peer.is_listed = listed.contains(address));
        for address in listed {
            all.entry(*address).or_insert_with(|| {
                let link = Link::new(*address, self.identity.clone());
                tokio::spawn(self.clone().watch(link.clone()));
                Peer { link, seen: Seen::NotYet, is_listed: true }
            });
        }
    }

    /// Asks for its status again and again. A peer holds each answer back for a second, unless it has news.
    async fn watch(self: Arc<Self>, link: Arc<Link>) {
        let [daemon, key] = self.own.get().cloned().unwrap_or_default();
        let (mut answered_at, mut wait, mut complaint) = (Instant::now(), false, String::new());
        loop {
            let path = format!("{STATUS}?from={daemon}&wait={wait}");
            let answer =
                timeout(SILENCE, call(&link, &path, Bytes::new())).await.map_err(Error::failed).flatten();
            let seen = match answer
                .and_then(|json| serde_json::from_slice::<Greeting>(&json).map_err(Error::failed))
            {
                Ok(greeting) if greeting.has_left || greeting.status.daemon == daemon => Seen::NoPeer,
                Ok(greeting) => Seen::Answering(greeting),
                // A connection can break while its daemon lives, so a new one is tried first.
                Err(_) if wait && answered_at.elapsed() < SILENCE => {
                    wait = false;
                    continue;
                }
                Err(error) => {
                    let error = error.to_string();
                    if std::mem::replace(&mut complaint, error.clone()) != error {
                        let hint = if error.contains("alert") || error.contains("certificate") {
                            OTHER_SECRET
                        } else {
                            ""
                        };
                        tracing::info!("no daemon of the fleet answers at {}: {error}{hint}", link.address);
                    }
                    Seen::Unreachable
                }
            };
            match &seen {
                Seen::Answering(greeting) => {
                    if !wait && greeting.key != key {
                        let other = &greeting.status.daemon;
                        tracing::error!(
                            "the daemon {other} has another operator's key; give all the same --key-file"
                        );
                    }
                    answered_at = Instant::now();
                    complaint.clear();
                }
                _ if answered_at.elapsed() > GIVE_UP => link.cut(),
                _ => {}
            }
            wait = matches!(seen, Seen::Answering(_));
            let pause = if matches!(seen, Seen::NoPeer) { RESOLVE_EVERY } else { RETRY };
            if !self.note(link.address, seen, answered_at.elapsed() > GIVE_UP) {
                return;
            }
            if !wait {
                sleep(pause).await;
            }
        }
    }

    /// Returns false once the address is forgotten.
    fn note(&self, address: SocketAddr, seen: Seen, is_given_up: bool) -> bool {
        let mut all = self.all.lock();
        let Some(peer) = all.get_mut(&address) else { return false };
        let has_changed = std::mem::discriminant(&peer.seen) != std::mem::discriminant(&seen);
        peer.seen = seen;
        if has_changed {
            self.changed.send_replace(());
        }
        peer.is_listed || !is_given_up || all.remove(&address).is_none()
    }

    pub(super) fn link_to(&self, daemon: &str) -> Option<Arc<Link>> {
        let is_it = |peer: &&Peer| matches!(&peer.seen, Seen::Answering(greeting) if greeting.status.daemon == daemon);
        self.all.lock().values().find(is_it).map(|peer| peer.link.clone())
    }

    /// How many listed addresses do not answer.
    pub fn unreachable(&self) -> usize {
        self.all
            .lock()
            .values()
            .filter(|peer| peer.is_listed && matches!(peer.seen, Seen::Unreachable))
            .count()
    }

    /// One request on the control channel. It may take any time, for as long as the peer gives its status.
    pub async fn call(&self, daemon: &str, path: &str, body: Bytes) -> Result<Bytes> {
        let silent = || Error::failed(format!("the daemon {daemon} does not answer"));
        let mut changed = self.changed.subscribe();
        let link = self.link_to(daemon).ok_or_else(silent)?;
        let is_gone = async { while changed.changed().await.is_ok() && self.link_to(daemon).is_some() {} };
        tokio::select! {
            answer = call(&link, path, body) => answer.map_err(|error| Error::failed(format!("{}: {error}", silent()))),
            () = is_gone => Err(silent()),
        }
    }
}

const OTHER_SECRET: &str = "; does it have the same --fleet-secret-file?";

async fn call(link: &Arc<Link>, path: &str, body: Bytes) -> Result<Bytes> {
    let request = Request::post(path).body(Body::from(body)).map_err(Error::failed)?;
    let response =
        link.send(Channel::Control, request).await.map_err(|failure| Error::failed(failure.error))?;
    ensure!(response.status().is_success(), Error::failed(format!("it answered {}", response.status())));
    to_bytes(Body::new(response.into_body()), MAX_ANSWER).await.map_err(Error::failed)
}

impl Transport for Peers {
    fn peers(&self) -> Vec<PeerStatus> {
        let answering = |peer: &Peer| match &peer.seen {
            Seen::Answering(greeting) => Some(greeting.status.clone()),
            _ => None,
        };
        let mut peers = Vec::from_iter(self.all.lock().values().filter_map(answering));
        // One daemon can have several addresses.
        peers.sort_by(|a, b| a.daemon.cmp(&b.daemon));
        peers.dedup_by(|a, b| a.daemon == b.daemon);
        peers
    }

    fn has_joined(&self) -> bool {
        self.has_joined.load(SeqCst)
    }

    fn ask(&self, daemons: &[String], question: &[u8]) -> Vec<Result<Vec<u8>>> {
        if daemons.is_empty() {
            return Vec::new();
        }
        let question = Bytes::copy_from_slice(question);
        let ask = async |daemon: &String| self.call(daemon, ASK, question.clone()).await.map(Vec::from);
        self.runtime.block_on(join_all(daemons.iter().map(ask)))
    }
}
