//! Processes and files, as the SDKs ask for them of a server in the sandbox.

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;

pub(super) fn routes() -> Router {
    // A request gets this far only if the sandbox runs.
    Router::new().route("/health", get(async || StatusCode::NO_CONTENT))
}
