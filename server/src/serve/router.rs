//! Joins the three sets of routes, and puts the guard in front of those that need a key.

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::{from_fn, from_fn_with_state, map_response};

use super::guard::{no_route, require_key};
use super::listener::close_after_refusal;
use super::openapi;
use crate::daemon::Daemon;
use crate::fleet::{rules, tracking};
use crate::gateway::routing::divert_to_sandbox;
use crate::http::{Needs, refuse_in_json};
use crate::telemetry::log_request;
use crate::{e2b, native};

const MAX_BODY: usize = 1 << 20;

pub(super) fn router(daemon: Daemon) -> Router {
    let (e2b_control, e2b_uploads) = e2b::routes();
    let (with_key, mut api) = native::routes().merge(e2b_control).merge(openapi::routes()).split_for_parts();
    let (without_key, open_api) =
        native::admin::routes().merge(native::page::routes()).merge(e2b_uploads).split_for_parts();
    let needs = Arc::new(Needs::of(&mut api));
    let guard = move |daemon, request, next| require_key(daemon, needs.clone(), request, next);
    let to_its_daemon = from_fn_with_state(daemon.clone(), rules::route);
    let own = with_key
        .route_layer(to_its_daemon.clone())
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
        .layer(openapi::Description::layer(api.merge_from(open_api)))
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(from_fn_with_state(daemon.clone(), guard))
        .merge(without_key.route_layer(to_its_daemon))
        .merge(native::page::files())
        .layer(map_response(refuse_in_json))
        .with_state(daemon.clone());
    // Before any routing and outside the guard: a request to a sandbox has that sandbox's token instead.
    Router::new()
        .fallback_service(own)
        .layer(from_fn_with_state(daemon.clone(), divert_to_sandbox))
        .layer(from_fn_with_state(daemon, tracking::count_request))
        .layer(from_fn(close_after_refusal))
        .layer(from_fn(log_request))
}
