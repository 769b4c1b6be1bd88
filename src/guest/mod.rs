//! The commands that talk to a guest's agent. Each blocks, and returns the exit code.

mod cell;
mod copy;
mod exec;
mod forward;
mod peer;
mod ps;
mod relay;

use anyhow::anyhow;
use forkling_protocol::Error;
use forkling_server::Tunnel;

pub use cell::{printed_by, printed_within};
pub use copy::{copy_in, copy_out, remote};
pub use exec::{ExecOptions, eval, exec, shell};
pub use forward::{forward, parse_ports};
pub use ps::ps;
pub use relay::notify;

use crate::output::printable;

/// Opens a fresh stream to the agent's port.
pub type Connect<'a> = dyn Fn() -> anyhow::Result<Tunnel> + Sync + 'a;

/// Makes an error that may quote the guest safe to print.
fn defused(error: impl Into<anyhow::Error>) -> anyhow::Error {
    anyhow!(printable(&format!("{:#}", error.into())))
}

fn unexpected() -> anyhow::Error {
    Error::Unexpected.into()
}
