//! The routes for searching over machine states, and the client's calls to them.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use forkling_engine::{
    Cancel, Diff, DiffOptions, EachOptions, Engine, Result, SandboxInfo, Stats, TreeNode, Trial,
};
use serde::{Deserialize, Serialize};

use crate::Client;
use crate::api::{Answer, Daemon, Shared, parse};
use crate::client::path;
use crate::templates::CancelOnDrop;

/// What is left out stays as it is, and 0 lifts a limit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    pub idle_ms: Option<u64>,
    pub cpu_budget_ms: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rollback {
    checkpoint: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Pruning {
    keep: Option<String>,
}

pub(crate) fn routes() -> Router<Arc<Daemon>> {
    let either = Router::new()
        .route("/tree", get(tree).delete(remove_tree))
        .route("/diff/{other}", post(diff))
        .route("/each", post(each))
        .route("/limits", post(limit));
    Router::new()
        .route("/tree", get(tree))
        .route("/stats", get(async |State(daemon): Shared| daemon.answer(Engine::stats).await))
        .route("/sandboxes/{sandbox}/rollback", post(rollback))
        .nest("/sandboxes/{sandbox}", either.clone())
        .nest("/checkpoints/{checkpoint}", either)
}

async fn rollback(
    State(daemon): Shared,
    Path(sandbox): Path<String>,
    body: Bytes,
) -> Answer<Json<SandboxInfo>> {
    let (Rollback { checkpoint }, own) = (parse(&body)?, daemon.clone());
    let rolled = move |engine: &Engine| {
        engine.rollback(&sandbox, &checkpoint).inspect(|info| own.e2b.note_rollback(&info.id))
    };
    daemon.describe(rolled).await
}

async fn tree(State(daemon): Shared, root: Option<Path<String>>) -> Answer<Json<Vec<TreeNode>>> {
    Ok(Json(daemon.list(move |engine| engine.tree(root.as_ref().map(|root| root.as_str()))).await?))
}

async fn remove_tree(
    State(daemon): Shared,
    Path(root): Path<String>,
    body: Bytes,
) -> Answer<Json<Vec<String>>> {
    Ok(Json(
        daemon
            .list(move |engine| engine.remove_tree(&root, parse::<Pruning>(&body)?.keep.as_deref()))
            .await?,
    ))
}

async fn diff(
    State(daemon): Shared,
    Path((from, to)): Path<(String, String)>,
    body: Bytes,
) -> Answer<Json<Diff>> {
    daemon.answer(move |engine| engine.diff(&from, &to, &parse(&body)?)).await
}

async fn each(State(daemon): Shared, Path(source): Path<String>, body: Bytes) -> Answer<Json<Vec<Trial>>> {
    let cancel = Cancel::default();
    let _hanging_up = CancelOnDrop(cancel.clone());
    daemon.answer(move |engine| engine.each(&source, &parse(&body)?, &cancel)).await
}

async fn limit(State(daemon): Shared, Path(reference): Path<String>, body: Bytes) -> Answer<Json<()>> {
    let (Limits { idle_ms, cpu_budget_ms }, unless_lifted) =
        (parse(&body)?, |ms| Some(ms).filter(|ms| *ms > 0));
    let change = move |engine: &Engine| {
        idle_ms
            .map(|ms| engine.configure(&reference, |settings| settings.idle_ms = unless_lifted(ms)))
            .transpose()?;
        cpu_budget_ms.map_or(Ok(()), |ms| {
            engine.set_cpu_budget(&reference, unless_lifted(ms).map(Duration::from_millis))
        })
    };
    daemon.answer(change).await
}

impl Client {
    pub fn rollback(&self, sandbox: &str, checkpoint: &str) -> Result<SandboxInfo> {
        self.call("POST", &path(sandbox, "/rollback")?, Some(&Rollback { checkpoint: checkpoint.to_owned() }))
    }

    pub fn tree(&self, root: Option<&str>) -> Result<Vec<TreeNode>> {
        self.call("GET", &root.map_or(Ok("/tree".into()), |root| path(root, "/tree"))?, None::<&()>)
    }

    pub fn remove_tree(&self, root: &str, keep: Option<&str>) -> Result<Vec<String>> {
        self.call("DELETE", &path(root, "/tree")?, Some(&Pruning { keep: keep.map(str::to_owned) }))
    }

    pub fn diff(&self, from: &str, to: &str, options: &DiffOptions) -> Result<Diff> {
        self.call("POST", &path(from, &path(to, "")?.replacen("sandboxes", "diff", 1))?, Some(options))
    }

    /// It is cancelled if this process dies.
    pub fn each(&self, source: &str, options: &EachOptions) -> Result<Vec<Trial>> {
        self.call("POST", &path(source, "/each")?, Some(options))
    }

    pub fn stats(&self) -> Result<Vec<Stats>> {
        self.call("GET", "/stats", None::<&()>)
    }

    pub fn set_limits(&self, reference: &str, limits: Limits) -> Result<()> {
        self.call("POST", &path(reference, "/limits")?, Some(&limits))
    }
}
