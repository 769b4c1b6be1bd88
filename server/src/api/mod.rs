//! What the daemon and its clients agree on, and the client.

pub(crate) mod authority;
mod client;
pub mod discovery;
mod endpoint;
mod team;
mod transport;
mod types;

pub use client::Client;
pub use discovery::Status;
pub(crate) use transport::Socket;
pub use transport::Tunnel;
pub(crate) use types::{
    BuildEvent, ErrorBody, HostTaskReport, NewProject, RemoveTree, Resize, Rollback, Uploaded,
};
pub use types::{FileKind, Limits, VolumeFile};

/// Where Forkling's own routes are. Other products' clients expect theirs at the root.
pub(crate) const PREFIX: &str = "/forkling/v1";
pub(crate) const KEY_HEADER: &str = "x-api-key";
/// Names the project that an operator's key acts in.
pub(crate) const PROJECT_HEADER: &str = "forkling-project";
/// The value of `Upgrade` that turns a connection into a plain byte stream.
pub(crate) const TUNNEL_PROTOCOL: &str = "forkling";
