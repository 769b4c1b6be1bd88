//! Keeps a request counted for as long as its answer, or its upgraded connection, lasts.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;

use crate::api::PREFIX;
use crate::daemon::Daemon;
use crate::daemon::uses::Use;
use crate::http::ConnectionPermit;

/// Stands for the daemon as a whole among the ids of sandboxes.
pub(super) const EVERYTHING: &str = "";

pub(super) async fn while_served<F: Future<Output = Response>>(
    used: Use,
    mut request: Request,
    serve: impl FnOnce(Request) -> F,
) -> Response {
    let used = Arc::new(used);
    if let Some(permit) = request.extensions_mut().get_mut::<ConnectionPermit>() {
        permit.companions.push(used.clone());
    }
    serve(request).await.map(|body| {
        Body::new(body.map_err(move |error| {
            let _lasts_as_long_as_the_body = &used;
            error
        }))
    })
}

/// A drain does not wait for what never ends, nor for what only looks at the daemon or stops it.
fn is_waited_for(request: &Request) -> bool {
    let path = request.uri().path();
    let is_own = |rest: &str| {
        ["/events", "/shutdown", "/drain"].contains(&rest)
            || rest.ends_with("/lease")
            || rest.starts_with("/host_tasks/")
    };
    !["/health", "/ready", "/metrics"].contains(&path) && !path.strip_prefix(PREFIX).is_some_and(is_own)
}

pub(crate) async fn count_request(daemon: Daemon, request: Request, next: Next) -> Response {
    let Some(fleet) = &daemon.fleet else { return next.run(request).await };
    let mut response = if is_waited_for(&request) {
        *fleet.last_request.lock() = Instant::now();
        while_served(fleet.uses.enter(EVERYTHING).await, request, |request| next.run(request)).await
    } else {
        next.run(request).await
    };
    // So that the client's next request goes to another daemon.
    if fleet.is_draining() && response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
