//! Builds, which the SDKs request, upload the archives of COPY steps for, start, and then poll for their logs.

use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::{Extension, Json};
use forkling_engine::{Error, LogLine, Project};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::task::block_in_place;
use utoipa::IntoParams;

use super::request::{BuildRequest, BuildStart};
use crate::daemon::Daemon;
use crate::daemon::builds::{Progress, Stage, TIME_TO_START, upload_path};
use crate::http::{ConnectionPermit, Problem, Result, header_text, parse, query};

const PAGE: usize = 100;

fn no_build(id: &str) -> Problem {
    Problem::not_found(format!("there is no build {id:?}; one that is under way ends when the daemon stops"))
}

/// Requests a build.
#[utoipa::path(
    post, path = "/v3/templates",
    request_body = BuildRequest,
    responses((status = 202, body = Object)),
)]
pub async fn request(daemon: Daemon, body: Bytes) -> Result<(StatusCode, Json<Value>)> {
    let options = parse::<BuildRequest>(&body)?.options()?;
    let (name, tags) = options.name_and_tags()?;
    let id = options.id.clone().unwrap_or_default();
    let taken = format!("the name {name} belongs to a snapshot; delete it or choose another name");
    ensure!(daemon.catch_up_on(name).await?.kept_checkpoint(name).is_none(), Problem::conflict(taken));
    let answer = json!({ "templateID": name, "buildID": id, "public": false, "names": [name], "aliases": [name], "tags": tags });
    daemon.builds.add(id, daemon.qualify(name), options);
    tokio::task::spawn_blocking(move || daemon.builds.tidy());
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

/// Starts a build.
#[utoipa::path(
    post, path = "/v2/templates/{id}/builds/{build}",
    request_body = BuildStart,
    responses((status = 202)),
)]
pub async fn start(daemon: Daemon, Path([name, id]): Path<[String; 2]>, body: Bytes) -> Result<StatusCode> {
    let request: BuildStart = parse(&body)?;
    let build = daemon.builds.find(&daemon.qualify(&name), &id).ok_or_else(|| no_build(&id))?;
    let mut options = {
        let stage = &mut build.progress.lock().stage;
        let Stage::Waiting(options) = stage else {
            return Err(Problem::invalid("the build has been started"));
        };
        let options = std::mem::take(&mut **options);
        *stage = Stage::Building;
        options
    };
    let applied = request.apply(&mut options, &|hash| daemon.builds.find_upload(&daemon.uploads(), hash));
    let answer = applied.clone().map(|()| StatusCode::ACCEPTED);
    tokio::task::spawn_blocking(move || {
        let run = |()| Ok(daemon.build_template(&options, &build.cancel, &|line| build.log(line))?);
        let stage =
            applied.and_then(run).map_or_else(|problem| Stage::Failed(problem.message), |_| Stage::Ready);
        build.progress.lock().stage = stage;
        daemon.builds.tidy();
    });
    answer
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct StatusQuery {
    logs_offset: usize,
    limit: Option<usize>,
}

/// A build's status and log.
#[utoipa::path(
    get, path = "/templates/{id}/builds/{build}/status",
    params(StatusQuery),
    responses((status = 200, body = Object)),
)]
pub async fn status(daemon: Daemon, Path([name, id]): Path<[String; 2]>, uri: Uri) -> Result<Json<Value>> {
    let StatusQuery { logs_offset, limit } = query(&uri)?;
    let mut answer =
        json!({ "templateID": name, "buildID": id, "status": "ready", "logs": [], "logEntries": [] });
    let Some(build) = daemon.builds.find(&daemon.qualify(&name), &id) else {
        let reference = format!("{name}:{id}");
        let found = daemon.call(move |engine| engine.template(&reference)).await;
        return found.map(|_| Json(answer)).map_err(|_| no_build(&id));
    };
    let Progress { stage, log, step, .. } = &*build.progress.lock();
    // The SDKs find the line of the user's program by this.
    let label = |step: usize| if step == 0 { "base".to_owned() } else { step.to_string() };
    let lines = log.iter().skip(logs_offset).take(limit.unwrap_or(PAGE).min(PAGE));
    answer["logs"] = lines.clone().map(|(_, line)| line.text.as_str()).collect();
    let entry = |(time, line): &(Timestamp, LogLine)| json!({ "timestamp": format!("{time:.3}"), "level": "info", "message": line.text, "step": label(line.step) });
    answer["logEntries"] = lines.map(entry).collect();
    let status = match stage {
        Stage::Waiting(_) => "waiting",
        Stage::Building => "building",
        Stage::Ready => "ready",
        Stage::Failed(message) => {
            answer["reason"] = json!({ "message": message, "step": label(*step) });
            "error"
        }
    };
    answer["status"] = status.into();
    Ok(Json(answer))
}

fn token(daemon: &Daemon, hash: &str, expires: i64) -> String {
    let key = blake3::derive_key("forkling 2026 template upload link", daemon.home_key.as_bytes());
    blake3::keyed_hash(
        &key,
        format!("{}:{}:{hash}:{expires}", daemon.engine.project(), daemon.caller.id).as_bytes(),
    )
    .to_string()
}

/// A signed link to PUT a COPY step's archive to, without the key.
///
/// An archive is kept only for its build, so none is ever present.
#[utoipa::path(get, path = "/templates/{id}/files/{hash}", responses((status = 201, body = Object)))]
pub async fn link(
    daemon: Daemon,
    Path((name, hash)): Path<(String, String)>,
    Extension(permit): Extension<ConnectionPermit>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>)> {
    upload_path(&daemon.uploads(), &hash)?;
    let is_waiting = daemon.builds.has_unfinished(&daemon.qualify(&name));
    ensure!(is_waiting, Problem::not_found(format!("no build of {name:?} is waiting for files")));
    let text = |name| header_text(&headers, name);
    let host = text(header::HOST.as_str()).ok_or_else(|| Problem::invalid("the request has no Host"))?;
    let scheme = if permit.has_tls || text("x-forwarded-proto") == Some("https") { "https" } else { "http" };
    let expires = Timestamp::now().as_second() + TIME_TO_START.as_secs().cast_signed();
    let token = token(&daemon, &hash, expires);
    let (project, key) = (daemon.engine.project(), &daemon.caller.id);
    // In a fleet, the template leads to the daemon that has the build.
    let template = form_urlencoded::Serializer::new(String::new()).append_pair("template", &name).finish();
    let url = format!(
        "{scheme}://{host}/template-files/{hash}?project={project}&{template}&key={key}&expires={expires}&token={token}"
    );
    Ok((StatusCode::CREATED, Json(json!({ "present": false, "url": url }))))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
struct Signature {
    project: Project,
    /// The id of the key that the link was given to.
    key: String,
    expires: i64,
    token: String,
}

/// Takes a COPY step's archive. The link's signature stands in for a key.
#[utoipa::path(
    put, path = "/template-files/{hash}",
    security(),
    params(Signature),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200)),
)]
pub async fn upload(daemon: Daemon, Path(hash): Path<String>, uri: Uri, body: Body) -> Result<StatusCode> {
    let Signature { project, key, expires, token: offered } = query(&uri)?;
    let is_signed =
        |daemon: &Daemon| offered.as_bytes().ct_eq(token(daemon, &hash, expires).as_bytes()).into();
    let daemon = daemon.key_by_id(&key).and_then(|key| daemon.for_key(key, &project).ok()).filter(is_signed);
    let daemon = daemon.filter(|_| expires >= Timestamp::now().as_second());
    let daemon = daemon.ok_or_else(|| Problem::unauthorized("the upload link is wrong or has expired"))?;
    let path = upload_path(&daemon.uploads(), &hash)?;
    let file = daemon.receive(body).await?;
    block_in_place(|| {
        let mut uploads = daemon.builds.uploads.lock();
        file.persist(&path).map_err(Error::on_file("write", &path))?;
        uploads.insert(path, Instant::now());
        Ok(StatusCode::OK)
    })
}
