//! The code interpreter's routes.

use axum::Router;

pub(super) fn routes() -> Router {
    Router::new()
}
