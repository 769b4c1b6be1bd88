//! The daemon's Prometheus metrics.

use axum::http::header;
use axum::response::{IntoResponse, Response};
use forkling_engine::{Error, State as SandboxState};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::daemon::Daemon;
use crate::http::refusal::Answer;
use crate::telemetry::{Label, PHASES, REQUESTS};

/// Prometheus metrics.
#[utoipa::path(
    get, path = "/metrics",
    responses((status = 200, content_type = "application/openmetrics-text")),
)]
pub async fn metrics(daemon: Daemon) -> Answer<Response> {
    let (usage, mut sandboxes) = daemon.call(|engine| Ok((engine.usage()?, engine.list()))).await?;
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
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        .into_response())
}
