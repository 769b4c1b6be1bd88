//! Seeing what an action did: `diff` and `each`.

mod diff;
mod each;
mod view;

pub use diff::{ChangeKind, Diff, DiffOptions, FileChange, ProcessInfo};
pub use each::{EachOptions, Trial};
