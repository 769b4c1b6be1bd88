//! Builds, which the SDKs request, upload the archives of COPY steps for, start, and then poll for their logs.

use std::fs;
use std::io::{BufWriter, Write};
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::{Extension, Json};
use forkling_engine::{Error, LogLine, format_size};
use futures_util::TryStreamExt;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tempfile::NamedTempFile;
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
    ensure!(daemon.engine.kept_checkpoint(name).is_none(), Problem::conflict(taken));
    let answer = json!({ "templateID": name, "buildID": id, "public": false, "names": [name], "aliases": [name], "tags": tags });
    daemon.builds.add(id, name.to_owned(), options);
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
    let build = daemon.builds.find(&name, &id).ok_or_else(|| no_build(&id))?;
    let mut options = {
        let stage = &mut build.progress.lock().stage;
        let Stage::Waiting(options) = stage else {
            return Err(Problem::invalid("the build has been started"));
        };
        let options = std::mem::take(&mut **options);
        *stage = Stage::Building;
        options
    };
    let applied = request.apply(&mut options, &|hash| daemon.builds.find_upload(&daemon.home, hash));
    let answer = applied.clone().map(|()| StatusCode::ACCEPTED);
    tokio::task::spawn_blocking(move || {
        let run = |()| Ok(daemon.engine.build_template(&options, &build.cancel, &|line| build.log(line))?);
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
    let Some(build) = daemon.builds.find(&name, &id) else {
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

const MAX_UPLOAD: u64 = 10 << 30;

fn token(daemon: &Daemon, hash: &str, expires: i64) -> String {
    let key = blake3::derive_key("forkling 2026 template upload link", daemon.key.as_bytes());
    blake3::keyed_hash(&key, format!("{hash}:{expires}").as_bytes()).to_string()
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
    upload_path(&daemon.home, &hash)?;
    let is_waiting = daemon.builds.has_unfinished(&name);
    ensure!(is_waiting, Problem::not_found(format!("no build of {name:?} is waiting for files")));
    let text = |name| header_text(&headers, name);
    let host = text(header::HOST.as_str()).ok_or_else(|| Problem::invalid("the request has no Host"))?;
    let scheme = if permit.has_tls || text("x-forwarded-proto") == Some("https") { "https" } else { "http" };
    let expires = Timestamp::now().as_second() + TIME_TO_START.as_secs().cast_signed();
    let token = token(&daemon, &hash, expires);
    let url = format!("{scheme}://{host}/template-files/{hash}?expires={expires}&token={token}");
    Ok((StatusCode::CREATED, Json(json!({ "present": false, "url": url }))))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Signature {
    expires: i64,
    token: String,
}

/// The SDKs put each archive to a signed link, without the key.
pub async fn upload(daemon: Daemon, Path(hash): Path<String>, uri: Uri, body: Body) -> Result<StatusCode> {
    let Signature { expires, token: offered } = query(&uri)?;
    let is_signed = bool::from(offered.as_bytes().ct_eq(token(&daemon, &hash, expires).as_bytes()));
    let is_fresh = expires >= Timestamp::now().as_second();
    ensure!(is_signed && is_fresh, Problem::unauthorized("the upload link is wrong or has expired"));
    let path = upload_path(&daemon.home, &hash)?;
    let folder = daemon.home.incoming();
    let failed = |error| Error::on_file("write in", &folder)(error);
    let file = block_in_place(|| fs::create_dir_all(&folder).and_then(|()| NamedTempFile::new_in(&folder)));
    let mut file = BufWriter::with_capacity(1 << 20, file.map_err(failed)?);
    let mut chunks = body.into_data_stream();
    let too_large = || Problem::too_large(format!("an upload may take {}", format_size(MAX_UPLOAD)));
    let mut size = 0;
    while let Some(chunk) = chunks.try_next().await.map_err(Problem::invalid)? {
        size += chunk.len() as u64;
        ensure!(size <= MAX_UPLOAD, too_large());
        block_in_place(|| file.write_all(&chunk)).map_err(failed)?;
    }
    let keep = || {
        let file = file.into_inner()?;
        let mut uploads = daemon.builds.uploads.lock();
        file.persist(&path)?;
        uploads.insert(path, Instant::now());
        Ok(StatusCode::OK)
    };
    Ok(block_in_place(keep).map_err(failed)?)
}
