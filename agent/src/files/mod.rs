//! The API for files: operations on a user's behalf, and watching folders.

mod copy;
mod details;
mod paths;
mod requests;
mod transfer;
mod walk;
mod watch;
mod watchers;

pub use requests::handle;
pub use watchers::Watchers;
