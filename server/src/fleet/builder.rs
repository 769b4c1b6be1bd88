//! A build takes several requests, and has a cache. So all of a project's builds go to one daemon at a time.

use std::time::{Duration, Instant};

use axum::body::Bytes;
use forkling_engine::{Location, Project, Transport};
use futures_util::future::join_all;

use crate::daemon::Daemon;
use crate::daemon::fleet::Fleet;

pub(super) const PATH: &str = "/builder";
/// How long after its last request a project keeps its daemon, and how long one that is draining.
const STICKS: Duration = Duration::from_secs(600);
const STICKS_IN_A_DRAIN: Duration = Duration::from_secs(3);

/// How long ago the project last worked on a build here, if it should go on to.
pub(super) fn claim(daemon: &Daemon, fleet: &Fleet, project: &Project) -> Option<Duration> {
    if daemon.builds.is_busy(Some(project)) {
        return Some(Duration::ZERO);
    }
    let age = fleet.builders.lock().get(project)?.elapsed();
    (age < if fleet.is_draining() { STICKS_IN_A_DRAIN } else { STICKS }).then_some(age)
}

pub(super) fn note_work(fleet: &Fleet, project: &Project) {
    fleet.builders.lock().insert(project.clone(), Instant::now());
}

/// Whether a drain should wait for a build.
pub(super) fn is_busy(daemon: &Daemon, fleet: &Fleet) -> bool {
    daemon.builds.is_busy(None)
        || fleet.builders.lock().values().any(|then| then.elapsed() < STICKS_IN_A_DRAIN)
}

pub(super) async fn locate(daemon: &Daemon, fleet: &Fleet, project: &Project) -> Location {
    let peers = fleet.peers.peers();
    let ask = async |peer: &str| {
        let answer = fleet.peers.call(peer, PATH, Bytes::from(project.to_string())).await.ok()?;
        Some((serde_json::from_slice::<Option<Duration>>(&answer).ok()??, Some(peer.to_owned())))
    };
    let claims = join_all(peers.iter().map(|peer| ask(&peer.daemon))).await.into_iter().flatten();
    let latest = claims.chain(claim(daemon, fleet, project).map(|age| (age, None))).min();
    let peer = latest.map_or_else(|| daemon.engine.peer_for(&format!("builds/{project}")), |(_, peer)| peer);
    peer.map_or(Location::Here(None), Location::Peer)
}
