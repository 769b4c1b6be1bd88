//! The API for files: operations on a user's behalf, and watching folders.

mod details;
mod paths;
mod requests;
mod transfer;
mod watch;

pub use requests::handle;
pub use watch::Watchers;
