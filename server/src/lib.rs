//! The daemon: the engine behind an HTTP API of its own and E2B's, and a client for the first.

mod api;
mod client;
mod daemon;
mod discovery;
mod e2b;
mod host;
mod host_tasks;
mod listener;
mod search;
mod telemetry;
mod templates;
mod transfer;
mod tunnel;

pub use client::Client;
pub use daemon::{ServeOptions, serve};
pub use discovery::Status;
pub use host::{Host, HostKind};
pub use search::Limits;
pub use telemetry::start_telemetry;
pub use tracing::level_filters::LevelFilter;

/// Forkling's own routes, apart from those that other products' clients expect at the root.
const PREFIX: &str = "/forkling/v1";
const KEY_HEADER: &str = "x-api-key";
