//! Lets a request through to a route only with a key that may use it, and as that key's project.

use std::sync::Arc;

use axum::extract::{MatchedPath, Request};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use forkling_engine::{Engine, Error, ErrorKind, KeyInfo, Project};

use crate::daemon::Daemon;
use crate::gateway::tokens::Token;
use crate::http::{Answer, Need, Needs, Refusal, offered_key, offered_project};
use crate::peers::Forwarded;

/// Not 404, which the SDKs take to mean that a sandbox or a template does not exist.
pub(super) async fn no_route(request: Request) -> Refusal {
    let message = format!("Forkling does not support {} {}", request.method(), request.uri().path());
    Refusal(StatusCode::NOT_IMPLEMENTED, Error::new(ErrorKind::Invalid, message))
}

/// The request's key, and the project that it acts in unless it asks for another.
fn authenticate(daemon: &Daemon, request: &Request) -> Option<(KeyInfo, Project)> {
    let offered = &offered_key(request.headers())?;
    if let Some(key) = daemon.authenticate(offered) {
        return Some((key.clone(), key.project));
    }
    // E2B's SDKs reach a volume's files with its token.
    let volume = request.uri().path().strip_prefix("/volumecontent/")?.split('/').next()?;
    Token::Volume.issuer(daemon, volume, offered).zip(daemon.engine.project_of_volume(volume))
}

/// Any local user can reach a loopback port, so even there every request needs a key.
pub(super) async fn require_key(
    daemon: Daemon,
    needs: Arc<Needs>,
    mut request: Request,
    next: Next,
) -> Answer<Response> {
    let Some((key, mut project)) = authenticate(&daemon, &request) else {
        let advice = "send a key as X-API-KEY: one from `forkling key create` that is not revoked, or the contents of the home's `key` file";
        return Err(Refusal(StatusCode::UNAUTHORIZED, Error::new(ErrorKind::Invalid, advice)));
    };
    let route = request.extensions().get::<MatchedPath>();
    let Some(need) = route.and_then(|route| needs.get(route.as_str(), request.method())) else {
        return Err(no_route(request).await);
    };
    need.check(&key, "this request")?;
    if let Some(other) = offered_project(request.headers()).filter(|name| *name != project.as_str()) {
        Need::Operator.check(&key, "acting in another project")?;
        project = other.parse()?;
    }
    let daemon = daemon.for_key(key, &project)?;
    // One that was forwarded has been counted.
    if !daemon.caller.is_operator() && request.extensions().get::<Forwarded>().is_none() {
        match daemon.engine.counts_requests_elsewhere() {
            true => daemon.call(Engine::count_request).await?,
            false => daemon.engine.count_request_here()?,
        }
    }
    request.extensions_mut().insert(daemon);
    Ok(next.run(request).await)
}
