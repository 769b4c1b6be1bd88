//! What the daemon and its clients agree on, and the client.

pub(crate) mod authority;
mod client;
pub mod discovery;
mod transport;
mod types;

pub use client::Client;
pub use discovery::Status;
pub(crate) use transport::Socket;
pub use types::Limits;
pub(crate) use types::{BuildEvent, ErrorBody, HostTaskReport, RemoveTree, Rollback};

/// Where Forkling's own routes are. Other products' clients expect theirs at the root.
pub(crate) const PREFIX: &str = "/forkling/v1";
pub(crate) const KEY_HEADER: &str = "x-api-key";
/// The value of `Upgrade` that turns a connection into a plain byte stream.
pub(crate) const TUNNEL_PROTOCOL: &str = "forkling";
