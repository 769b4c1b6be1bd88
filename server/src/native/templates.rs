//! Templates. A build answers with a stream of JSON lines.

use std::convert::Infallible;
use std::fs;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use forkling_engine::{BuildOptions, Cancel, Engine, Source, TemplateInfo};
use futures_util::stream;
use tokio::sync::mpsc;

use crate::api::BuildEvent;
use crate::daemon::Daemon;
use crate::daemon::build_logs::BuildSummary;
use crate::http::{Answer, parse, parse_any};

/// Beyond this many lines, a build waits for its client.
const UNSENT_LINES: usize = 256;

/// Lists the builds of users' templates.
#[utoipa::path(get, path = "/templates", responses((status = 200, body = [TemplateInfo])))]
pub async fn list(daemon: Daemon) -> Answer<Json<Vec<TemplateInfo>>> {
    Ok(Json(daemon.list(Engine::templates).await?))
}

/// The build that `NAME[:TAG]` stands for.
#[utoipa::path(get, path = "/templates/{id}", responses((status = 200, body = TemplateInfo)))]
pub async fn inspect(daemon: Daemon, Path(name): Path<String>) -> Answer<Json<TemplateInfo>> {
    Ok(Json(daemon.call(move |engine| engine.template(&name)).await?))
}

/// Removes a template, or one tag.
#[utoipa::path(delete, path = "/templates/{id}", responses((status = 200)))]
pub async fn remove(daemon: Daemon, Path(name): Path<String>) -> Answer<Json<()>> {
    Ok(Json(daemon.call(move |engine| engine.remove_template(&name)).await?))
}

/// Gives a build more tags.
#[utoipa::path(
    post, path = "/templates/{id}/tags",
    request_body = [String],
    responses((status = 200, body = TemplateInfo)),
)]
pub async fn tag(daemon: Daemon, Path(name): Path<String>, body: Bytes) -> Answer<Json<TemplateInfo>> {
    let tags: Vec<String> = parse_any(&body)?;
    Ok(Json(daemon.call(move |engine| engine.tag_template(&name, &tags)).await?))
}

/// Lives in what goes when the client does: the handler, or the body of its answer.
pub(super) struct CancelOnDrop(pub Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Builds a template, and answers with one event a line. Hanging up cancels the build.
///
/// The paths in its source are those of uploads, or for the operator any on the daemon's machine.
#[utoipa::path(
    post, path = "/builds",
    request_body = BuildOptions,
    responses((status = 200, body = BuildEvent, content_type = "application/x-ndjson")),
)]
pub async fn build(daemon: Daemon, body: Bytes) -> Answer<Response> {
    let options: BuildOptions = parse(&body)?;
    options.check()?;
    options.paths().into_iter().try_for_each(|path| daemon.check_path(path))?;
    if let Some(Source::Sandbox(sandbox)) = &options.source {
        daemon.wait_until_free(sandbox).await?;
    }
    let cancel = Cancel::default();
    let (events, unsent) = mpsc::channel(UNSENT_LINES);
    let lines = stream::unfold((unsent, CancelOnDrop(cancel.clone())), async |(mut unsent, guard)| {
        let line = serde_json::to_string(&unsent.recv().await?).expect("plain data always encodes") + "\n";
        Some((Ok::<_, Infallible>(line), (unsent, guard)))
    });
    tokio::task::spawn_blocking(move || {
        let log = |line| _ = events.blocking_send(BuildEvent::Log(line));
        let result = daemon.build_template(&options, &cancel, &log);
        remove_handed_over(&daemon, &options);
        _ = events.blocking_send(result.map_or_else(BuildEvent::Failed, BuildEvent::Built));
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

/// The project's last 64 builds, newest first, failed ones too.
#[utoipa::path(get, path = "/builds", responses((status = 200, body = [BuildSummary])))]
pub async fn builds(daemon: Daemon) -> Answer<Json<Vec<BuildSummary>>> {
    let own = daemon.clone();
    Ok(Json(daemon.call(move |_| Ok(own.recent_builds())).await?))
}

/// The first 4 MiB of a build's log.
#[utoipa::path(get, path = "/builds/{id}", responses((status = 200, body = String, content_type = "application/json")))]
pub async fn log(daemon: Daemon, Path(id): Path<String>) -> Answer<Json<String>> {
    let own = daemon.clone();
    Ok(Json(daemon.call(move |_| own.build_log(&id)).await?))
}

/// A client that was killed cannot do so itself.
fn remove_handed_over(daemon: &Daemon, options: &BuildOptions) {
    for path in options.paths() {
        if daemon.is_upload(path)
            || path.parent() == Some(&daemon.home.incoming()) && path.file_name().is_some()
        {
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        }
    }
}
