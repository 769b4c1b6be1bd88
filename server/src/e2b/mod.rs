//! The control plane that E2B's SDKs speak to. `docs/e2b.md` says what is supported.

mod describe;
mod listing;
mod options;
mod sandboxes;
mod snapshots;
mod templates;
mod usage;

use std::sync::Arc;

use axum::routing::{get, post, put};
use axum::{Extension, Router};

use self::templates::builds::Builds;
use crate::daemon::Daemon;

/// The routes that need the key, and those that take a signed link instead.
pub(crate) fn routes() -> (Router<Arc<Daemon>>, Router<Arc<Daemon>>) {
    let builds = Extension(Arc::<Builds>::default());
    let control = Router::new()
        .route("/sandboxes", get(listing::running).post(sandboxes::create))
        .route("/v2/sandboxes", get(listing::sandboxes).post(sandboxes::create))
        .route("/sandboxes/{id}", get(sandboxes::inspect).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/paused-retention", put(sandboxes::set_retention))
        .route("/sandboxes/{id}/network", put(sandboxes::set_network))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/metrics", get(usage::metrics))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(listing::snapshots))
        .merge(templates::routes().layer(builds.clone()))
        .layer(Extension(Arc::<sandboxes::Creations>::default()))
        .layer(Extension(Arc::<usage::History>::default()));
    (control, templates::uploads::routes().layer(builds))
}
