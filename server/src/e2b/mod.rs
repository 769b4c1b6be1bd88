//! The API that E2B's SDKs speak. `docs/e2b.md` says what is supported.
//!
//! Their control plane is served under the daemon's key. What they take for a server inside each sandbox is
//! served here too, and carried out through the guest's agent.

mod agent;
mod describe;
mod envd;
mod interpreter;
mod listing;
mod options;
mod ports;
mod problem;
mod routing;
mod sandboxes;
mod snapshots;
mod target;
mod templates;
mod tokens;
mod usage;
mod variables;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post, put};
pub(crate) use routing::divert_to_sandbox;
pub(crate) use templates::upload_routes;
pub(crate) use variables::{HideValues, refuse_hidden_values};

use crate::api::Daemon;

/// From this version on, the SDKs use every feature that they have.
const ENVD_VERSION: &str = "0.6.4";

/// What the API remembers for as long as the daemon lives.
#[derive(Default)]
pub(crate) struct Memory {
    builds: templates::Builds,
    creations: sandboxes::Creations,
    deliveries: envd::Deliveries,
    signer_search: Arc<tokio::sync::Mutex<()>>,
    usage: usage::History,
}

impl Memory {
    /// The sandbox's commands are back at earlier points in their output.
    pub fn note_rollback(&self, sandbox: &forkling_engine::SandboxId) {
        self.deliveries.forget_all_of(sandbox);
    }
}

pub(crate) fn control_routes() -> Router<Arc<Daemon>> {
    Router::new()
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
        .merge(templates::routes())
}
