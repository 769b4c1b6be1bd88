//! Requests into a sandbox. They carry that sandbox's token, and not the daemon's key.
//!
//! What E2B's SDKs take for servers inside each sandbox is served here, and carried out through the guest's agent.
//! A request for any other port is passed on to the guest.

mod agent;
mod envd;
mod interpreter;
mod ports;
pub mod routing;
pub mod tokens;

pub(crate) use agent::{Conversation, Target, unexpected};
