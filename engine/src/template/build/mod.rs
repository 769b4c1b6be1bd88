//! Building templates. Each step runs in a guest that no listing shows, and leaves a checkpoint of the disk.

mod account;
mod base;
mod builder;
mod command;
mod context;
mod dockerfile;
mod host_task;
mod instructions;
mod launch;
mod options;
mod run;
mod stage;
mod steps;

pub(crate) use context::BuildContext;
pub use host_task::{HostTask, HostTaskRunner};
pub use options::{Action, Base, BuildOptions, LogLine, Login, Source, Step};
