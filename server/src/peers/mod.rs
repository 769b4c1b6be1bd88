//! The links between the daemons of a fleet. Nothing here knows what a request means.

mod identity;
mod link;
mod membership;
mod relay;

pub(crate) use identity::{Channel, Identity};
pub(crate) use membership::{ASK, Greeting, Peers, STATUS};
pub(crate) use relay::{Forwarded, forward};
