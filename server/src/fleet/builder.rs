//! A build takes several requests, and has a cache. So all of a project's builds go to one daemon at a time.

use std::time::{Duration, Instant};

use axum::body::Bytes;
use forkling_engine::{Location, Project, Transport};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::daemon::Daemon;
use crate::daemon::fleet::Fleet;

pub(super) const PATH: &str = "/builder";
/// How long after its last request a project keeps its daemon, and how long after an upload one that is draining.
const STICKS: Duration = Duration::from_secs(600);
const STICKS_IN_A_DRAIN: Duration = Duration::from_secs(3);

/// What a request says of its build.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Work {
    pub project: Project,
    /// It is about a build of E2B's that has been requested, of this template and perhaps with this id.
    pub template: Option<String>,
    pub build: Option<String>,
    /// It needs nothing that an earlier request has left.
    pub is_new: bool,
}

/// Why a daemon should get a request, each with its age. The least is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Claim {
    HasTheBuild(Duration),
    BuiltLast(Duration),
}

pub(super) fn claim(
    daemon: &Daemon,
    fleet: &Fleet,
    Work { project, template, build, is_new }: &Work,
) -> Option<Claim> {
    let age =
        template.as_ref().and_then(|name| daemon.builds.age_of(&project.qualify(name), build.as_deref()));
    age.map(Claim::HasTheBuild).or_else(|| {
        let age = fleet.builders.lock().get(project)?.elapsed();
        let sticks = if fleet.is_draining() { !is_new && age < STICKS_IN_A_DRAIN } else { age < STICKS };
        sticks.then_some(Claim::BuiltLast(age))
    })
}

pub(super) fn note_work(fleet: &Fleet, project: &Project) {
    fleet.builders.lock().insert(project.clone(), Instant::now());
}

/// Whether a drain should wait for a build.
pub(super) fn is_busy(daemon: &Daemon, fleet: &Fleet) -> bool {
    daemon.builds.is_busy() || fleet.builders.lock().values().any(|then| then.elapsed() < STICKS_IN_A_DRAIN)
}

pub(super) async fn locate(daemon: &Daemon, fleet: &Fleet, work: &Work) -> Location {
    let (peers, question) =
        (fleet.peers.peers(), serde_json::to_vec(work).expect("plain data always encodes"));
    let ask = async |peer: &str| {
        let answer = fleet.peers.call(peer, PATH, Bytes::from(question.clone())).await.ok()?;
        Some((serde_json::from_slice::<Option<Claim>>(&answer).ok()??, Some(peer.to_owned())))
    };
    let claims = join_all(peers.iter().map(|peer| ask(&peer.daemon))).await.into_iter().flatten();
    let best = claims.chain(claim(daemon, fleet, work).map(|claim| (claim, None))).min();
    let peer =
        best.map_or_else(|| daemon.engine.peer_for(&format!("builds/{}", work.project)), |(_, peer)| peer);
    peer.map_or(Location::Here(None), Location::Peer)
}
