//! Joins the three sets of routes, and puts the key in front of those that need it.

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use forkling_engine::{Error, ErrorKind};
use subtle::ConstantTimeEq;

use super::listener::close_after_refusal;
use super::openapi;
use crate::api::{KEY_HEADER, PREFIX};
use crate::daemon::Daemon;
use crate::gateway::routing::divert_to_sandbox;
use crate::http::{Refusal, refuse_in_json};
use crate::telemetry::log_request;
use crate::{e2b, native};

const MAX_BODY: usize = 1 << 20;

pub(super) fn router(daemon: Daemon) -> Router {
    let (e2b_control, e2b_uploads) = e2b::routes();
    let (with_key, api) = native::routes().merge(e2b_control).split_for_parts();
    let (without_key, health_api) = native::admin::routes().split_for_parts();
    let own = with_key
        .route(&format!("{PREFIX}/openapi.json"), openapi::description(api.merge_from(health_api)))
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(from_fn_with_state(daemon.clone(), require_key))
        .merge(e2b_uploads)
        .merge(without_key)
        .layer(map_response(refuse_in_json))
        .with_state(daemon.clone());
    // Before any routing and outside the key's layer: a request to a sandbox has that sandbox's token instead.
    Router::new()
        .fallback_service(own)
        .layer(from_fn_with_state(daemon, divert_to_sandbox))
        .layer(from_fn(close_after_refusal))
        .layer(from_fn(log_request))
}

/// Not 404, which the SDKs take to mean that a sandbox or a template does not exist.
async fn no_route(request: Request) -> Refusal {
    let message = format!("Forkling does not support {} {}", request.method(), request.uri().path());
    Refusal(StatusCode::NOT_IMPLEMENTED, Error::new(ErrorKind::Invalid, message))
}

/// Any local user can reach a loopback port.
async fn require_key(daemon: Daemon, request: Request, next: Next) -> Response {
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
