//! The control plane that E2B's SDKs speak to. `docs/e2b.md` says what is supported.

mod describe;
mod listing;
mod options;
mod sandboxes;
mod snapshots;
mod templates;
mod usage;

use std::sync::Arc;

use axum::{Extension, Router};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::templates::builds::Builds;
use crate::daemon::Daemon;

/// The routes that need the key, and those that take a signed link instead.
pub(crate) fn routes() -> (OpenApiRouter<Daemon>, Router<Daemon>) {
    let builds = Extension(Arc::<Builds>::default());
    let in_both_versions =
        OpenApiRouter::new().routes(routes!(sandboxes::create)).routes(routes!(sandboxes::connect));
    let control = in_both_versions
        .clone()
        .nest("/v2", in_both_versions)
        .routes(routes!(listing::running))
        .routes(routes!(listing::sandboxes))
        .routes(routes!(sandboxes::inspect, sandboxes::kill))
        .routes(routes!(sandboxes::pause))
        .routes(routes!(sandboxes::set_timeout))
        .routes(routes!(sandboxes::set_retention))
        .routes(routes!(sandboxes::set_network))
        .routes(routes!(sandboxes::fork))
        .routes(routes!(usage::metrics))
        .routes(routes!(snapshots::create))
        .routes(routes!(listing::snapshots))
        .merge(templates::routes().layer(builds.clone()))
        .layer(Extension(Arc::<sandboxes::Creations>::default()))
        .layer(Extension(Arc::<usage::History>::default()));
    (control, templates::uploads::routes().layer(builds))
}
