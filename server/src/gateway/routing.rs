//! Tells requests to a sandbox from those to the daemon, and checks the sandbox's token.

use std::sync::LazyLock;

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use forkling_engine::Engine;
use tokio::sync::Mutex;
use tower::ServiceExt;

use super::agent::Target;
use super::tokens::{Signed, Token};
use super::{envd, interpreter, ports};
use crate::daemon::Daemon;
use crate::http::{Problem, Result, header_text, query};

const ENVD_PORT: u16 = 49_983;
const INTERPRETER_PORT: u16 = 49_999;
const ID_LEN: usize = 20;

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
    serve(daemon, &id, port, request).await
}

/// With one URL for all sandboxes, only the signature says which is meant, and it can only be tried against each
/// token. Anyone can ask for that, so searches take turns: a flood of them holds one thread.
async fn find_signer(daemon: &Daemon, signed: Signed, operation: &'static str) -> Result<String> {
    let malformed = "invalid signature: it must be `v1_` and a SHA-256 digest in base64";
    ensure!(signed.is_well_formed(), Problem::unauthorized(malformed));
    signed.check_expiry()?;
    let turn = SIGNER_SEARCH.lock().await;
    let own = daemon.clone();
    let search = move |engine: &Engine| {
        // Held here, since the search goes on if the client hangs up.
        let _turn = turn;
        let mut ids = engine.list().into_iter().map(|info| info.id);
        Ok(ids.find(|id| signed.is_by(&own, id.as_str(), operation)))
    };
    let signer = daemon.call(search).await?;
    signer.map(|id| id.to_string()).ok_or_else(|| Problem::unauthorized("invalid signature"))
}

async fn serve(daemon: Daemon, id: &str, port: u16, mut request: Request) -> Result<Response> {
    // By its id alone: a name could be guessed, and the id is all that a public port asks for.
    let info = daemon.engine.sandbox(id).filter(|info| info.id.as_str() == id);
    let info = info.ok_or_else(|| Problem::not_running(id, "it does not exist, or was killed"))?;
    let has_access = Token::Access.is_in(request.headers(), &daemon, id);
    let has_traffic = Token::Traffic.is_in(request.headers(), &daemon, id);
    match (port, signature_of(&request)) {
        _ if has_access => {}
        (ENVD_PORT, Some((signed, operation))) => {
            ensure!(signed.is_by(&daemon, id, operation), Problem::unauthorized("invalid signature"));
            signed.check_expiry()?;
        }
        // The Python SDK sends no other token with these.
        (INTERPRETER_PORT, _) if request.uri().path().starts_with("/contexts") && has_traffic => {}
        (ENVD_PORT | INTERPRETER_PORT, _) => {
            return Err(Problem::unauthorized("send the sandbox's access token as X-Access-Token"));
        }
        _ if info.settings.traffic.private && !has_traffic => {
            let message = "send the sandbox's traffic token as E2B-Traffic-Access-Token";
            return Err(Problem::new(StatusCode::FORBIDDEN, message));
        }
        _ => {}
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
