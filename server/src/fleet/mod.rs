//! Makes the daemons of a fleet one service: each request goes to the daemon that should serve it.

mod builder;
pub mod control;
mod dispatch;
mod drain;
pub mod rules;
pub mod tracking;

pub(crate) use dispatch::{Served, Subject, dispatch, refuse_if_gone_back};
pub(crate) use drain::drain;
