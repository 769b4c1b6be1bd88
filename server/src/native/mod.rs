//! Forkling's own routes. Each handler parses its request, and makes one call of the engine.

pub mod health;
mod host_tasks;
mod metrics;
mod sandboxes;
mod search;
mod store;
mod templates;
mod transfer;
mod tunnel;
mod variables;

use std::sync::Arc;

use axum::Router;
use axum::routing::{delete, get, post};

use crate::api::PREFIX;
use crate::daemon::Daemon;

/// The routes that need the key.
pub(crate) fn routes() -> Router<Arc<Daemon>> {
    let sandbox_or_checkpoint = Router::new()
        .route("/", delete(sandboxes::remove))
        .route("/fork", post(sandboxes::fork))
        .route("/tree", get(search::subtree).delete(search::remove_tree))
        .route("/diff/{other}", post(search::diff))
        .route("/each", post(search::each))
        .route("/limits", post(search::set_limits))
        .route("/export", get(transfer::export));
    let sandbox = sandbox_or_checkpoint
        .clone()
        .route("/", get(sandboxes::inspect))
        .route("/pause", post(sandboxes::pause))
        .route("/resume", post(sandboxes::resume))
        .route("/logs", get(sandboxes::logs))
        .route("/checkpoint", post(search::checkpoint))
        .route("/rollback", post(search::rollback))
        .route("/agent", get(tunnel::agent))
        .route("/console", get(tunnel::console))
        .route("/lease", get(tunnel::lease));
    let all = Router::new()
        .nest("/sandboxes/{id}", sandbox)
        .nest("/checkpoints/{id}", sandbox_or_checkpoint)
        .route("/sandboxes", get(sandboxes::list).post(sandboxes::create))
        .route("/prepare", post(sandboxes::prepare))
        .route("/checkpoints", get(search::checkpoints))
        .route("/tree", get(search::tree))
        .route("/stats", get(search::stats))
        .route("/imports", post(transfer::import))
        .route("/builds", post(templates::build))
        .route("/templates", get(templates::list))
        .route("/templates/{id}", get(templates::inspect).delete(templates::remove))
        .route("/templates/{id}/tags", post(templates::tag))
        .route("/store", get(store::usage))
        .route("/store/collect", post(store::collect))
        .route("/store/verify", post(store::verify))
        .route("/caches", get(store::caches))
        .route("/confinement", get(health::confinement))
        .route("/shutdown", post(health::shut_down))
        .route("/drain", post(health::drain))
        .route("/host_tasks/{number}", get(host_tasks::take).post(host_tasks::report));
    Router::new().nest(PREFIX, all).route("/metrics", get(metrics::metrics))
}
