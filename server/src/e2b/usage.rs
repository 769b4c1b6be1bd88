//! A sandbox's own metrics. It is measured only when someone asks, so that an idle guest stays asleep.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Path;
use axum::http::{StatusCode, Uri};
use axum::{Extension, Json};
use forkling_protocol::{Metrics, Reply, Request};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use utoipa::IntoParams;

use super::{describe, sandboxes};
use crate::daemon::Daemon;
use crate::gateway::{Conversation, Target, unexpected};
use crate::http::{Problem, Result, query};

const KEPT: usize = 360;
/// The time over which the first sample's processor use is taken. Later ones cover the time since the last.
const FIRST_WINDOW: Duration = Duration::from_millis(100);
const AGENT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(super) struct Sample {
    second: i64,
    metrics: Metrics,
    cpu_percent: f64,
}

/// Each sandbox's samples, oldest first.
pub(super) type History = Extension<Arc<Mutex<HashMap<String, VecDeque<Sample>>>>>;

async fn measure(target: &Target) -> Result<Metrics> {
    match timeout(AGENT_TIMEOUT, Conversation::ask(target, Request::Metrics)).await {
        Ok(Ok(Reply::Metrics(metrics))) => Ok(metrics),
        Ok(other) => other.and(Err(unexpected())),
        Err(_) => Err(Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "the guest's agent does not answer")),
    }
}

async fn take_sample(history: &History, target: &Target) -> Result<()> {
    let second = Timestamp::now().as_second();
    let last = history.lock().get(target.id()).and_then(|samples| samples.back().copied());
    let before = match last {
        Some(last) if last.second == second => return Ok(()),
        Some(last) => last.metrics,
        None => {
            let first = measure(target).await?;
            sleep(FIRST_WINDOW).await;
            first
        }
    };
    let metrics = measure(target).await?;
    let busy = metrics.cpu_busy_ticks.saturating_sub(before.cpu_busy_ticks);
    let all = metrics.cpu_ticks.saturating_sub(before.cpu_ticks);
    let mut history = history.lock();
    if last.is_none() {
        history.retain(|id, _| target.daemon.engine.project_of(id).is_some());
    }
    let samples = history.entry(target.id().to_owned()).or_default();
    samples.drain(..samples.len().saturating_sub(KEPT - 1));
    let cpu_percent = 100.0 * busy.min(all) as f64 / all.max(1) as f64;
    samples.push_back(Sample { second, metrics, cpu_percent });
    Ok(())
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Range {
    start: Option<i64>,
    end: Option<i64>,
}

/// The guest's own metrics.
#[utoipa::path(get, path = "/metrics", params(Range), responses((status = 200, body = [Object])))]
pub async fn metrics(daemon: Daemon, kept: History, Path(id): Path<String>, uri: Uri) -> Result<Json<Value>> {
    let Range { start, end } = query(&uri)?;
    let target = Target { info: sandboxes::find(&daemon, &id).await?.into(), daemon };
    if target.info.state == forkling_engine::State::Running {
        take_sample(&kept, &target).await?;
    }
    let describe = |Sample { second, metrics, cpu_percent }: &Sample| {
        json!({
            "timestamp": describe::time(second.cast_unsigned() * 1000), "timestampUnix": second,
            "cpuCount": target.info.shape.cpus, "cpuUsedPct": cpu_percent,
            "memUsed": metrics.memory_used_bytes, "memTotal": metrics.memory_bytes, "memCache": metrics.memory_cache_bytes,
            "diskUsed": metrics.disk_used_bytes, "diskTotal": metrics.disk_bytes,
        })
    };
    let range = start.unwrap_or(0)..=end.unwrap_or(i64::MAX);
    let history = kept.lock();
    let samples = history.get(target.id()).into_iter().flatten();
    Ok(Json(samples.filter(|sample| range.contains(&sample.second)).map(describe).collect()))
}
