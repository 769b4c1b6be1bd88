//! The machine that the engine runs on: its folders, its memory, and what it can boot.

mod cache;
mod home;
pub(crate) mod memory;
mod process;
mod recipe;

pub use cache::{Cache, Progress};
pub use home::{Home, HomeLock};
pub(crate) use process::{WORKER_ARGUMENT, make_room_for_descriptors};
pub use process::{check_lazy_paging, run_worker_if_asked};
pub use recipe::Recipe;
pub(crate) use recipe::probe_file;
