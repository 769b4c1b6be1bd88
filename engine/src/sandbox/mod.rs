//! Sandboxes and their checkpoints. Nothing outside this folder changes a sandbox's state.
//!
//! [`state`] has the states and the events that lead between them. [`Sandboxes`] carries those out, with one file for
//! each operation, and does the same for the checkpoints that users ask for. Each operation holds its sandbox's lock,
//! a [`SandboxGuard`], from start to end.

mod activity;
mod admission;
mod checkpoints;
mod deadlines;
mod deleted_files;
mod directory;
mod ending;
mod fork;
mod gate;
mod grow;
mod guest;
mod handle;
mod manager;
mod merges;
mod meters;
mod pause;
mod progress;
mod recovery;
mod registry;
mod remove;
mod resume;
mod rollback;
mod saving;
pub(crate) mod state;
mod user_checkpoint;

pub(crate) use fork::MAX_FORKS;
pub(crate) use guest::{Guest, Sealed};
pub(crate) use handle::{Sandbox, SandboxGuard, Status};
pub(crate) use manager::Sandboxes;
pub(crate) use progress::WHILE_BUSY;
pub(crate) use registry::{Named, Running, untagged};
pub(crate) use state::{Event, PauseCause, Resumption};
pub(crate) use user_checkpoint::UserCheckpoint;
use user_checkpoint::{PendingSeal, Stage};
