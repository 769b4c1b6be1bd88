//! The life of a sandbox.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use forkling_engine::{
    CreateOptions, Engine, ForkOptions, GrowOptions, PauseOptions, Result, ResumeOptions, SandboxInfo,
};
use serde_json::Value;

use super::variables::{HideValues, refuse_hidden_values};
use crate::daemon::{Daemon, Lane, with_disk};
use crate::http::{Answer, Need, parse};

/// What the body leaves out of the shape is the template's.
fn create_options(Daemon { engine, caller, .. }: &Daemon, body: &[u8]) -> Result<CreateOptions> {
    let options = parse::<CreateOptions>(body)?;
    if options.kernel.is_some() {
        Need::Operator.check(caller, "another kernel")?;
    }
    let mut options = options.validated()?;
    let given = &parse::<Value>(body)?["shape"];
    let template = engine.options_for(&options.template)?.shape;
    let shape = &mut options.shape;
    let is_given = |field: &str| !given[field].is_null();
    shape.cpus = if is_given("cpus") { shape.cpus } else { template.cpus };
    shape.memory_bytes = if is_given("memory_bytes") { shape.memory_bytes } else { template.memory_bytes };
    shape.disk_bytes = if is_given("disk_bytes") { shape.disk_bytes } else { template.disk_bytes };
    Ok(options)
}

/// Boots the template for these options, and first builds its disk if that is missing.
#[utoipa::path(post, path = "/prepare", request_body = CreateOptions, responses((status = 200)))]
pub async fn prepare(daemon: Daemon, body: Bytes) -> Answer<Json<()>> {
    let own = daemon.clone();
    let prepare = move |engine: &Engine| {
        let options = create_options(&own, &body)?;
        with_disk(engine, &options.template, || engine.prepare(options.clone()))
    };
    Ok(Json(daemon.call(prepare).await?))
}

/// Creates a sandbox.
#[utoipa::path(
    post, path = "/sandboxes",
    request_body = CreateOptions,
    responses((status = 200, body = SandboxInfo)),
)]
pub async fn create(daemon: Daemon, body: Bytes) -> Answer<Json<SandboxInfo>> {
    let own = daemon.clone();
    let create = move |engine: &Engine| {
        let options = create_options(&own, &body)?;
        refuse_hidden_values(&options.settings)?;
        match own.fleet {
            // The caller's `prepare` could go to another daemon.
            Some(_) => with_disk(engine, &options.template, || engine.create(options.clone())),
            None => engine.create(options),
        }
    };
    Ok(Json(daemon.call(create).await?.hide_values()))
}

/// Inspects a sandbox.
#[utoipa::path(get, path = "/", responses((status = 200, body = SandboxInfo)))]
pub async fn inspect(daemon: Daemon, Path(id): Path<String>) -> Answer<Json<SandboxInfo>> {
    Ok(Json(daemon.in_turn(&id, Lane::Inspect, Engine::inspect).await?.hide_values()))
}

/// Removes it. What was made from it stays.
#[utoipa::path(delete, path = "/", responses((status = 200)))]
pub async fn remove(daemon: Daemon, Path(id): Path<String>) -> Answer<Json<()>> {
    Ok(Json(daemon.in_turn(&id, Lane::Remove, Engine::remove).await?))
}

/// Pauses a sandbox, and answers once its state is durable.
#[utoipa::path(
    post, path = "/pause",
    request_body = PauseOptions,
    responses((status = 200, body = SandboxInfo)),
)]
pub async fn pause(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Answer<Json<SandboxInfo>> {
    let options = parse(&body)?;
    let info = daemon.in_turn(&id, Lane::Pause, move |engine, id| engine.pause_with(id, options)).await?;
    Ok(Json(info.hide_values()))
}

/// Resumes a sandbox, takes it back to its last recovery point, or boots its newest disk.
#[utoipa::path(
    post, path = "/resume",
    request_body = ResumeOptions,
    responses((status = 200, body = SandboxInfo)),
)]
pub async fn resume(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Answer<Json<SandboxInfo>> {
    let options = parse(&body)?;
    let info = daemon.in_turn(&id, Lane::Change, move |engine, id| engine.resume_with(id, options)).await?;
    Ok(Json(info.hide_values()))
}

/// Gives a running or paused sandbox more memory or disk.
#[utoipa::path(
    post, path = "/grow",
    request_body = GrowOptions,
    responses((status = 200, body = SandboxInfo)),
)]
pub async fn grow(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Answer<Json<SandboxInfo>> {
    let options = parse(&body)?;
    let info = daemon.in_turn(&id, Lane::Change, move |engine, id| engine.grow(id, options)).await?;
    Ok(Json(info.hide_values()))
}

/// Starts copies of it. All start or none does.
#[utoipa::path(
    post, path = "/fork",
    request_body = ForkOptions,
    responses((status = 200, body = [SandboxInfo])),
)]
pub async fn fork(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Answer<Json<Vec<SandboxInfo>>> {
    let options: ForkOptions = parse(&body)?;
    if let Some(settings) = &options.settings {
        refuse_hidden_values(settings)?;
    }
    daemon.wait_until_free(&id).await?;
    Ok(Json(daemon.call(move |engine| engine.fork_with(&id, options)).await?.hide_values()))
}

/// The end of the guest's console.
#[utoipa::path(get, path = "/logs", responses((status = 200, content_type = "application/octet-stream")))]
pub async fn logs(daemon: Daemon, Path(id): Path<String>) -> Answer<Vec<u8>> {
    daemon.in_turn(&id, Lane::Inspect, Engine::logs).await
}
