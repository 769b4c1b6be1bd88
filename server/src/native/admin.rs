//! The daemon itself: its health, its metrics, its store and caches, and stopping it.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use forkling_engine::{
    Caches, Collection, Confinement, Engine, Error, ErrorKind, HostTask, State as SandboxState, Usage,
    Verification,
};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api::Status;
use crate::daemon::Daemon;
use crate::http::{Answer, Refusal};
use crate::telemetry::{Label, Latency, PHASES, REQUESTS};

/// The routes that need no key.
pub(crate) fn routes() -> OpenApiRouter<Daemon> {
    OpenApiRouter::new().routes(routes!(health)).routes(routes!(ready))
}

/// Whether the daemon answers.
#[utoipa::path(get, path = "/health", security(), responses((status = 200, body = Object)))]
async fn health() -> Json<Value> {
    Json(json!({ "status": "alive" }))
}

/// Gives 503 while the daemon stops or its store fails.
#[utoipa::path(get, path = "/ready", security(), responses((status = 200, body = Object)))]
async fn ready(daemon: Daemon) -> Answer<Json<Value>> {
    let error = match daemon.engine.check_ready() {
        Ok(()) => return Ok(Json(json!({ "status": "ready" }))),
        Err(stopping) if stopping.kind() == ErrorKind::Conflict => stopping,
        // Anyone may ask, so the store's address and its words stay in the log.
        Err(_) => Error::failed("the store does not answer"),
    };
    Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, error))
}

/// Describes the daemon. Only the operator gets its process and its store.
#[utoipa::path(get, path = "/status", responses((status = 200, body = Status)))]
pub async fn status(daemon: Daemon) -> Json<Status> {
    let status = daemon.status.clone();
    Json(if daemon.caller.is_operator() { status } else { Status { pid: 0, store: None, ..status } })
}

/// Has a worker try to get out. Anything in `escapes` is a defect.
#[utoipa::path(get, path = "/confinement", responses((status = 200, body = Object)))]
pub async fn confinement(daemon: Daemon) -> Answer<Json<Confinement>> {
    Ok(Json(daemon.call(Engine::confinement).await?))
}

/// Pauses every sandbox and exits.
#[utoipa::path(post, path = "/shutdown", responses((status = 200)))]
pub async fn shut_down(daemon: Daemon) -> Answer<Json<()>> {
    stop(&daemon, Engine::shut_down).await
}

/// Pauses every sandbox, uploads all to the store and exits.
#[utoipa::path(post, path = "/drain", responses((status = 200)))]
pub async fn drain(daemon: Daemon) -> Answer<Json<()>> {
    stop(&daemon, Engine::drain).await
}

async fn stop(daemon: &Daemon, close: fn(&Engine) -> Result<(), Error>) -> Answer<Json<()>> {
    let daemon = daemon.clone();
    // In a task of its own, so that the daemon ends even if the client hangs up.
    let stopping = tokio::spawn(async move {
        daemon.door.prepare_to_stop().await;
        let closed = daemon.call(close).await;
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

/// Prometheus metrics.
#[utoipa::path(get, path = "/metrics", responses((status = 200, content_type = "application/openmetrics-text")))]
pub async fn metrics(daemon: Daemon) -> Answer<impl IntoResponse> {
    let look = |engine: &Engine| {
        let projects =
            engine.projects().into_iter().filter_map(|project| engine.in_project(&project.name).ok());
        Ok((engine.usage()?, Vec::from_iter(projects.flat_map(|own| own.list()))))
    };
    let (usage, mut sandboxes) = daemon.call(look).await?;
    // What another daemon runs is counted there.
    sandboxes.retain(|sandbox| sandbox.daemon.is_none());
    let mut registry = Registry::with_prefix("forkling");
    registry.register("phase_seconds", "Time in each operation and in each of its phases", PHASES.clone());
    registry.register("requests", "HTTP requests, by status", REQUESTS.clone());
    let by_state = Family::<Label<&'static str>, Gauge>::default();
    by_state.get_or_create(&[("state", SandboxState::Running.as_str())]).set(0);
    for sandbox in &sandboxes {
        by_state.get_or_create(&[("state", sandbox.state.as_str())]).inc();
    }
    registry.register("sandboxes", "Sandboxes, by state", by_state);
    let guests = sandboxes.iter().filter(|sandbox| sandbox.state == SandboxState::Running);
    let guest_bytes = guests.map(|guest| guest.shape.memory_bytes).sum();
    for (name, help, bytes) in [
        ("store_bytes", "Files in the store", usage.stored_bytes),
        ("store_available_bytes", "What the store's file system has left", usage.available_bytes),
        ("layer_memory_bytes", "Layers in RAM", usage.resident_bytes),
        ("guest_memory_bytes", "The memory that running guests may grow to", guest_bytes),
        ("host_available_memory_bytes", "The memory that is left for them", usage.available_memory_bytes),
    ] {
        registry.register(name, help, ConstGauge::new(bytes.cast_signed()));
    }
    let queued = ConstGauge::new(daemon.queues.total() as u64);
    registry.register("queued_requests", "Requests in the queues of sandboxes", queued);
    let traffic = Family::<Label<&'static str>, Counter>::default();
    for (direction, bytes) in ["read", "written"].into_iter().zip(daemon.engine.store_traffic()) {
        traffic.get_or_create(&[("direction", direction)]).inc_by(bytes);
    }
    registry.register("bucket_bytes", "Objects read from the bucket and written to it", traffic);
    let mut text = String::new();
    encode(&mut text, &registry).map_err(Error::failed)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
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
