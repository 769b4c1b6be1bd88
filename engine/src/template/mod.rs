//! Templates: checkpoints of a booted, warmed guest, which new sandboxes start from.

mod build;
mod library;
mod shapes;

pub(crate) use build::BuildContext;
pub use build::{Action, Base, BuildOptions, HostTask, HostTaskRunner, LogLine, Login, Source, Step};
pub(crate) use library::Library;
pub(crate) use shapes::Templates;
