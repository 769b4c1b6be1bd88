//! The daemon's log, and the counters that its metrics report.

use std::collections::{BTreeMap, VecDeque};
use std::sync::LazyLock;
use std::time::Instant;

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tracing::Subscriber;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

pub(crate) type Label<T> = [(&'static str, T); 1];

pub(crate) static PHASES: LazyLock<Family<Label<&'static str>, Histogram>> = LazyLock::new(|| {
    Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.000_125, 2.0, 20)))
});
pub(crate) static REQUESTS: LazyLock<Family<Label<u16>, Counter>> = LazyLock::new(Family::default);

/// The latest times of each phase, in milliseconds. The histograms' buckets are too coarse to show.
static RECENT: Mutex<BTreeMap<&str, VecDeque<f64>>> = Mutex::new(BTreeMap::new());
const MOST_RECENT: usize = 256;

/// The latest times of one operation or phase.
#[derive(serde::Serialize, utoipa::ToSchema)]
pub(crate) struct Latency {
    phase: &'static str,
    /// At most 256, since the daemon started.
    samples: usize,
    p50_ms: f64,
    p99_ms: f64,
}

pub(crate) fn latencies() -> Vec<Latency> {
    let recent = RECENT.lock().clone();
    let summarise = |(phase, times): (_, VecDeque<f64>)| {
        let mut times = Vec::from(times);
        times.sort_by(f64::total_cmp);
        let [p50_ms, p99_ms] = [50, 99].map(|percent| times[(times.len() * percent).div_ceil(100) - 1]);
        Latency { phase, samples: times.len(), p50_ms, p99_ms }
    };
    recent.into_iter().map(summarise).collect()
}

/// Sends the log to standard error, as text or as one JSON object a line, and starts timing the engine's phases.
pub fn start_telemetry(json: bool, level: LevelFilter) {
    let log = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let log = match json {
        true => log.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed(),
        false => log.boxed(),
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
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(Instant::now());
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        if let Some(span) = context.span(&id)
            && let Some(start) = span.extensions().get::<Instant>()
        {
            let seconds = start.elapsed().as_secs_f64();
            PHASES.get_or_create(&[("phase", span.name())]).observe(seconds);
            let mut recent = RECENT.lock();
            let times = recent.entry(span.name()).or_default();
            times.truncate(MOST_RECENT - 1);
            times.push_front(seconds * 1000.0);
        }
    }
}

/// Headers and the query are left out, since they carry keys and signatures.
pub(crate) async fn log_request(request: Request, next: Next) -> Response {
    let method = request.method().clone();
    let uri = request.uri().clone();
    let start = Instant::now();
    let response = next.run(request).await;
    let status = response.status().as_u16();
    let ms = start.elapsed().as_secs_f64() * 1000.0;
    REQUESTS.get_or_create(&[("status", status)]).inc();
    tracing::debug!(%method, path = uri.path(), status, ms, "request");
    response
}
