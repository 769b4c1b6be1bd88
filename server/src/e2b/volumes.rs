//! Volumes, as the SDKs make and find them.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use forkling_engine::{Engine, VolumeInfo, VolumeOptions};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::daemon::Daemon;
use crate::gateway::tokens::Token;
use crate::http::{Result, parse};

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewVolume {
    name: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Volume {
    #[serde(rename = "volumeID")]
    id: String,
    name: String,
    /// For its files. It has the role of the key that got it, and ends with that key. A listing has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<String>,
}

fn with_token(daemon: &Daemon, VolumeInfo { id, name, .. }: VolumeInfo) -> Json<Volume> {
    Json(Volume { token: Some(Token::Volume.of(daemon, &id)), id, name })
}

/// Lists volumes.
#[utoipa::path(get, path = "/volumes", responses((status = 200, body = [Volume])))]
pub async fn list(daemon: Daemon) -> Result<Json<Vec<Volume>>> {
    let all = daemon.call(Engine::volumes).await?.into_iter();
    Ok(Json(all.map(|VolumeInfo { id, name, .. }| Volume { id, name, token: None }).collect()))
}

/// Makes a volume of the default size.
#[utoipa::path(post, path = "/volumes", request_body = NewVolume, responses((status = 201, body = Volume)))]
pub async fn create(daemon: Daemon, body: Bytes) -> Result<(StatusCode, Json<Volume>)> {
    let mut options = VolumeOptions::default();
    options.name = parse::<NewVolume>(&body)?.name;
    Ok((
        StatusCode::CREATED,
        with_token(&daemon, daemon.call(move |engine| engine.create_volume(options)).await?),
    ))
}

/// Describes a volume.
#[utoipa::path(get, path = "/volumes/{id}", responses((status = 200, body = Volume)))]
pub async fn inspect(daemon: Daemon, Path(id): Path<String>) -> Result<Json<Volume>> {
    Ok(with_token(&daemon, daemon.call(move |engine| engine.volume(&id)).await?))
}

/// Deletes a volume, even if a sandbox mounts it.
#[utoipa::path(delete, path = "/volumes/{id}", responses((status = 204)))]
pub async fn remove(daemon: Daemon, Path(id): Path<String>) -> Result<StatusCode> {
    daemon.call(move |engine| engine.remove_volume(&id, true)).await?;
    Ok(StatusCode::NO_CONTENT)
}
