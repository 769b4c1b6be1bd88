//! The control plane that E2B's SDKs speak to. `docs/e2b.md` says what is supported.

mod describe;
mod listing;
mod options;
mod sandboxes;
mod templates;
mod usage;

use axum::Router;
use axum::routing::put;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::daemon::Daemon;

/// The routes that need the key, and those that take a signed link instead.
pub(crate) fn routes() -> (OpenApiRouter<Daemon>, Router<Daemon>) {
    let in_both_versions =
        OpenApiRouter::new().routes(routes!(sandboxes::create)).routes(routes!(sandboxes::connect));
    let sandbox = OpenApiRouter::new()
        .routes(routes!(sandboxes::inspect, sandboxes::kill))
        .routes(routes!(sandboxes::pause))
        .routes(routes!(sandboxes::set_timeout))
        .routes(routes!(sandboxes::set_retention))
        .routes(routes!(sandboxes::set_network))
        .routes(routes!(sandboxes::fork))
        .routes(routes!(sandboxes::snapshot))
        .routes(routes!(usage::metrics));
    let control = in_both_versions
        .clone()
        .nest("/v2", in_both_versions)
        .nest("/sandboxes/{id}", sandbox)
        .routes(routes!(listing::running))
        .routes(routes!(listing::sandboxes))
        .routes(routes!(listing::snapshots))
        .merge(templates::routes())
        .layer(sandboxes::Creations::default())
        .layer(usage::History::default());
    (control, Router::new().route("/template-files/{hash}", put(templates::builds::upload)))
}
