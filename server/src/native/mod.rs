//! Forkling's own routes. Each handler parses its request, and makes one call of the engine.
//!
//! To add a route, write its handler with a doc comment and `#[utoipa::path]`, list it in [`routes()`], and give the
//! client a method for it. A handler's path is relative to where it is nested.

pub mod admin;
mod sandboxes;
mod search;
mod templates;
mod transfer;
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
        .routes(routes!(sandboxes::grow))
        .routes(routes!(sandboxes::logs))
        .routes(routes!(search::checkpoint))
        .routes(routes!(search::rollback))
        .routes(routes!(transfer::agent))
        .routes(routes!(transfer::console))
        .routes(routes!(transfer::lease));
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
        .routes(routes!(admin::usage))
        .routes(routes!(admin::collect))
        .routes(routes!(admin::verify))
        .routes(routes!(admin::caches))
        .routes(routes!(admin::confinement))
        .routes(routes!(admin::shut_down))
        .routes(routes!(admin::drain))
        .route("/host_tasks/{number}", get(admin::take_task).post(admin::report_task));
    OpenApiRouter::new().nest(PREFIX, all).routes(routes!(admin::metrics))
}
