//! Snapshots, which are checkpoints. A snapshot's id serves as a template's.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use forkling_engine::CheckpointOptions;

use super::describe::{ListedSnapshot, snapshot, untagged};
use super::{options, sandboxes};
use crate::daemon::Daemon;
use crate::http::parse::parse;
use crate::http::problem::{Problem, Result};

/// Takes a snapshot.
#[utoipa::path(
    post, path = "/sandboxes/{id}/snapshots",
    request_body = options::Snapshot,
    responses((status = 201, body = ListedSnapshot)),
)]
pub async fn create(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Result<impl IntoResponse> {
    let request: options::Snapshot = parse(&body)?;
    let id = sandboxes::find(&daemon, &id).await?.id;
    let mut options = CheckpointOptions::default();
    options.name = request.name.as_deref().map(|name| untagged(name).to_owned());
    // Or it would hide that template from the SDKs.
    if let Some(name) = options.name.clone()
        && daemon.call(move |engine| engine.options_for(&name)).await.is_ok()
    {
        return Err(Problem::conflict("that name belongs to a template; choose another"));
    }
    options.wait = true;
    options.replace = true;
    options.files_only = request.memory == Some(false);
    daemon.wait_until_free(id.as_str()).await?;
    let checkpoint = daemon.call(move |engine| engine.checkpoint(id.as_str(), options)).await?;
    Ok((StatusCode::CREATED, Json(snapshot(&checkpoint))))
}
