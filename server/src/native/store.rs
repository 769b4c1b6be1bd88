//! The store and the caches.

use axum::Json;
use forkling_engine::{Caches, Collection, Engine, Usage, Verification};

use crate::daemon::Daemon;
use crate::http::refusal::Answer;

/// What the store takes up.
#[utoipa::path(get, path = "/store", responses((status = 200, body = Usage)))]
pub async fn usage(daemon: Daemon) -> Answer<Json<Usage>> {
    Ok(Json(daemon.call(Engine::usage).await?))
}

/// Frees what nothing needs.
#[utoipa::path(post, path = "/store/collect", responses((status = 200, body = Collection)))]
pub async fn collect(daemon: Daemon) -> Answer<Json<Collection>> {
    Ok(Json(daemon.call(Engine::collect).await?))
}

/// Checks all that is stored.
#[utoipa::path(post, path = "/store/verify", responses((status = 200, body = Verification)))]
pub async fn verify(daemon: Daemon) -> Answer<Json<Verification>> {
    Ok(Json(daemon.call(Engine::verify).await?))
}

/// The memory that is held to make starts quick.
#[utoipa::path(get, path = "/caches", responses((status = 200, body = Caches)))]
pub async fn caches(daemon: Daemon) -> Json<Caches> {
    Json(daemon.engine.caches())
}
