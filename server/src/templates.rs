//! Forkling's own routes for templates. A build answers with a stream of JSON lines.

use std::convert::Infallible;
use std::fs;
use std::path::Path as FilePath;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use forkling_engine::{
    BuildOptions, Cancel, CreateOptions, Engine, Error, LogLine, Result, Source, TemplateInfo,
};
use futures_util::stream;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::mpsc;

use crate::api::{Answer, Daemon, Shared, parse};

/// Beyond this many lines, a build waits for its client.
const UNSENT_LINES: usize = 256;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BuildEvent {
    Log(LogLine),
    Built(TemplateInfo),
    Failed(Error),
}

pub(crate) fn routes() -> Router<Arc<Daemon>> {
    Router::new()
        .route("/builds", post(build))
        .route("/prepare", post(prepare))
        .route("/templates", get(list))
        .route("/templates/{template}", get(inspect).delete(remove))
        .route("/templates/{template}/tags", post(tag))
}

/// What the body leaves out of the shape is the template's.
pub(crate) fn create_options(engine: &Engine, body: &[u8]) -> Result<CreateOptions> {
    let (mut options, given) = (parse::<CreateOptions>(body)?.validated()?, parse::<Value>(body)?);
    let (own, shape) = (engine.options_for(&options.template)?.shape, &mut options.shape);
    let lacks = |field: &str| given["shape"][field].is_null();
    lacks("cpus").then(|| shape.cpus = own.cpus);
    lacks("memory_bytes").then(|| shape.memory_bytes = own.memory_bytes);
    lacks("disk_bytes").then(|| shape.disk_bytes = own.disk_bytes);
    Ok(options)
}

async fn prepare(State(daemon): Shared, body: Bytes) -> Answer<Json<()>> {
    daemon.answer(move |engine| engine.prepare(create_options(engine, &body)?)).await
}

async fn list(State(daemon): Shared) -> Answer<Json<Vec<TemplateInfo>>> {
    Ok(Json(daemon.list(Engine::templates).await?))
}

async fn inspect(State(daemon): Shared, Path(template): Path<String>) -> Answer<Json<TemplateInfo>> {
    daemon.answer(move |engine| engine.template(&template)).await
}

async fn remove(State(daemon): Shared, Path(template): Path<String>) -> Answer<Json<()>> {
    daemon.answer(move |engine| engine.remove_template(&template)).await
}

async fn tag(State(daemon): Shared, Path(template): Path<String>, body: Bytes) -> Answer<Json<TemplateInfo>> {
    daemon.answer(move |engine| engine.tag_template(&template, &parse::<Vec<String>>(&body)?)).await
}

/// Lives in what goes when the client does: the handler, or the body of its answer.
pub(crate) struct CancelOnDrop(pub Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

async fn build(State(daemon): Shared, body: Bytes) -> Answer<Response> {
    let options: BuildOptions = parse(&body)?;
    options.check()?;
    let (cancel, (events, unsent)) = (Cancel::default(), mpsc::channel(UNSENT_LINES));
    let lines = stream::unfold((unsent, CancelOnDrop(cancel.clone())), async |(mut unsent, guard)| {
        let line = serde_json::to_string(&unsent.recv().await?).expect("plain data always encodes") + "\n";
        Some((Ok::<_, Infallible>(line), (unsent, guard)))
    });
    tokio::task::spawn_blocking(move || {
        let log = |line| _ = events.blocking_send(BuildEvent::Log(line));
        let result = daemon.engine.build_template(&options, &cancel, &log);
        remove_handed_over(&daemon.home.incoming(), &options);
        _ = events.blocking_send(result.map_or_else(BuildEvent::Failed, BuildEvent::Built));
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

/// A client that was killed cannot do so itself.
fn remove_handed_over(incoming: &FilePath, options: &BuildOptions) {
    if let Some(Source::StoredImage { folder: path, .. } | Source::Dockerfile { context: Some(path), .. }) =
        &options.source
        && path.parent() == Some(incoming)
        && path.file_name().is_some()
    {
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    }
}
