//! The life of a sandbox, on the SDKs' control plane. Paths that do not start with `/sandboxes` are below
//! `/sandboxes/{id}`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use forkling_engine::{
    CheckpointOptions, Engine, Error, ForkOptions, PauseOptions, SandboxInfo, Settings, State as Stage,
    is_reserved,
};
use forkling_protocol::Request;
use parking_lot::Mutex;
use serde_json::json;

use super::describe::{self, DetailedSandbox, ListedSnapshot, detailed, untagged};
use super::options::{self, Snapshot, timeout};
use crate::daemon::{Daemon, Lane, with_disk};
use crate::gateway::{Conversation, Target};
use crate::http::{Problem, Result, parse};

const REMEMBERED_CREATIONS: usize = 4096;
const HEALTH_CHECK: Duration = Duration::from_secs(30);

/// The sandbox that each recent idempotency key made, with the request's hash. It is locked while it is made.
type Creation = Arc<tokio::sync::Mutex<Option<(String, blake3::Hash)>>>;

/// By the hashes of their keys, newest first.
pub(super) type Creations = Extension<Arc<Mutex<VecDeque<(blake3::Hash, Creation)>>>>;

fn creation_for(recent: &Creations, key: &[u8]) -> Creation {
    let key = blake3::hash(key);
    let mut recent = recent.lock();
    if let Some((_, known)) = recent.iter().find(|(known, _)| *known == key) {
        return known.clone();
    }
    recent.truncate(REMEMBERED_CREATIONS - 1);
    recent.push_front((key, Creation::default()));
    recent[0].1.clone()
}

/// By its whole id or name, never by the start of an id.
pub(super) async fn find(daemon: &Daemon, id: &str) -> Result<SandboxInfo> {
    daemon.catch_up_on(id).await?.sandbox(id).ok_or_else(|| Error::no_sandbox(id).into())
}

/// Runs engine calls on a sandbox in its turn. `work` is also given the sandbox as it was when the request came.
async fn with_sandbox<T: Send + 'static>(
    daemon: &Daemon,
    id: &str,
    lane: Lane,
    work: impl FnOnce(&Engine, &str, &SandboxInfo) -> Result<T> + Send + 'static,
) -> Result<T> {
    let info = find(daemon, id).await?;
    let id = info.id.clone();
    daemon.in_turn(id.as_str(), lane, move |engine, id| Ok(work(engine, id, &info))).await?
}

/// Until the deadline is set, counting from when the guest is ready, a distant one stands in. A crash in
/// between then leaves no sandbox for ever.
fn provisional(mut settings: Settings, seconds: Option<u64>) -> Settings {
    (settings.score, settings.output) = (None, None);
    settings.lifetime.time_out_in(timeout(seconds).saturating_add(Duration::from_secs(3600)));
    settings
}

fn start_clock(engine: &Engine, new: &SandboxInfo, seconds: Option<u64>) -> Result<SandboxInfo, Error> {
    engine.start_clock_of(new, timeout(seconds))
}

fn start(engine: &Engine, request: &options::Create) -> Result<SandboxInfo> {
    let template = untagged(&request.template);
    if !is_reserved(template) {
        engine.refresh_one(template)?;
    }
    let new = if let Some(snapshot) = engine.kept_checkpoint(template) {
        let is_same = request.shape(snapshot.shape).validated()? == snapshot.shape;
        let resizing = "giving a sandbox other vCPUs or memory than its snapshot has";
        ensure!(is_same, Problem::unsupported(resizing));
        let mut options = ForkOptions::default();
        options.settings = Some(provisional(request.settings(&snapshot.settings)?, request.timeout));
        engine.fork_with(&snapshot.id, options)?.remove(0)
    } else {
        let mut options = engine.options_for(template)?;
        options.shape = request.shape(options.shape);
        options.settings = provisional(request.settings(&Settings::default())?, request.timeout);
        with_disk(engine, template, || engine.create(options.clone()))?
    };
    Ok(start_clock(engine, &new, request.timeout)?)
}

/// Creates a sandbox from a template or a snapshot. It honours `Idempotency-Key`.
#[utoipa::path(
    post, path = "/sandboxes",
    request_body = options::Create,
    responses((status = 201, body = DetailedSandbox)),
)]
pub async fn create(daemon: Daemon, recent: Creations, headers: HeaderMap, body: Bytes) -> Result<Response> {
    let request: options::Create = parse(&body)?;
    let hash = blake3::hash(&body);
    let creation = headers.get("idempotency-key").map(|key| {
        creation_for(&recent, &[daemon.engine.project().as_str().as_bytes(), key.as_bytes()].join(&0))
    });
    let mut made = creation.unwrap_or_default().lock_owned().await;
    let mut once = move |engine: &Engine| -> Result<SandboxInfo> {
        let Some((id, earlier)) = &*made else {
            let info = start(engine, &request)?;
            *made = Some((info.id.to_string(), hash));
            return Ok(info);
        };
        ensure!(*earlier == hash, Problem::conflict("this Idempotency-Key was used for a different request"));
        engine.refresh_one(id)?;
        Ok(engine.sandbox(id).ok_or_else(|| Error::no_sandbox(id))?)
    };
    let info = daemon.call(move |engine| Ok(once(engine))).await??;
    Ok((StatusCode::CREATED, Json(detailed(&daemon, &info))).into_response())
}

/// Describes a sandbox.
#[utoipa::path(get, path = "/", responses((status = 200, body = DetailedSandbox)))]
pub async fn inspect(daemon: Daemon, Path(id): Path<String>) -> Result<Json<DetailedSandbox>> {
    Ok(Json(detailed(&daemon, &find(&daemon, &id).await?)))
}

/// Removes a sandbox.
#[utoipa::path(delete, path = "/", responses((status = 204)))]
pub async fn kill(daemon: Daemon, Path(id): Path<String>) -> Result<StatusCode> {
    with_sandbox(&daemon, &id, Lane::Remove, |engine, id, _| Ok(engine.remove(id)?)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// An SDK's caller cannot be told that a sandbox went back in time, so it has to ask for what loses no file.
fn needs_recovery(SandboxInfo { id, state, reason, checkpoint, .. }: &SandboxInfo) -> Problem {
    let why = format!("{}: {}", state.as_str(), reason.as_deref().unwrap_or_default());
    Problem::conflict(format!(
        "sandbox {id} is {why}; connect with on_resume=\"reboot\" to boot its newest disk, or run `forkling resume \
     {id}` to take it back to its state of {}",
        checkpoint.sealed_at
    ))
}

/// Sees to it that a sandbox runs. Gives 201 if that resumed it.
#[utoipa::path(
    post, path = "/sandboxes/{id}/connect",
    request_body = options::Connect,
    responses((status = 200, body = DetailedSandbox), (status = 201, body = DetailedSandbox)),
)]
pub async fn connect(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Result<impl IntoResponse> {
    let request: options::Connect = parse(&body)?;
    let (status, info) = with_sandbox(&daemon, &id, Lane::Change, move |engine, id, before| {
        request.check(before.shape)?;
        // The time-out only ever grows, and one that runs without any is given none.
        let is_endless = before.state == Stage::Running && before.settings.lifetime.deadline_ms.is_none();
        let change = |Settings { lifetime, .. }: &mut Settings| {
            if is_endless {
                return;
            }
            // A sandbox that the SDKs did not make is paused at its time-out, never removed.
            if lifetime.timeout_seconds.is_none() {
                lifetime.on_timeout = forkling_engine::OnTimeout::Pause;
            }
            let mut wanted = lifetime.clone();
            wanted.time_out_in(timeout(request.timeout));
            if wanted.deadline_ms > lifetime.deadline_ms {
                *lifetime = wanted;
            }
        };
        let info = match before.state {
            _ if request.memory == Some(false) => engine.wake_by_reboot(id, change)?,
            Stage::Exited | Stage::Interrupted => return Err(needs_recovery(before)),
            _ => engine.wake(id, change)?,
        };
        Ok((if before.state == Stage::Running { StatusCode::OK } else { StatusCode::CREATED }, info))
    })
    .await?;
    Ok((status, Json(detailed(&daemon, &info))))
}

async fn check_health(target: &Target) -> Result<()> {
    match tokio::time::timeout(HEALTH_CHECK, Conversation::ask(target, Request::Metrics)).await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(problem)) if problem.status == StatusCode::TOO_MANY_REQUESTS => Err(problem),
        _ => Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "the guest's agent does not answer")),
    }
}

/// Pauses a sandbox. Gives 409 if it was paused already.
#[utoipa::path(post, path = "/pause", request_body = options::Pause, responses((status = 204)))]
pub async fn pause(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Result<StatusCode> {
    let request: options::Pause = parse(&body)?;
    let info = find(&daemon, &id).await?;
    if request.require_healthy_guest == Some(true) && info.state == Stage::Running {
        check_health(&Target { daemon: daemon.clone(), info: info.into() }).await?;
    }
    let mut options = PauseOptions::default();
    options.files_only = request.memory == Some(false);
    let pause = move |engine: &Engine, id: &str, before: &SandboxInfo| {
        // The SDKs take 409 to mean that it is paused already, so no failure may have that status.
        engine.pause_with(id, options).map_err(Problem::from).map_err(|problem| match problem.status {
            StatusCode::CONFLICT => Problem::invalid(problem.message),
            _ => problem,
        })?;
        ensure!(before.state != Stage::Paused, Problem::conflict(format!("sandbox {id} is already paused")));
        Ok(StatusCode::NO_CONTENT)
    };
    with_sandbox(&daemon, &id, Lane::Pause, pause).await
}

async fn configure(
    daemon: &Daemon,
    id: &str,
    change: impl FnOnce(&mut Settings) + Send + 'static,
) -> Result<StatusCode> {
    with_sandbox(daemon, id, Lane::Change, |engine, id, _| Ok(engine.configure(id, change)?)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Sets the time-out.
#[utoipa::path(post, path = "/timeout", request_body = options::Timeout, responses((status = 204)))]
pub async fn set_timeout(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Result<StatusCode> {
    let request: options::Timeout = parse(&body)?;
    let seconds = request.timeout.ok_or_else(|| Problem::invalid("the request has no timeout"))?;
    let info = find(&daemon, &id).await?;
    let has_clock = info.state == Stage::Running || info.settings.lifetime.deadline_ms.is_some();
    ensure!(has_clock, Problem::not_found(format!("sandbox {id} is not running; connect to resume it")));
    configure(&daemon, &id, move |settings| settings.lifetime.time_out_in(Duration::from_secs(seconds))).await
}

/// Sets how long it is kept while paused.
#[utoipa::path(put, path = "/paused-retention", request_body = options::Retention, responses((status = 204)))]
pub async fn set_retention(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Result<StatusCode> {
    let seconds = options::retention(parse::<options::Retention>(&body)?.paused_retention_seconds)?;
    configure(&daemon, &id, move |settings| settings.lifetime.retain_for(seconds)).await
}

/// Replaces the lists of destinations.
#[utoipa::path(put, path = "/network", request_body = options::Network, responses((status = 204)))]
pub async fn set_network(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Result<StatusCode> {
    let network: options::Network = parse(&body)?;
    network.check()?;
    configure(&daemon, &id, |settings| network.apply(&mut settings.traffic)).await
}

/// Forks a sandbox. Each result has `sandbox` or `error`.
#[utoipa::path(post, path = "/fork", request_body = options::Fork, responses((status = 201, body = [Object])))]
pub async fn fork(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Result<impl IntoResponse> {
    let options::Fork { timeout: seconds, count } = parse(&body)?;
    let parent = find(&daemon, &id).await?;
    daemon.wait_until_free(parent.id.as_str()).await?;
    let children = daemon.call(move |engine| {
        let mut options = ForkOptions::default();
        options.count = count.unwrap_or(1);
        options.settings = Some(provisional(Settings::clone(&parent.settings), seconds));
        let children = engine.fork_with(parent.id.as_str(), options)?;
        Ok(Vec::from_iter(children.iter().map(|child| start_clock(engine, child, seconds))))
    });
    let result = |child: Result<SandboxInfo, Error>| match child.map_err(Problem::from) {
        Ok(info) => json!({ "sandbox": detailed(&daemon, &info) }),
        Err(problem) => json!({ "error": { "code": problem.status.as_u16(), "message": problem.message } }),
    };
    Ok((StatusCode::CREATED, Json(Vec::from_iter(children.await?.into_iter().map(result)))))
}

/// Takes a snapshot, which is a checkpoint. Its id serves as a template's.
#[utoipa::path(post, path = "/snapshots", request_body = Snapshot, responses((status = 201, body = ListedSnapshot)))]
pub async fn snapshot(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Result<impl IntoResponse> {
    let request: Snapshot = parse(&body)?;
    let id = find(&daemon, &id).await?.id;
    let mut options = CheckpointOptions::default();
    options.name = request.name.as_deref().map(|name| untagged(name).to_owned());
    // Or it would hide that template from the SDKs.
    if let Some(name) = options.name.clone() {
        let is_free = daemon.call(move |engine| engine.options_for(&name)).await.is_err();
        ensure!(is_free, Problem::conflict("that name belongs to a template; choose another"));
    }
    options.wait = true;
    options.replace = true;
    options.files_only = request.memory == Some(false);
    daemon.wait_until_free(id.as_str()).await?;
    let checkpoint = daemon.call(move |engine| engine.checkpoint(id.as_str(), options)).await?;
    Ok((StatusCode::CREATED, Json(describe::snapshot(&checkpoint))))
}
