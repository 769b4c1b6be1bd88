//! The two routes for the process outside the emulated host. No other client has a use for them.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use forkling_engine::{Error, HostTask};

use crate::daemon::Daemon;
use crate::http::refusal::Answer;

pub async fn take(daemon: Daemon, Path(number): Path<u64>) -> Answer<Json<HostTask>> {
    Ok(Json(daemon.host_tasks.take(number)?))
}

pub async fn report(daemon: Daemon, Path(number): Path<u64>, body: Bytes) -> Answer<Json<()>> {
    let report = serde_json::from_slice(&body).map_err(Error::failed)?;
    Ok(Json(daemon.host_tasks.report(number, report)?))
}
