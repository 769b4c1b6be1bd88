//! One daemon's metrics, for Prometheus.

use axum::http::header;
use axum::response::IntoResponse;
use forkling_engine::{Engine, Error, State, Transport};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::daemon::Daemon;
use crate::daemon::fleet::Fleet;
use crate::http::Answer;
use crate::telemetry::{Label, PHASES, REQUESTS};

/// Prometheus metrics.
#[utoipa::path(get, path = "/metrics", responses((status = 200, content_type = "application/openmetrics-text")))]
pub async fn metrics(daemon: Daemon) -> Answer<impl IntoResponse> {
    let look = |engine: &Engine| {
        let projects =
            engine.projects().into_iter().filter_map(|project| engine.in_project(&project.name).ok());
        Ok((engine.usage()?, Vec::from_iter(projects.flat_map(|own| own.list()))))
    };
    let (usage, mut sandboxes) = daemon.call(look).await?;
    let own = daemon.engine.peer_status();
    // What another daemon runs is counted there.
    sandboxes.retain(|sandbox| sandbox.daemon.as_ref().is_none_or(|daemon| *daemon == own.daemon));
    let mut registry = Registry::with_prefix("forkling");
    registry.register("phase_seconds", "Time in each operation and in each of its phases", PHASES.clone());
    registry.register("requests", "HTTP requests, by status", REQUESTS.clone());
    let by_state = Family::<Label<&'static str>, Gauge>::default();
    by_state.get_or_create(&[("state", State::Running.as_str())]).set(0);
    for sandbox in &sandboxes {
        by_state.get_or_create(&[("state", sandbox.state.as_str())]).inc();
    }
    registry.register("sandboxes", "Sandboxes, by state", by_state);
    for (name, help, bytes) in [
        ("store_bytes", "Files in the store", usage.stored_bytes),
        ("store_available_bytes", "What the store's file system has left", usage.available_bytes),
        ("layer_memory_bytes", "Layers in RAM", usage.resident_bytes),
        ("guest_memory_bytes", "The memory that running guests may grow to", own.reserved_memory_bytes),
        ("memory_bytes", "The memory that the daemon has", own.memory_bytes),
        ("host_available_memory_bytes", "The memory that is left for them", usage.available_memory_bytes),
    ] {
        registry.register(name, help, ConstGauge::new(bytes.cast_signed()));
    }
    let ratio = "The memory that running guests may grow to, as a share of the daemon's";
    registry.register("reserved_memory_ratio", ratio, ConstGauge::new(own.load()));
    let queued = ConstGauge::new(daemon.queues.total() as u64);
    registry.register("queued_requests", "Requests in the queues of sandboxes", queued);
    add_bucket(&mut registry, &daemon);
    daemon.fleet.iter().for_each(|fleet| add_fleet(&mut registry, &daemon, fleet));
    let mut text = String::new();
    encode(&mut text, &registry).map_err(Error::failed)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

fn counters(
    label: &'static str,
    counts: impl IntoIterator<Item = (&'static str, u64)>,
) -> Family<Label<&'static str>, Counter> {
    let family = Family::<_, Counter>::default();
    counts.into_iter().for_each(|(value, count)| _ = family.get_or_create(&[(label, value)]).inc_by(count));
    family
}

fn add_bucket(registry: &mut Registry, Daemon { engine, .. }: &Daemon) {
    let traffic = counters("direction", ["read", "written"].into_iter().zip(engine.store_traffic()));
    registry.register("bucket_bytes", "Objects read from the bucket and written to it", traffic);
    registry.register(
        "bucket_requests",
        "Requests to the bucket",
        counters("method", engine.store_requests()),
    );
    let is_reachable = ConstGauge::new(i64::from(engine.reaches_store()));
    registry.register("store_reachable", "Whether the bucket, if there is one, answers", is_reachable);
    let unpublished = ConstGauge::new(engine.unpublished() as u64);
    registry.register(
        "unpublished_records",
        "Sandboxes, checkpoints and tags that wait for the bucket",
        unpublished,
    );
}

fn add_fleet(registry: &mut Registry, daemon: &Daemon, fleet: &Fleet) {
    let peers = fleet.peers.peers();
    let draining = peers.iter().filter(|peer| peer.is_draining).count();
    let by_state = Family::<Label<&'static str>, Gauge>::default();
    for (state, count) in [
        ("ready", peers.len() - draining),
        ("draining", draining),
        ("unreachable", fleet.peers.unreachable()),
    ] {
        by_state.get_or_create(&[("state", state)]).set(count.try_into().unwrap_or(i64::MAX));
    }
    registry.register("peers", "The other daemons, by state", by_state);
    registry.register("forwarded_requests", "Requests passed to a peer", fleet.forwarded.clone());
    for outcome in ["moved", "paused"] {
        drop(fleet.hand_overs.get_or_create(&[("outcome", outcome)]));
    }
    registry.register(
        "hand_overs",
        "Sandboxes that a drain has moved, or left paused",
        fleet.hand_overs.clone(),
    );
    let recoveries = ConstCounter::new(daemon.engine.recoveries());
    registry.register(
        "recoveries",
        "Sandboxes of lost daemons that went back to a recovery point here",
        recoveries,
    );
}
