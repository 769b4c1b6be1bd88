//! How the files and processes of two machine states differ.

mod diff;
mod view;

pub(crate) use diff::compare;
pub use diff::{ChangeKind, Diff, DiffOptions, FileChange, ProcessInfo};
pub(crate) use view::View;
