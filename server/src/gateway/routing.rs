//! Tells requests to a sandbox from those to the daemon, and checks the sandbox's token.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use forkling_engine::{Engine, Match};
use tokio::sync::Mutex;
use tokio::time::sleep;
use tower::ServiceExt;

use super::agent::Target;
use super::tokens::{Signed, Token, possible_issuers};
use super::{envd, interpreter, ports};
use crate::daemon::Daemon;
use crate::fleet::{Served, Subject, dispatch, refuse_if_gone_back};
use crate::http::{Problem, Refusal, Result, header_text, query};

const ENVD_PORT: u16 = 49_983;
const INTERPRETER_PORT: u16 = 49_999;
const ID_LEN: usize = 20;
const BETWEEN_REFRESHES: Duration = Duration::from_secs(1);

static ENVD: LazyLock<Router> = LazyLock::new(|| envd::routes().fallback(no_route));
static INTERPRETER: LazyLock<Router> = LazyLock::new(|| interpreter::routes().fallback(no_route));
/// Held by the search of [`find_signer`] that has its turn.
static SIGNER_SEARCH: Mutex<()> = Mutex::const_new(());

async fn no_route(request: Request) -> Problem {
    let message =
        format!("Forkling does not support {} {} in a sandbox", request.method(), request.uri().path());
    Problem::new(StatusCode::NOT_IMPLEMENTED, message)
}

/// The sandbox and port that the headers name, or else a host name of the form `PORT-ID.DOMAIN`.
fn addressee(request: &Request) -> Result<Option<(String, u16)>> {
    let text = |name| header_text(request.headers(), name);
    if let Some(id) = text("e2b-sandbox-id") {
        let port = text("e2b-sandbox-port").map_or(Ok(ENVD_PORT), str::parse);
        let port = port.map_err(|_| Problem::invalid("E2b-Sandbox-Port is not a port"))?;
        return Ok(Some((id.to_owned(), port)));
    }
    let by_host = || {
        let (port, id) = text(header::HOST.as_str())?.split_once('.')?.0.split_once('-')?;
        let is_id = id.len() == ID_LEN && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        Some((id.to_ascii_lowercase(), port.parse().ok().filter(|_| is_id)?))
    };
    Ok(by_host())
}

fn signature_of(request: &Request) -> Option<(Signed, &'static str)> {
    let operation = if [Method::GET, Method::HEAD].contains(request.method()) { "read" } else { "write" };
    let uri = Some(request.uri()).filter(|uri| uri.path() == "/files")?;
    Some((query(uri).ok()?, operation))
}

pub(crate) async fn divert_to_sandbox(daemon: Daemon, request: Request, next: Next) -> Result<Response> {
    let (id, port) = match (addressee(&request)?, signature_of(&request)) {
        (Some(addressee), _) => addressee,
        (None, Some((signed, operation))) => (find_signer(&daemon, signed, operation).await?, ENVD_PORT),
        (None, None) if request.uri().path() != "/files" => return Ok(next.run(request).await),
        (None, None) => return Err(Problem::unauthorized("missing signature query parameter")),
    };
    let subject = Subject::Named { reference: id.clone(), by: Match::Id, may_start: true };
    let here = async |Served { request, .. }| serve(daemon.clone(), &id, port, request).await.into_response();
    dispatch(&daemon, subject, (request, None), here).await.map_err(|Refusal(status, error)| {
        // Anyone may ask, so the names of the daemons and of the store stay in the log.
        tracing::warn!("a request for sandbox {id:?} has failed: {error}");
        let what = if status == StatusCode::BAD_GATEWAY {
            "was lost during the request"
        } else {
            "cannot be reached now"
        };
        Problem::new(status, format!("the sandbox's daemon {what}"))
    })
}

/// With one URL for all sandboxes, only the signature says which is meant, and it can only be tried against each
/// token. Anyone can ask for that, so searches take turns: a flood of them holds one thread.
async fn find_signer(daemon: &Daemon, signed: Signed, operation: &'static str) -> Result<String> {
    let malformed = "invalid signature: it must be `v1_` and a SHA-256 digest in base64";
    ensure!(signed.is_well_formed(), Problem::unauthorized(malformed));
    signed.check_expiry()?;
    let (signed, asked) = (Arc::new(signed), Instant::now());
    let mut signer = search_signer(daemon, signed.clone(), operation).await?;
    // Another daemon may have made it just now. All who miss within a second share one look at the others.
    if let Some(fleet) = daemon.fleet.as_ref().filter(|_| signer.is_none()) {
        let mut refreshed = fleet.refreshed_without_a_key.lock().await;
        if *refreshed < asked {
            sleep(BETWEEN_REFRESHES.saturating_sub(refreshed.elapsed())).await;
            *refreshed = Instant::now();
            let _ = daemon.call(Engine::refresh_all).await;
        }
        drop(refreshed);
        signer = search_signer(daemon, signed, operation).await?;
    }
    signer.ok_or_else(|| Problem::unauthorized("invalid signature"))
}

async fn search_signer(
    daemon: &Daemon,
    signed: Arc<Signed>,
    operation: &'static str,
) -> Result<Option<String>> {
    let turn = SIGNER_SEARCH.lock().await;
    let own = daemon.clone();
    let search = move |engine: &Engine| {
        // Held here, since the search goes on if the client hangs up.
        let _turn = turn;
        let in_project = |daemon: Daemon| {
            let keys = possible_issuers(&daemon);
            let mut ids = daemon.engine.list().into_iter().map(|info| info.id);
            ids.find(|id| keys.iter().any(|key| signed.is_by(&daemon, key, id.as_str(), operation)))
        };
        Ok(engine.projects().iter().find_map(|project| in_project(own.in_project(&project.name).ok()?)))
    };
    Ok(daemon.call(search).await?.map(|id| id.to_string()))
}

async fn serve(daemon: Daemon, id: &str, port: u16, mut request: Request) -> Result<Response> {
    if daemon.fleet.is_some() && !daemon.engine.runs(id)
        || daemon.has_store && daemon.engine.project_of(id).is_none()
    {
        let id = id.to_owned();
        // While the store fails, this goes by what was last known.
        let _ = daemon.call(move |engine| engine.refresh_by_id(&id)).await;
    }
    // By its id alone: a name could be guessed, and the id is all that a public port asks for.
    let daemon = daemon.engine.project_of(id).and_then(|project| daemon.in_project(&project).ok());
    let found = daemon.and_then(|daemon| Some((daemon.engine.sandbox(id)?, daemon)));
    let (info, mut daemon) =
        found.ok_or_else(|| Problem::not_running(id, "it does not exist, or was killed"))?;
    let [access, traffic] = [(Token::Access, Token::ACCESS_HEADER), (Token::Traffic, Token::TRAFFIC_HEADER)]
        .map(|(token, header)| token.issuer(&daemon, id, request.headers().get(header)?.as_bytes()));
    let key = match (port, signature_of(&request)) {
        _ if access.is_some() => access,
        (ENVD_PORT, Some((signed, operation))) => {
            let signer =
                possible_issuers(&daemon).into_iter().find(|key| signed.is_by(&daemon, key, id, operation));
            ensure!(signer.is_some(), Problem::unauthorized("invalid signature"));
            signed.check_expiry().map(|()| signer)?
        }
        // The Python SDK sends no other token with these.
        (INTERPRETER_PORT, _) if request.uri().path().starts_with("/contexts") && traffic.is_some() => {
            traffic
        }
        (ENVD_PORT | INTERPRETER_PORT, _) => {
            return Err(Problem::unauthorized("send the sandbox's access token as X-Access-Token"));
        }
        _ if info.settings.traffic.private && traffic.is_none() => {
            let message = "send the sandbox's traffic token as E2B-Traffic-Access-Token";
            return Err(Problem::new(StatusCode::FORBIDDEN, message));
        }
        _ => traffic,
    };
    if let Some(key) = key {
        daemon = daemon.for_key(key, daemon.engine.project())?;
        refuse_if_gone_back(&daemon, id).await?;
    }
    let target = Target { daemon, info: info.into() };
    target.wake().await?;
    let routes = match port {
        ENVD_PORT => &ENVD,
        INTERPRETER_PORT => &INTERPRETER,
        _ => return ports::forward(&target, port, request).await,
    };
    request.extensions_mut().insert(target);
    Ok(Router::clone(routes).oneshot(request).await.into_response())
}
