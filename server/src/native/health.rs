//! The daemon itself: whether it is well, and stopping it.

use axum::Json;
use axum::http::StatusCode;
use forkling_engine::{Confinement, Engine, Error, ErrorKind};
use serde_json::{Value, json};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::daemon::Daemon;
use crate::http::refusal::{Answer, Refusal};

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
    let own = daemon.clone();
    // On the engine's thread, so that the daemon ends even if the client hangs up.
    Ok(Json(daemon.call(move |engine| close(engine).map(|()| own.stopped.notify_one())).await?))
}
