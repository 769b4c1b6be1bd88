//! Builds, which the SDKs request, start, and then poll for their logs.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::Path;
use axum::http::{StatusCode, Uri};
use axum::{Extension, Json};
use forkling_engine::{BuildOptions, Cancel, Home, LogLine};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::IntoParams;

use super::request::{BuildRequest, BuildStart};
use crate::daemon::Daemon;
use crate::http::parse::{parse, query};
use crate::http::problem::{Problem, Result};

/// Of the builds that have ended or not begun, this many are remembered.
const REMEMBERED: usize = 64;
/// For the uploads between a build's request and its start.
pub(super) const TIME_TO_START: Duration = Duration::from_secs(2 * 3600);
/// Later lines are dropped. A failure quotes the last ones all the same.
const MAX_LOG: usize = 4 << 20;
const PAGE: usize = 100;

enum Stage {
    Waiting(Box<BuildOptions>),
    Building,
    Ready,
    Failed(String),
}

struct Build {
    id: String,
    name: String,
    requested: Instant,
    cancel: Cancel,
    progress: Mutex<Progress>,
}

struct Progress {
    stage: Stage,
    log: Vec<(Timestamp, LogLine)>,
    log_bytes: usize,
    step: usize,
}

impl Build {
    fn is_building(&self) -> bool {
        matches!(self.progress.lock().stage, Stage::Building)
    }

    fn is_unfinished(&self) -> bool {
        match self.progress.lock().stage {
            Stage::Waiting(_) => self.requested.elapsed() < TIME_TO_START,
            Stage::Building => true,
            Stage::Ready | Stage::Failed(_) => false,
        }
    }

    fn log(&self, mut line: LogLine) {
        let progress = &mut *self.progress.lock();
        progress.step = line.step;
        if progress.log_bytes < MAX_LOG {
            progress.log_bytes += line.text.len() + size_of::<(Timestamp, LogLine)>();
            if progress.log_bytes >= MAX_LOG {
                line.text = "the log is full; the rest is left out".to_owned();
            }
            progress.log.push((Timestamp::now(), line));
        }
    }
}

pub(super) type SharedBuilds = Extension<Arc<Builds>>;

#[derive(Default)]
pub(crate) struct Builds {
    /// Oldest first.
    all: Mutex<Vec<Arc<Build>>>,
    /// Each archive, and when it came.
    pub(super) uploads: Mutex<HashMap<PathBuf, Instant>>,
}

impl Builds {
    fn find(&self, name: &str, id: &str) -> Option<Arc<Build>> {
        self.all.lock().iter().find(|build| build.id == id && build.name == name).cloned()
    }

    fn find_upload(&self, home: &Home, hash: &str) -> Result<PathBuf> {
        let path = upload_path(home, hash)?;
        if !self.uploads.lock().contains_key(&path) {
            return Err(Problem::invalid(format!("the files with the hash {hash} have not been uploaded")));
        }
        Ok(path)
    }

    pub(super) fn has_unfinished(&self, name: &str) -> bool {
        self.all.lock().iter().any(|build| build.name == name && build.is_unfinished())
    }

    /// Ends the template's builds, and says whether there were any.
    pub(super) fn cancel(&self, name: &str) -> bool {
        let all = self.all.lock();
        let own = Vec::from_iter(all.iter().filter(|build| build.name == name && build.is_unfinished()));
        for build in &own {
            build.cancel.cancel();
        }
        !own.is_empty()
    }

    /// Every build uploads its own archives, so one that came before all unfinished builds is needed by none.
    fn tidy(&self) {
        let mut all = self.all.lock();
        let mut excess = all.iter().filter(|build| !build.is_building()).count().saturating_sub(REMEMBERED);
        for spare_waiting in [true, false] {
            all.retain(|build| {
                let goes = excess > 0 && !build.is_building() && !(spare_waiting && build.is_unfinished());
                excess -= usize::from(goes);
                !goes
            });
        }
        let oldest = all.iter().find(|build| build.is_unfinished()).map(|build| build.requested);
        self.uploads.lock().retain(|path, came| {
            oldest.is_some_and(|oldest| *came >= oldest) || fs::remove_file(path).is_err() && path.exists()
        });
    }
}

/// Where the archive with this hash is kept.
pub(super) fn upload_path(home: &Home, hash: &str) -> Result<PathBuf> {
    if !(1..=128).contains(&hash.len()) || !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(Problem::invalid(format!("{hash:?} is not a hash of files")));
    }
    Ok(home.incoming().join(format!("{hash}.upload")))
}

fn no_build(id: &str) -> Problem {
    Problem::not_found(format!("there is no build {id:?}; one that is under way ends when the daemon stops"))
}

/// Requests a build.
#[utoipa::path(
    post, path = "/v3/templates",
    request_body = BuildRequest,
    responses((status = 202, body = Object)),
)]
pub async fn request(daemon: Daemon, builds: SharedBuilds, body: Bytes) -> Result<(StatusCode, Json<Value>)> {
    let options = parse::<BuildRequest>(&body)?.options()?;
    let (name, tags) = options.name_and_tags()?;
    let id = options.id.clone().unwrap_or_default();
    if daemon.engine.kept_checkpoint(name).is_some() {
        let message = format!("the name {name} belongs to a snapshot; delete it or choose another name");
        return Err(Problem::conflict(message));
    }
    let answer = json!({ "templateID": name, "buildID": id, "public": false, "names": [name], "aliases": [name], "tags": tags });
    let name = name.to_owned();
    let stage = Stage::Waiting(options.into());
    let progress = Progress { stage, log: Vec::new(), log_bytes: 0, step: 0 }.into();
    let build = Build { id, name, requested: Instant::now(), cancel: Cancel::default(), progress };
    builds.all.lock().push(build.into());
    tokio::task::spawn_blocking(move || builds.tidy());
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

/// Starts a build.
#[utoipa::path(
    post, path = "/v2/templates/{id}/builds/{build}",
    request_body = BuildStart,
    responses((status = 202)),
)]
pub async fn start(
    daemon: Daemon,
    builds: SharedBuilds,
    Path((name, id)): Path<(String, String)>,
    body: Bytes,
) -> Result<StatusCode> {
    let request: BuildStart = parse(&body)?;
    let build = builds.find(&name, &id).ok_or_else(|| no_build(&id))?;
    let mut options = {
        let stage = &mut build.progress.lock().stage;
        let Stage::Waiting(options) = stage else {
            return Err(Problem::invalid("the build has been started"));
        };
        let options = std::mem::take(&mut **options);
        *stage = Stage::Building;
        options
    };
    let applied = request.apply(&mut options, &|hash| builds.find_upload(&daemon.home, hash));
    let answer = applied.clone().map(|()| StatusCode::ACCEPTED);
    tokio::task::spawn_blocking(move || {
        let run = |()| Ok(daemon.engine.build_template(&options, &build.cancel, &|line| build.log(line))?);
        let stage =
            applied.and_then(run).map_or_else(|problem| Stage::Failed(problem.message), |_| Stage::Ready);
        build.progress.lock().stage = stage;
        builds.tidy();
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
pub async fn status(
    daemon: Daemon,
    builds: SharedBuilds,
    Path((name, id)): Path<(String, String)>,
    uri: Uri,
) -> Result<Json<Value>> {
    let StatusQuery { logs_offset, limit } = query(&uri)?;
    let mut answer =
        json!({ "templateID": name, "buildID": id, "status": "ready", "logs": [], "logEntries": [] });
    let Some(build) = builds.find(&name, &id) else {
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
    answer["status"] = match stage {
        Stage::Waiting(_) => "waiting",
        Stage::Building => "building",
        Stage::Ready => "ready",
        Stage::Failed(message) => {
            answer["reason"] = json!({ "message": message, "step": label(*step) });
            "error"
        }
    }
    .into();
    Ok(Json(answer))
}
