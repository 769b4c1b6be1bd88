//! Projects, their keys and their usage.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::Uri;
use forkling_engine::{KeyInfo, KeyOptions, NewKey, ProjectInfo, Quota, ReportOptions, ReportRow};

use crate::api::NewProject;
use crate::daemon::Daemon;
use crate::http::{Answer, parse, query};

/// Lists projects.
#[utoipa::path(get, path = "/projects", responses((status = 200, body = [ProjectInfo])))]
pub async fn list(daemon: Daemon) -> Json<Vec<ProjectInfo>> {
    Json(daemon.engine.projects())
}

/// The caller's project, with its quota.
#[utoipa::path(get, path = "/project", responses((status = 200, body = ProjectInfo)))]
pub async fn own(daemon: Daemon) -> Answer<Json<ProjectInfo>> {
    Ok(Json(daemon.engine.project_info()?))
}

/// Makes a project.
#[utoipa::path(post, path = "/projects", request_body = NewProject, responses((status = 200, body = ProjectInfo)))]
pub async fn create(daemon: Daemon, body: Bytes) -> Answer<Json<ProjectInfo>> {
    let NewProject { name, quota } = parse(&body)?;
    Ok(Json(daemon.call(move |engine| engine.create_project(&name.parse()?, quota)).await?))
}

/// Replaces a project's quota.
#[utoipa::path(put, path = "/projects/{id}/quota", request_body = Quota, responses((status = 200, body = ProjectInfo)))]
pub async fn set_quota(daemon: Daemon, Path(name): Path<String>, body: Bytes) -> Answer<Json<ProjectInfo>> {
    let quota = parse(&body)?;
    Ok(Json(daemon.call(move |engine| engine.set_quota(&name.parse()?, quota)).await?))
}

/// Removes a project that has no sandboxes, checkpoints, templates or volumes.
#[utoipa::path(delete, path = "/projects/{id}", responses((status = 200)))]
pub async fn remove(daemon: Daemon, Path(name): Path<String>) -> Answer<Json<()>> {
    Ok(Json(daemon.call(move |engine| engine.remove_project(&name.parse()?)).await?))
}

/// Lists the project's keys.
#[utoipa::path(get, path = "/keys", responses((status = 200, body = [KeyInfo])))]
pub async fn keys(daemon: Daemon) -> Json<Vec<KeyInfo>> {
    Json(daemon.engine.keys())
}

/// Makes a key, which only this answer shows.
#[utoipa::path(post, path = "/keys", request_body = KeyOptions, responses((status = 200, body = NewKey)))]
pub async fn create_key(daemon: Daemon, body: Bytes) -> Answer<Json<NewKey>> {
    let options = parse(&body)?;
    Ok(Json(daemon.call(move |engine| engine.create_key(options)).await?))
}

/// Revokes a key, and the tokens that it was given.
#[utoipa::path(delete, path = "/keys/{id}", responses((status = 200)))]
pub async fn revoke_key(daemon: Daemon, Path(key): Path<String>) -> Answer<Json<()>> {
    Ok(Json(daemon.call(move |engine| engine.revoke_key(&key)).await?))
}

/// What the project has used and holds.
#[utoipa::path(get, path = "/usage", params(ReportOptions), responses((status = 200, body = [ReportRow])))]
pub async fn report(daemon: Daemon, uri: Uri) -> Answer<Json<Vec<ReportRow>>> {
    let options = query(&uri)?;
    Ok(Json(daemon.call(move |engine| engine.report(&options)).await?))
}
