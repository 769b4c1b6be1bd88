//! The wire protocol between the host and the guest's agent.
//!
//! The host opens one connection for each operation and sends a [`Call`]. The agent answers with
//! [`Reply`] messages and raw bytes, all in [`frame`]s. Agents live on inside paused guests, so the
//! protocol only ever grows: `docs/agent.md` has the rule.

pub mod archive;
pub mod client;
mod context;
mod error;
pub mod frame;
mod image;
mod job;
pub mod layer;
mod message;
pub mod network;
pub mod stream;
mod survey;
mod tree;

pub use context::*;
pub use error::Error;
pub use image::*;
pub use job::*;
pub use message::*;
pub use survey::*;
pub use tree::*;

/// The guest's vsock port on which the agent listens.
pub const PORT: u32 = 1024;

/// Raised with every addition, so that a host can tell what an old agent would ignore.
pub const VERSION: u32 = 2;
