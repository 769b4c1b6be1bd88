//! The daemon's log, and its Prometheus metrics.

use std::sync::LazyLock;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::header;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use forkling_engine::{Error, State as SandboxState};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tracing::Subscriber;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

use crate::api::{Answer, Shared};

type Label<T> = [(&'static str, T); 1];

static PHASES: LazyLock<Family<Label<&'static str>, Histogram>> = LazyLock::new(|| {
    Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.000_125, 2.0, 20)))
});
static REQUESTS: LazyLock<Family<Label<u16>, Counter>> = LazyLock::new(Family::default);

/// Sends the log to standard error, as text or as one JSON object a line, and starts timing the engine's phases.
pub fn start_telemetry(json: bool, level: LevelFilter) {
    let log = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let log = if json {
        log.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed()
    } else {
        log.boxed()
    };
    // The S3 client tells of every retry, and the HTTP clients under it of every frame.
    let others = level.min(LevelFilter::WARN);
    let log = log.with_filter(filter_fn(move |about| {
        about.is_event()
            && *about.level() <= if about.target().starts_with("forkling") { level } else { others }
    }));
    let phases =
        Phases.with_filter(filter_fn(|about| about.is_span() && about.target().starts_with("forkling")));
    tracing_subscriber::registry().with(log).with(phases).init();
}

/// The engine marks its operations and their phases as spans.
struct Phases;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Phases {
    fn on_new_span(&self, _: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        context.span(id).inspect(|span| span.extensions_mut().insert(Instant::now()));
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        if let Some(span) = context.span(&id)
            && let Some(start) = span.extensions().get::<Instant>()
        {
            PHASES.get_or_create(&[("phase", span.name())]).observe(start.elapsed().as_secs_f64());
        }
    }
}

/// Headers and the query are left out, since they carry keys and signatures.
pub(crate) async fn log_request(request: Request, next: Next) -> Response {
    let (method, uri, start) = (request.method().clone(), request.uri().clone(), Instant::now());
    let response = next.run(request).await;
    let (status, ms) = (response.status().as_u16(), start.elapsed().as_secs_f64() * 1000.0);
    REQUESTS.get_or_create(&[("status", status)]).inc();
    tracing::debug!(%method, path = uri.path(), status, ms, "request");
    response
}

pub(crate) async fn metrics(State(daemon): Shared) -> Answer<Response> {
    let (usage, mut sandboxes) = daemon.call(|engine| Ok((engine.usage()?, engine.list()))).await?;
    // What another daemon runs is counted there.
    sandboxes.retain(|sandbox| sandbox.daemon.is_none());
    let mut registry = Registry::with_prefix("forkling");
    registry.register("phase_seconds", "Time in each operation and in each of its phases", PHASES.clone());
    registry.register("requests", "HTTP requests, by status", REQUESTS.clone());
    let by_state = Family::<Label<&'static str>, Gauge>::default();
    by_state.get_or_create(&[("state", SandboxState::Running.as_str())]).set(0);
    sandboxes
        .iter()
        .for_each(|sandbox| _ = by_state.get_or_create(&[("state", sandbox.state.as_str())]).inc());
    registry.register("sandboxes", "Sandboxes, by state", by_state);
    let guests = sandboxes.iter().filter(|sandbox| sandbox.state == SandboxState::Running);
    for (name, help, bytes) in [
        ("store_bytes", "Files in the store", usage.stored_bytes),
        ("store_available_bytes", "What the store's file system has left", usage.available_bytes),
        ("layer_memory_bytes", "Layers in RAM", usage.resident_bytes),
        (
            "guest_memory_bytes",
            "The memory that running guests may grow to",
            guests.map(|guest| guest.shape.memory_bytes).sum(),
        ),
        ("host_available_memory_bytes", "The memory that is left for them", usage.available_memory_bytes),
    ] {
        registry.register(name, help, ConstGauge::new(bytes.cast_signed()));
    }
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
