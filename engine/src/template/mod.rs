//! Templates: checkpoints of a booted, warmed guest, which new sandboxes start from.

mod build;
mod host_task;
mod library;
mod options;
mod shapes;

pub use host_task::{HostTask, HostTaskRunner};
pub(crate) use library::Templates;
pub(crate) use options::Log;
pub use options::{Action, Base, BuildOptions, LogLine, Login, Secret, Source, Step};
