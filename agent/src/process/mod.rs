//! The API for processes: commands that the host starts, follows and signals, and the list of all processes.

mod input;
mod jobs;
mod list;
mod output;
mod requests;

pub use jobs::Jobs;
pub use list::list;
pub use requests::handle;
