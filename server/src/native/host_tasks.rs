//! The two routes for the process outside the emulated host. No other client has a use for them.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use forkling_engine::{Error, HostTask};

use crate::daemon::Shared;
use crate::http::refusal::Answer;

pub(super) async fn take(State(daemon): Shared, Path(number): Path<u64>) -> Answer<Json<HostTask>> {
    Ok(Json(daemon.host_tasks.take(number)?))
}

pub(super) async fn report(State(daemon): Shared, Path(number): Path<u64>, body: Bytes) -> Answer<Json<()>> {
    let report = serde_json::from_slice(&body).map_err(Error::failed)?;
    Ok(Json(daemon.host_tasks.report(number, report)?))
}
