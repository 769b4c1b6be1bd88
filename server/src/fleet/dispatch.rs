//! Finds the daemon for a request, and serves it here or forwards it.

use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::Response;
use forkling_engine::{Engine, Error, ErrorKind, Location, Match, Routing};
use futures_util::future::OptionFuture;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::builder::{self, Work};
use super::tracking::while_served;
use crate::daemon::Daemon;
use crate::daemon::fleet::Fleet;
use crate::http::{Answer, Refusal};
use crate::peers::{Forwarded, forward};

/// Daemons that disagree for a moment pass a request on at most so often.
const MAX_HOPS: u8 = 4;
/// For a daemon that is out of reach. That covers its lease, and is within the SDKs' minute.
const PATIENCE: Duration = Duration::from_secs(55);
const RETRY: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];

/// What decides a request's daemon.
#[derive(Clone)]
pub(crate) enum Subject {
    /// A sandbox or a checkpoint, how it is named, and whether a guest may start from it.
    Named {
        reference: String,
        by: Match,
        may_start: bool,
    },
    /// A new sandbox. `unless` may name one that exists, or the checkpoint to fork, and then that decides.
    New {
        unless: Option<(String, bool)>,
        affinity: Option<String>,
    },
    Builds(Work),
    /// What one daemon keeps in its RAM for all.
    Fixed(&'static str),
}

/// A request that is to be served here.
pub(crate) struct Served {
    pub request: Request,
    /// That of its sandbox or checkpoint, in a fleet.
    pub id: Option<String>,
}

async fn locate_named(daemon: &Daemon, fleet: &Fleet, reference: &str, routing: Routing) -> Answer<Location> {
    if let Some(location) = daemon.engine.locate_quickly(reference, routing) {
        return Ok(location);
    }
    let permits = Some(fleet.lookups_without_a_key.clone()).filter(|_| routing.by == Match::Id);
    let permit = OptionFuture::from(permits.map(Semaphore::acquire_owned)).await;
    let reference = reference.to_owned();
    let locate = move |engine: &Engine| {
        // Held here, since the search goes on if the client hangs up.
        let _permit = permit;
        engine.locate(&reference, routing)
    };
    Ok(daemon.call(locate).await?)
}

async fn locate(daemon: &Daemon, fleet: &Fleet, subject: &Subject, was_forwarded: bool) -> Answer<Location> {
    Ok(match subject {
        Subject::Named { reference, by, may_start } => {
            locate_named(daemon, fleet, reference, Routing { by: *by, may_start: *may_start, was_forwarded })
                .await?
        }
        Subject::New { unless, affinity } => {
            if let Some((reference, may_start)) = unless {
                let routing = Routing { by: Match::Exact, may_start: *may_start, was_forwarded };
                let location = locate_named(daemon, fleet, reference, routing).await?;
                if location != Location::Here(None) {
                    return Ok(location);
                }
            }
            daemon.engine.place(affinity.as_deref(), was_forwarded)
        }
        Subject::Builds(_) | Subject::Fixed(_) if was_forwarded => Location::Here(None),
        Subject::Builds(work) => builder::locate(daemon, fleet, work).await,
        Subject::Fixed(name) => daemon.engine.peer_for(name).map_or(Location::Here(None), Location::Peer),
    })
}

/// `serve` serves it here. With `body`, which is then not in `request`, it can be sent to a second daemon.
pub(crate) async fn dispatch<F: Future<Output = Response>>(
    daemon: &Daemon,
    subject: Subject,
    (request, body): (Request, Option<Bytes>),
    serve: impl Fn(Served) -> F,
) -> Answer<Response> {
    let Some(fleet) = &daemon.fleet else { return Ok(serve(Served { request, id: None }).await) };
    let hops = request.extensions().get::<Forwarded>().map_or(0, |forwarded| forwarded.hops);
    let (parts, stream) = request.into_parts();
    let copy = body.map(|body| (parts.clone(), body));
    let again = || copy.clone().map(|(parts, body): (Parts, Bytes)| Request::from_parts(parts, body.into()));
    let mut request = again().unwrap_or_else(|| Request::from_parts(parts, Body::new(stream)));
    let (began, mut was_forwarded) = (Instant::now(), hops > 0);
    loop {
        let away = match locate(daemon, fleet, &subject, was_forwarded).await? {
            Location::Here(None) => return Ok(serve(Served { request, id: None }).await),
            Location::Here(Some(id)) => {
                let used = fleet.uses.enter(&id).await;
                let is_elsewhere = async || {
                    locate(daemon, fleet, &subject, true)
                        .await
                        .is_ok_and(|now| !matches!(now, Location::Here(_)))
                };
                // It may have been handed over before it was counted.
                if fleet.is_draining() && is_elsewhere().await {
                    was_forwarded = true;
                    continue;
                }
                let response =
                    while_served(used, request, |request| serve(Served { request, id: Some(id) })).await;
                // Another daemon may have taken it since.
                let may_have_lost =
                    [StatusCode::CONFLICT, StatusCode::BAD_REQUEST].contains(&response.status());
                let has_lost =
                    may_have_lost && copy.is_some() && began.elapsed() < PATIENCE && is_elsewhere().await;
                let Some(again) = again().filter(|_| has_lost) else { return Ok(response) };
                (request, was_forwarded) = (again, true);
                continue;
            }
            Location::Peer(peer) if hops < MAX_HOPS => {
                let is_harmless = request.method() == Method::GET;
                fleet.forwarded.inc();
                let failure = match forward(&fleet.peers, &peer, request).await {
                    Ok(response) => return Ok(response),
                    Err(failure) => failure,
                };
                request = failure
                    .unsent
                    .or_else(|| again().filter(|_| is_harmless))
                    .ok_or_else(|| cut_off(&peer, &failure.why))?;
                peer
            }
            // The daemons disagree, which passes once this one has read the record again.
            Location::Peer(peer) | Location::Away(peer) => peer,
        };
        ensure!(began.elapsed() < PATIENCE, out_of_reach(&away));
        sleep((began.elapsed() / 4).clamp(RETRY[0], RETRY[1])).await;
    }
}

fn cut_off(daemon: &str, why: &str) -> Refusal {
    let message =
        format!("the daemon {daemon} was lost during the request, which may have been carried out: {why}");
    Refusal(StatusCode::BAD_GATEWAY, Error::failed(message))
}

fn out_of_reach(daemon: &str) -> Error {
    Error::new(
        ErrorKind::Exhausted,
        format!("the daemon {daemon} has it, and is out of reach; try again shortly"),
    )
}

/// Fails once for a sandbox that has gone back to a recovery point, so that no caller takes that for its latest state.
pub(crate) async fn refuse_if_gone_back(daemon: &Daemon, id: &str) -> Answer<()> {
    if !daemon.engine.has_gone_back(id) {
        return Ok(());
    }
    let own = id.to_owned();
    let Some(notice) = daemon.call(move |engine| engine.take_notice(&own)).await? else { return Ok(()) };
    let message =
        format!("sandbox {id}: {notice}; this request was not carried out, and the next one will be");
    Err(Error::new(ErrorKind::WentBack, message).into())
}
