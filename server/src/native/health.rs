//! The daemon itself: whether it is well, and stopping it.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use forkling_engine::{Confinement, Engine, Error, ErrorKind};
use serde_json::{Value, json};

use crate::daemon::{Daemon, Shared};
use crate::http::refusal::{Answer, Refusal};

/// The routes that need no key.
pub(crate) fn routes() -> Router<Arc<Daemon>> {
    Router::new().route("/health", get(health)).route("/ready", get(ready))
}

async fn health() -> Json<Value> {
    Json(json!({ "status": "alive" }))
}

async fn ready(State(daemon): Shared) -> Answer<Json<Value>> {
    let error = match daemon.engine.check_ready() {
        Ok(()) => return Ok(Json(json!({ "status": "ready" }))),
        Err(stopping) if stopping.kind() == ErrorKind::Conflict => stopping,
        // Anyone may ask, so the store's address and its words stay in the log.
        Err(_) => Error::failed("the store does not answer"),
    };
    Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, error))
}

pub(super) async fn confinement(State(daemon): Shared) -> Answer<Json<Confinement>> {
    Ok(Json(daemon.call(Engine::confinement).await?))
}

pub(super) async fn shut_down(State(daemon): Shared) -> Answer<Json<()>> {
    stop(&daemon, Engine::shut_down).await
}

pub(super) async fn drain(State(daemon): Shared) -> Answer<Json<()>> {
    stop(&daemon, Engine::drain).await
}

async fn stop(daemon: &Arc<Daemon>, close: fn(&Engine) -> Result<(), Error>) -> Answer<Json<()>> {
    let own = daemon.clone();
    // On the engine's thread, so that the daemon ends even if the client hangs up.
    Ok(Json(daemon.call(move |engine| close(engine).map(|()| own.stopped.notify_one())).await?))
}
