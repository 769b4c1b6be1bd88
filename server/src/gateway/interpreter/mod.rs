//! The code interpreter's routes. The contexts themselves live in the guest's agent.

mod contexts;
mod execute;
mod lines;
mod text;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::routing::{delete, get, post};
use forkling_protocol::frame::MAX_PAYLOAD;

use crate::http::refuse_in_json;

pub(super) fn routes() -> Router {
    Router::new()
        .route("/health", get(axum::Json("OK")))
        .route("/execute", post(execute::execute))
        .route("/contexts", get(contexts::list).post(contexts::create))
        .route("/contexts/{id}", delete(contexts::remove))
        .route("/contexts/{id}/restart", post(contexts::restart))
        .layer(DefaultBodyLimit::max(MAX_PAYLOAD))
        .layer(axum::middleware::map_response(refuse_in_json))
}
