//! The control API's routes. `docs/reference.md` lists them.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use forkling_engine::{CheckpointInfo, Engine, Error, ErrorKind, ForkOptions, Home, SandboxInfo};
use serde::de::DeserializeOwned;
use subtle::ConstantTimeEq;
use tokio::sync::Notify;

use crate::e2b::{HideValues, refuse_hidden_values};
use crate::{KEY_HEADER, PREFIX, e2b, host_tasks, listener, search, telemetry, templates, transfer, tunnel};

const MAX_BODY: usize = 1 << 20;

pub(crate) struct Daemon {
    pub engine: Engine,
    pub home: Home,
    pub has_store: bool,
    pub host_tasks: Arc<host_tasks::HostTasks>,
    pub key: String,
    /// Told once every sandbox is paused.
    pub stopped: Notify,
    pub e2b: e2b::Memory,
    /// What follows `PORT-ID.` in the host name of a sandbox's port.
    pub domain: String,
}

pub(crate) type Shared = State<Arc<Daemon>>;
pub(crate) type Answer<T> = Result<T, Refusal>;

pub(crate) struct Refusal(pub StatusCode, pub Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Conflict | ErrorKind::NeedsSetup => StatusCode::CONFLICT,
            ErrorKind::Exhausted => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(status, error) = self;
        let body = serde_json::json!({ "code": status.as_u16(), "kind": error.kind(), "message": error.to_string() });
        (status, Json(body)).into_response()
    }
}

pub(crate) fn router(daemon: Arc<Daemon>) -> Router {
    let routes = Router::new()
        .route("/shutdown", post(async |State(daemon): Shared| daemon.stop(Engine::shut_down).await))
        .route("/drain", post(async |State(daemon): Shared| daemon.stop(Engine::drain).await))
        .merge(transfer::routes())
        .merge(templates::routes())
        .merge(search::routes())
        .merge(host_tasks::routes())
        .route(
            "/openapi.json",
            get(async || {
                ([(header::CONTENT_TYPE, "application/json")], include_str!("../../docs/openapi.json"))
            }),
        )
        .route("/confinement", get(async |State(daemon): Shared| daemon.answer(Engine::confinement).await))
        .route("/caches", get(async |State(daemon): Shared| Json(daemon.engine.caches())))
        .route("/store", get(async |State(daemon): Shared| daemon.answer(Engine::usage).await))
        .route("/store/collect", post(async |State(daemon): Shared| daemon.answer(Engine::collect).await))
        .route("/store/verify", post(async |State(daemon): Shared| daemon.answer(Engine::verify).await))
        .route(
            "/checkpoints",
            get(async |State(daemon): Shared| {
                daemon
                    .list(|engine| Ok(engine.checkpoints().hide_values()))
                    .await
                    .map(Json)
                    .map_err(Refusal::from)
            }),
        )
        .route("/checkpoints/{checkpoint}", delete(remove))
        .route("/checkpoints/{checkpoint}/fork", post(fork))
        .route("/sandboxes/{sandbox}/checkpoint", post(checkpoint))
        .route("/sandboxes", get(list).post(create))
        .route("/sandboxes/{sandbox}", get(inspect).delete(remove))
        .route("/sandboxes/{sandbox}/pause", post(pause))
        .route("/sandboxes/{sandbox}/resume", post(resume))
        .route("/sandboxes/{sandbox}/fork", post(fork))
        .route("/sandboxes/{sandbox}/logs", get(logs))
        .route("/sandboxes/{sandbox}/agent", get(tunnel::agent))
        .route("/sandboxes/{sandbox}/console", get(tunnel::console))
        .route("/sandboxes/{sandbox}/lease", get(tunnel::lease));
    let own = Router::new()
        .nest(PREFIX, routes)
        .route("/metrics", get(telemetry::metrics))
        .merge(e2b::control_routes())
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(from_fn_with_state(daemon.clone(), require_key))
        .merge(e2b::upload_routes())
        .route("/health", get(async || Json(serde_json::json!({ "status": "alive" }))))
        .route("/ready", get(ready))
        .layer(map_response(refuse_in_json))
        .with_state(daemon.clone());
    // Before any routing and outside the key's layer: a request to a sandbox has that sandbox's token instead.
    Router::new()
        .fallback_service(own)
        .layer(from_fn_with_state(daemon, e2b::divert_to_sandbox))
        .layer(from_fn(listener::close_after_refusal))
        .layer(from_fn(telemetry::log_request))
}

/// Not 404, which the SDKs take to mean that a sandbox or a template does not exist.
async fn no_route(request: Request) -> Refusal {
    let message = format!("Forkling does not support {} {}", request.method(), request.uri().path());
    Refusal(StatusCode::NOT_IMPLEMENTED, Error::new(ErrorKind::Invalid, message))
}

/// The framework refuses a body that is too large, or a path that it cannot decode, in plain text.
pub(crate) async fn refuse_in_json(response: Response) -> Response {
    const MAX_TEXT: usize = 4096;
    let status = response.status();
    let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    if is_json || !status.is_client_error() {
        return response;
    }
    let text = axum::body::to_bytes(response.into_body(), MAX_TEXT).await.unwrap_or_default();
    let message = match status {
        StatusCode::PAYLOAD_TOO_LARGE => "the request's body is too large".to_owned(),
        _ if text.is_empty() => status.to_string(),
        _ => String::from_utf8_lossy(&text).into_owned(),
    };
    Refusal(status, Error::new(ErrorKind::Invalid, message)).into_response()
}

/// Any local user can reach a loopback port.
async fn require_key(State(daemon): Shared, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let header = |name| headers.get(name).map(|value| value.as_bytes());
    // Prometheus can send only the second.
    let offered =
        header(KEY_HEADER).or_else(|| header("authorization")?.strip_prefix(b"Bearer ")).unwrap_or_default();
    if bool::from(offered.ct_eq(daemon.key.as_bytes())) {
        return next.run(request).await;
    }
    let error = Error::new(ErrorKind::Invalid, "send the contents of the home's `key` file as X-API-KEY");
    Refusal(StatusCode::UNAUTHORIZED, error).into_response()
}

impl Daemon {
    /// Runs an engine call to its end, even if the client hangs up.
    pub async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Engine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let daemon = self.clone();
        tokio::task::spawn_blocking(move || work(&daemon.engine)).await.map_err(Error::failed)?
    }

    pub async fn answer<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Engine) -> Result<T, Error> + Send + 'static,
    ) -> Answer<Json<T>> {
        Ok(Json(self.call(work).await?))
    }

    /// The same as [`Self::answer`], for sandboxes and checkpoints: their variables' values are hidden.
    pub async fn describe<T: HideValues + Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Engine) -> Result<T, Error> + Send + 'static,
    ) -> Answer<Json<T>> {
        self.answer(|engine| work(engine).map(T::hide_values)).await
    }

    /// The same as [`Self::call`], after a look at what other daemons have written to the store.
    pub async fn list<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Engine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.call(|engine| {
            engine.refresh();
            work(engine)
        })
        .await
    }

    /// The engine, once it knows what the store has under this id or name.
    pub async fn catch_up_on(self: &Arc<Self>, reference: &str) -> Result<&Engine, Error> {
        if self.has_store {
            let reference = reference.to_owned();
            self.call(move |engine| engine.refresh_one(&reference)).await?;
        }
        Ok(&self.engine)
    }

    async fn stop(self: &Arc<Self>, close: fn(&Engine) -> Result<(), Error>) -> Answer<Json<()>> {
        let daemon = self.clone();
        self.answer(move |engine| close(engine).map(|()| daemon.stopped.notify_one())).await
    }
}

/// An empty body stands for all the defaults.
pub(crate) fn parse<T: DeserializeOwned + Default>(body: &[u8]) -> Result<T, Error> {
    if body.is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice(body)
        .map_err(|error| Error::new(ErrorKind::Invalid, format!("the request is not valid: {error}")))
}

/// Anyone may ask, so the store's address and its words stay in the log.
async fn ready(State(daemon): Shared) -> Answer<Json<serde_json::Value>> {
    daemon.engine.check_ready().map(|()| Json(serde_json::json!({ "status": "ready" }))).map_err(|error| {
        let is_stopping = error.kind() == ErrorKind::Conflict;
        Refusal(
            StatusCode::SERVICE_UNAVAILABLE,
            if is_stopping { error } else { Error::failed("the store does not answer") },
        )
    })
}

async fn list(State(daemon): Shared) -> Answer<Json<Vec<SandboxInfo>>> {
    Ok(Json(daemon.list(|engine| Ok(engine.list().hide_values())).await?))
}

async fn create(State(daemon): Shared, body: Bytes) -> Answer<Json<SandboxInfo>> {
    let create = move |engine: &Engine| {
        let options = templates::create_options(engine, &body)?;
        refuse_hidden_values(&options.settings)?;
        engine.create(options)
    };
    daemon.describe(create).await
}

async fn inspect(State(daemon): Shared, Path(sandbox): Path<String>) -> Answer<Json<SandboxInfo>> {
    daemon.describe(move |engine| engine.inspect(&sandbox)).await
}

async fn remove(State(daemon): Shared, Path(sandbox): Path<String>) -> Answer<Json<()>> {
    daemon.answer(move |engine| engine.remove(&sandbox)).await
}

async fn pause(State(daemon): Shared, Path(sandbox): Path<String>, body: Bytes) -> Answer<Json<SandboxInfo>> {
    daemon.describe(move |engine| engine.pause_with(&sandbox, parse(&body)?)).await
}

async fn resume(
    State(daemon): Shared,
    Path(sandbox): Path<String>,
    body: Bytes,
) -> Answer<Json<SandboxInfo>> {
    daemon.describe(move |engine| engine.resume_with(&sandbox, parse(&body)?)).await
}

async fn fork(
    State(daemon): Shared,
    Path(sandbox): Path<String>,
    body: Bytes,
) -> Answer<Json<Vec<SandboxInfo>>> {
    let options: ForkOptions = parse(&body)?;
    options.settings.iter().try_for_each(refuse_hidden_values)?;
    daemon.describe(move |engine| engine.fork_with(&sandbox, options)).await
}

async fn checkpoint(
    State(daemon): Shared,
    Path(sandbox): Path<String>,
    body: Bytes,
) -> Answer<Json<CheckpointInfo>> {
    daemon.describe(move |engine| engine.checkpoint(&sandbox, parse(&body)?)).await
}

async fn logs(State(daemon): Shared, Path(sandbox): Path<String>) -> Answer<Vec<u8>> {
    Ok(daemon.call(move |engine| engine.logs(&sandbox)).await?)
}
