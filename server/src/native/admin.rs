//! The daemon itself: its health, its store and caches, and stopping it.

use std::sync::atomic::Ordering::SeqCst;

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use forkling_engine::{
    Caches, Collection, Confinement, Engine, Error, ErrorKind, HostTask, PeerStatus, Transport, Usage,
    Verification,
};
use serde_json::{Value, json};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api::Status;
use crate::daemon::Daemon;
use crate::daemon::fleet::Fleet;
use crate::http::{Answer, Refusal};
use crate::telemetry::Latency;

/// The routes that need no key.
pub(crate) fn routes() -> OpenApiRouter<Daemon> {
    OpenApiRouter::new().routes(routes!(health)).routes(routes!(ready))
}

/// Whether the daemon answers.
#[utoipa::path(get, path = "/health", security(), responses((status = 200, body = Object)))]
async fn health() -> Json<Value> {
    Json(json!({ "status": "alive" }))
}

/// Gives 503 while the daemon looks for its peers, while it stops, and while neither its store nor a peer answers.
#[utoipa::path(get, path = "/ready", security(), responses((status = 200, body = Object)))]
async fn ready(daemon: Daemon) -> Answer<Json<Value>> {
    let fleet = daemon.fleet.as_ref();
    // An outage of the store must not take all daemons, and so their running guests, out of the load balancer.
    let serves_on = |fleet: &Fleet| !fleet.peers.peers().is_empty() || fleet.peers.unreachable() == 0;
    let error = match daemon.engine.check_ready() {
        Err(stopping) if stopping.kind() == ErrorKind::Conflict => stopping,
        // Anyone may ask, so the store's address and its words stay in the log.
        Err(_) if !fleet.is_some_and(serves_on) => Error::failed("the store does not answer"),
        _ if fleet.is_some_and(Fleet::is_draining) => Error::failed("the daemon is draining"),
        _ if fleet.is_some_and(|fleet| !fleet.is_ready.load(SeqCst)) => {
            Error::failed("the daemon is looking for its peers")
        }
        _ => return Ok(Json(json!({ "status": "ready" }))),
    };
    Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, error))
}

/// Describes the daemon. Only the operator gets its process and its store.
#[utoipa::path(get, path = "/status", responses((status = 200, body = Status)))]
pub async fn status(daemon: Daemon) -> Json<Status> {
    let status = daemon.status.clone();
    Json(if daemon.caller.is_operator() { status } else { Status { pid: 0, store: None, ..status } })
}

/// The daemons of its fleet that answer, with this one first.
#[utoipa::path(get, path = "/daemons", responses((status = 200, body = [PeerStatus])))]
pub async fn daemons(daemon: Daemon) -> Json<Vec<PeerStatus>> {
    let peers = daemon.fleet.iter().flat_map(|fleet| fleet.peers.peers());
    Json([daemon.engine.peer_status()].into_iter().chain(peers).collect())
}

/// Has a worker try to get out. Anything in `escapes` is a defect.
#[utoipa::path(get, path = "/confinement", responses((status = 200, body = Object)))]
pub async fn confinement(daemon: Daemon) -> Answer<Json<Confinement>> {
    Ok(Json(daemon.call(Engine::confinement).await?))
}

/// Pauses every sandbox, or in a fleet hands it over, and exits.
#[utoipa::path(post, path = "/shutdown", responses((status = 200)))]
pub async fn shut_down(daemon: Daemon) -> Answer<Json<()>> {
    stop(&daemon, Engine::shut_down).await
}

/// The same, but it exits only once the store has everything.
#[utoipa::path(post, path = "/drain", responses((status = 200)))]
pub async fn drain(daemon: Daemon) -> Answer<Json<()>> {
    stop(&daemon, Engine::drain).await
}

async fn stop(daemon: &Daemon, close: fn(&Engine) -> Result<(), Error>) -> Answer<Json<()>> {
    let daemon = daemon.clone();
    // In a task of its own, so that the daemon ends even if the client hangs up.
    let stopping = tokio::spawn(async move {
        daemon.door.prepare_to_stop().await;
        let closed = match &daemon.fleet {
            Some(fleet) => crate::fleet::drain(&daemon, fleet, close).await,
            None => daemon.call(close).await,
        };
        if closed.is_ok() {
            daemon.stopped.notify_one()
        } else {
            daemon.door.reopen()
        }
        closed
    });
    Ok(Json(stopping.await.map_err(Error::failed)??))
}

/// Hands a task to the process outside the emulated host. No other client has a use for it.
#[utoipa::path(get, path = "/host_tasks/{id}", responses((status = 200, body = Object)))]
pub async fn take_task(daemon: Daemon, Path(number): Path<u64>) -> Answer<Json<HostTask>> {
    Ok(Json(daemon.host_tasks.take(number)?))
}

/// Takes that process's report on a task.
#[utoipa::path(post, path = "/host_tasks/{id}", request_body = Object, responses((status = 200)))]
pub async fn report_task(daemon: Daemon, Path(number): Path<u64>, body: Bytes) -> Answer<Json<()>> {
    let report = serde_json::from_slice(&body).map_err(|error| Error::new(ErrorKind::Invalid, error))?;
    Ok(Json(daemon.host_tasks.report(number, report)?))
}

/// What the project's things take up in the store. The operator gets the whole home's totals.
#[utoipa::path(get, path = "/store", responses((status = 200, body = Usage)))]
pub async fn usage(daemon: Daemon) -> Answer<Json<Usage>> {
    let mut usage = daemon.call(Engine::usage).await?;
    if !daemon.caller.is_operator() {
        let report = daemon.call(|engine| engine.report(&Default::default())).await?;
        usage.stored_bytes = report.iter().map(|row| row.stored_bytes).sum();
        usage.resident_bytes = 0;
    }
    Ok(Json(usage))
}

/// Frees what nothing needs.
#[utoipa::path(post, path = "/store/collect", responses((status = 200, body = Collection)))]
pub async fn collect(daemon: Daemon) -> Answer<Json<Collection>> {
    Ok(Json(daemon.call(Engine::collect).await?))
}

/// Checks all that is stored.
#[utoipa::path(post, path = "/store/verify", responses((status = 200, body = Verification)))]
pub async fn verify(daemon: Daemon) -> Answer<Json<Verification>> {
    Ok(Json(daemon.call(Engine::verify).await?))
}

/// The times of the latest operations and of their phases.
#[utoipa::path(get, path = "/latencies", responses((status = 200, body = [Latency])))]
pub async fn latencies() -> Json<Vec<Latency>> {
    Json(crate::telemetry::latencies())
}

/// The memory that is held to make starts quick.
#[utoipa::path(get, path = "/caches", responses((status = 200, body = Caches)))]
pub async fn caches(daemon: Daemon) -> Json<Caches> {
    Json(daemon.engine.caches())
}
