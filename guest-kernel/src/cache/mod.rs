//! Slow builds whose results are kept: locking, keys, tool checks, logs and progress. The kernel and
//! the disk images share it.

mod error;
mod job;
mod shelf;
mod tools;

pub use error::{Error, MissingTool};
pub use job::{Job, Progress, Step};
pub use shelf::{Shelf, file_key, key};
pub use tools::{command, missing, require};
