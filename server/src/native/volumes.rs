//! Volumes. Their files are reached through E2B's routes, which take a key too.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::Uri;
use forkling_engine::{Engine, VolumeInfo, VolumeOptions};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::api::Resize;
use crate::daemon::Daemon;
use crate::http::{Answer, parse, query};

/// Lists volumes.
#[utoipa::path(get, path = "/volumes", responses((status = 200, body = [VolumeInfo])))]
pub async fn list(daemon: Daemon) -> Answer<Json<Vec<VolumeInfo>>> {
    Ok(Json(daemon.call(Engine::volumes).await?))
}

/// Makes an empty volume.
#[utoipa::path(post, path = "/volumes", request_body = VolumeOptions, responses((status = 200, body = VolumeInfo)))]
pub async fn create(daemon: Daemon, body: Bytes) -> Answer<Json<VolumeInfo>> {
    let options = parse(&body)?;
    Ok(Json(daemon.call(move |engine| engine.create_volume(options)).await?))
}

/// Describes a volume.
#[utoipa::path(get, path = "/volumes/{id}", responses((status = 200, body = VolumeInfo)))]
pub async fn inspect(daemon: Daemon, Path(id): Path<String>) -> Answer<Json<VolumeInfo>> {
    Ok(Json(daemon.call(move |engine| engine.volume(&id)).await?))
}

/// Changes the most that a volume may hold.
#[utoipa::path(patch, path = "/volumes/{id}", request_body = Resize, responses((status = 200, body = VolumeInfo)))]
pub async fn resize(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Answer<Json<VolumeInfo>> {
    let Resize { size_bytes } = parse(&body)?;
    Ok(Json(daemon.call(move |engine| engine.resize_volume(&id, size_bytes)).await?))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Removal {
    /// Even if a sandbox mounts it.
    force: bool,
}

/// Deletes a volume and its files.
#[utoipa::path(delete, path = "/volumes/{id}", params(Removal), responses((status = 200)))]
pub async fn remove(daemon: Daemon, Path(id): Path<String>, uri: Uri) -> Answer<Json<()>> {
    let Removal { force } = query(&uri)?;
    Ok(Json(daemon.call(move |engine| engine.remove_volume(&id, force)).await?))
}
