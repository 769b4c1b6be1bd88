//! How the files and processes of two machine states differ.

mod diff;
mod files;
mod index;
mod patch;
mod selection;
#[cfg(test)]
mod tests;
mod view;

pub(crate) use diff::compare;
pub use diff::{ChangeKind, Diff, DiffOptions, FileChange, ProcessInfo};
pub(crate) use selection::Selection;
pub(crate) use view::View;
