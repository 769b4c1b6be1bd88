//! The store and the caches.

use axum::Json;
use axum::extract::State;
use forkling_engine::{Caches, Collection, Engine, Usage, Verification};

use crate::daemon::Shared;
use crate::http::refusal::Answer;

pub(super) async fn usage(State(daemon): Shared) -> Answer<Json<Usage>> {
    Ok(Json(daemon.call(Engine::usage).await?))
}

pub(super) async fn collect(State(daemon): Shared) -> Answer<Json<Collection>> {
    Ok(Json(daemon.call(Engine::collect).await?))
}

pub(super) async fn verify(State(daemon): Shared) -> Answer<Json<Verification>> {
    Ok(Json(daemon.call(Engine::verify).await?))
}

pub(super) async fn caches(State(daemon): Shared) -> Json<Caches> {
    Json(daemon.engine.caches())
}
