//! Forkling's own routes. Each handler parses its request, and makes one call of the engine.
//!
//! To add a route, write its handler with a doc comment and `#[utoipa::path]`, list it in [`routes()`], and give the
//! client a method for it. A handler's path is relative to where it is nested.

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

use axum::routing::get;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api::PREFIX;
use crate::daemon::Daemon;

/// The routes that need the key.
pub(crate) fn routes() -> OpenApiRouter<Daemon> {
    let sandbox_or_checkpoint = OpenApiRouter::new()
        .routes(routes!(sandboxes::remove))
        .routes(routes!(sandboxes::fork))
        .routes(routes!(search::subtree, search::remove_tree))
        .routes(routes!(search::diff))
        .routes(routes!(search::each))
        .routes(routes!(search::set_limits))
        .routes(routes!(transfer::export));
    let sandbox = sandbox_or_checkpoint
        .clone()
        .routes(routes!(sandboxes::inspect))
        .routes(routes!(sandboxes::pause))
        .routes(routes!(sandboxes::resume))
        .routes(routes!(sandboxes::logs))
        .routes(routes!(search::checkpoint))
        .routes(routes!(search::rollback))
        .routes(routes!(tunnel::agent))
        .routes(routes!(tunnel::console))
        .routes(routes!(tunnel::lease));
    let all = OpenApiRouter::new()
        .nest("/sandboxes/{id}", sandbox)
        .nest("/checkpoints/{id}", sandbox_or_checkpoint)
        .routes(routes!(sandboxes::list, sandboxes::create))
        .routes(routes!(sandboxes::prepare))
        .routes(routes!(search::checkpoints))
        .routes(routes!(search::tree))
        .routes(routes!(search::stats))
        .routes(routes!(transfer::import))
        .routes(routes!(templates::build))
        .routes(routes!(templates::list))
        .routes(routes!(templates::inspect, templates::remove))
        .routes(routes!(templates::tag))
        .routes(routes!(store::usage))
        .routes(routes!(store::collect))
        .routes(routes!(store::verify))
        .routes(routes!(store::caches))
        .routes(routes!(health::confinement))
        .routes(routes!(health::shut_down))
        .routes(routes!(health::drain))
        .route("/host_tasks/{number}", get(host_tasks::take).post(host_tasks::report));
    OpenApiRouter::new().nest(PREFIX, all).routes(routes!(metrics::metrics))
}
