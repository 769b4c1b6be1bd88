//! The routes of the control channel, which only peers reach.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Query};
use axum::routing::post;
use axum::{Json, Router};
use forkling_engine::{Engine, Error, Transport};
use futures_util::future::try_join_all;
use serde::Deserialize;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::builder::{self, Claim, Work};
use super::tracking::EVERYTHING;
use crate::daemon::Daemon;
use crate::http::Answer;
use crate::peers::{ASK, Greeting, STATUS};

const STATUS_EVERY: Duration = Duration::from_secs(1);
const LEASED: &str = "/leased";
const MAX_QUESTION: usize = 16 << 20;

pub(crate) fn router(daemon: Daemon) -> Router {
    Router::new()
        .route(STATUS, post(status))
        .route(ASK, post(answer))
        .route(builder::PATH, post(claim_builds))
        .route(LEASED, post(is_leased))
        .layer(DefaultBodyLimit::max(MAX_QUESTION))
        .with_state(daemon)
}

fn key_hash(daemon: &Daemon) -> String {
    hex::encode(blake3::derive_key("forkling 2027 operator's key among peers", daemon.home_key.as_bytes()))
}

/// Starts looking for peers, and then for the sandboxes of those that are lost.
pub(crate) fn join(daemon: &Daemon) {
    let Some(fleet) = &daemon.fleet else { return };
    fleet.peers.start(daemon.engine.peer_status().daemon, key_hash(daemon));
    let daemon = daemon.clone();
    tokio::spawn(async move {
        let Some(fleet) = &daemon.fleet else { return };
        let call = async |work: fn(&Engine)| {
            let work = move |engine: &Engine| {
                work(engine);
                Ok(())
            };
            _ = daemon.call(work).await;
        };
        while !fleet.peers.has_joined() {
            sleep(STATUS_EVERY / 100).await;
        }
        call(Engine::greet_peers).await;
        fleet.is_ready.store(true, SeqCst);
        loop {
            sleep(STATUS_EVERY).await;
            call(Engine::bring_back_stranded).await;
        }
    });
}

#[derive(Deserialize)]
struct StatusQuery {
    from: String,
    wait: bool,
}

async fn status(daemon: Daemon, Query(StatusQuery { from, wait }): Query<StatusQuery>) -> Json<Greeting> {
    let Some(fleet) = &daemon.fleet else { return Json(Greeting::default()) };
    if wait && !fleet.has_left.load(SeqCst) {
        let _ = timeout(STATUS_EVERY, fleet.peers.changed.subscribe().changed()).await;
    }
    Json(Greeting {
        status: daemon.engine.peer_status(),
        has_left: fleet.has_left.load(SeqCst),
        knows_caller: fleet.peers.peers().iter().any(|peer| peer.daemon == from),
        key: key_hash(&daemon),
    })
}

/// On a thread of its own: the shared ones may all be waiting for the peer that asks.
async fn answer(daemon: Daemon, question: Bytes) -> Answer<Vec<u8>> {
    let (send, answered) = oneshot::channel();
    let used = match daemon.fleet.as_ref().filter(|_| Engine::starts_guests(&question)) {
        Some(fleet) => Some(fleet.uses.enter(EVERYTHING).await),
        None => None,
    };
    let work = move || _ = send.send((daemon.engine.answer(&question), used));
    thread::Builder::new().name("question".into()).spawn(work).map_err(Error::failed)?;
    Ok(answered.await.map_err(Error::failed)?.0)
}

async fn claim_builds(daemon: Daemon, work: Bytes) -> Answer<Json<Option<Claim>>> {
    let work: Work = serde_json::from_slice(&work).map_err(Error::failed)?;
    Ok(Json(daemon.fleet.as_ref().and_then(|fleet| builder::claim(&daemon, fleet, &work))))
}

async fn is_leased(daemon: Daemon, id: String) -> Json<bool> {
    Json(daemon.leases.is_in_use(&id))
}

/// Fails if a peer does not answer.
pub(crate) async fn is_leased_at_a_peer(daemon: &Daemon, id: &str) -> Result<bool, Error> {
    let Some(fleet) = &daemon.fleet else { return Ok(false) };
    let peers = fleet.peers.peers();
    let asked = peers.iter().map(|peer| fleet.peers.call(&peer.daemon, LEASED, id.to_owned().into()));
    Ok(try_join_all(asked).await?.iter().any(|answer| answer == "true"))
}
