//! The daemon: the engine behind an HTTP API on this machine's loopback address, and a client for it.

mod api;
mod client;
mod daemon;
mod discovery;
mod host;
mod tunnel;

pub use client::Client;
pub use daemon::{ServeOptions, serve};
pub use discovery::Status;
pub use host::{Host, HostKind};

/// Forkling's own routes, apart from those that other products' clients expect at the root.
const PREFIX: &str = "/forkling/v1";
const KEY_HEADER: &str = "x-api-key";
