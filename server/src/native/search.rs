//! Searching over machine states: checkpoints, their tree, and trying things from them.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use forkling_engine::{
    Annotations, Cancel, CheckpointInfo, CheckpointOptions, Diff, DiffOptions, EachOptions, Engine,
    SandboxInfo, Stats, Trial,
};

use super::templates::CancelOnDrop;
use super::variables::HideValues;
use crate::api::{Limits, RemoveTree, Rollback};
use crate::daemon::{Daemon, Lane};
use crate::http::{Answer, parse};

/// Lists checkpoints, oldest first.
#[utoipa::path(get, path = "/checkpoints", responses((status = 200, body = [CheckpointInfo])))]
pub async fn checkpoints(daemon: Daemon) -> Answer<Json<Vec<CheckpointInfo>>> {
    Ok(Json(daemon.list(|engine| Ok(engine.checkpoints().hide_values())).await?))
}

/// Takes a checkpoint.
#[utoipa::path(
    post, path = "/checkpoint",
    request_body = CheckpointOptions,
    responses((status = 200, body = CheckpointInfo)),
)]
pub async fn checkpoint(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Answer<Json<CheckpointInfo>> {
    let options = parse(&body)?;
    daemon.wait_until_free(&id).await?;
    Ok(Json(daemon.call(move |engine| engine.checkpoint(&id, options)).await?.hide_values()))
}

/// Takes a sandbox to a checkpoint.
#[utoipa::path(
    post, path = "/rollback",
    request_body = Rollback,
    responses((status = 200, body = SandboxInfo)),
)]
pub async fn rollback(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Answer<Json<SandboxInfo>> {
    let Rollback { checkpoint } = parse(&body)?;
    let own = daemon.clone();
    let roll_back = move |engine: &Engine, id: &str| {
        let info = engine.rollback(id, &checkpoint)?;
        // The sandbox's commands are back at earlier points in their output.
        own.deliveries.forget_all_of(&info.id);
        Ok(info)
    };
    Ok(Json(daemon.in_turn(&id, Lane::Change, roll_back).await?.hide_values()))
}

/// Inspects a checkpoint.
#[utoipa::path(get, path = "/", responses((status = 200, body = CheckpointInfo)))]
pub async fn inspect(daemon: Daemon, Path(id): Path<String>) -> Answer<Json<CheckpointInfo>> {
    Ok(Json(daemon.call(move |engine| engine.inspect_checkpoint(&id)).await?.hide_values()))
}

/// Changes its labels, its score or its output.
#[utoipa::path(post, path = "/annotations", request_body = Annotations, responses((status = 200)))]
pub async fn annotate(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Answer<Json<()>> {
    let changes = parse(&body)?;
    Ok(Json(daemon.in_turn(&id, Lane::Change, move |engine, id| engine.annotate(id, &changes)).await?))
}

/// Removes it and its descendants, and gives their ids.
#[utoipa::path(delete, path = "/tree", request_body = RemoveTree, responses((status = 200, body = [String])))]
pub async fn remove_tree(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Answer<Json<Vec<String>>> {
    let RemoveTree { keep } = parse(&body)?;
    let remove = move |engine: &Engine, id: &str| engine.remove_tree(id, keep.as_deref());
    Ok(Json(daemon.in_turn(&id, Lane::Remove, remove).await?))
}

/// What it takes to get to another sandbox or checkpoint.
#[utoipa::path(
    post, path = "/diff/{other}",
    request_body = DiffOptions,
    responses((status = 200, body = Diff)),
)]
pub async fn diff(daemon: Daemon, Path(ends): Path<(String, String)>, body: Bytes) -> Answer<Json<Diff>> {
    let (from, to) = ends;
    let options = parse(&body)?;
    daemon.wait_until_free(&from).await?;
    daemon.wait_until_free(&to).await?;
    Ok(Json(daemon.call(move |engine| engine.diff(&from, &to, &options)).await?))
}

/// Tries commands, each in its own fork. Hanging up cancels them.
#[utoipa::path(post, path = "/each", request_body = EachOptions, responses((status = 200, body = [Trial])))]
pub async fn each(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Answer<Json<Vec<Trial>>> {
    let options = parse(&body)?;
    daemon.wait_until_free(&id).await?;
    let cancel = Cancel::default();
    let _hanging_up = CancelOnDrop(cancel.clone());
    Ok(Json(daemon.call(move |engine| engine.each(&id, &options, &cancel)).await?))
}

/// What each sandbox uses.
#[utoipa::path(get, path = "/stats", responses((status = 200, body = [Stats])))]
pub async fn stats(daemon: Daemon) -> Answer<Json<Vec<Stats>>> {
    Ok(Json(daemon.list(Engine::stats).await?))
}

/// Changes the idle time or the CPU budget.
#[utoipa::path(post, path = "/limits", request_body = Limits, responses((status = 200)))]
pub async fn set_limits(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Answer<Json<()>> {
    let Limits { idle_ms, cpu_budget_ms } = parse(&body)?;
    let unless_lifted = |ms: u64| (ms > 0).then_some(ms);
    let change = move |engine: &Engine, id: &str| {
        if let Some(ms) = idle_ms {
            engine.configure(id, |settings| settings.idle_ms = unless_lifted(ms))?;
        }
        if let Some(ms) = cpu_budget_ms {
            engine.set_cpu_budget(id, unless_lifted(ms).map(Duration::from_millis))?;
        }
        Ok(())
    };
    Ok(Json(daemon.in_turn(&id, Lane::Change, change).await?))
}
