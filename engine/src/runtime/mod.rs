//! Virtual machines: starting them, and the workers and memory that they need. Nothing here knows the catalog.

pub(crate) mod adapter;
mod cache;
mod cancel;
mod console;
mod failed_consoles;
mod follow_up;
mod growth;
mod memory_budget;
mod pool;
mod saved;
mod start;
mod surroundings;
mod vm;
mod workers;

pub(crate) use cache::Source;
pub use cancel::Cancel;
pub(crate) use cancel::Jobs;
pub use console::Console;
pub(crate) use console::{Consoles, join_tails};
pub(crate) use follow_up::Task;
pub(crate) use memory_budget::{MemoryBudget, Reservation, SealTarget};
pub(crate) use pool::{Pool, end_all};
pub(crate) use saved::{Saved, files_only};
pub(crate) use start::{Runtime, VmOptions};
pub(crate) use surroundings::{Attachment, Surroundings};
pub(crate) use vm::{BOOT_MEMORY, BOOT_TIME, Vm};
pub(crate) use workers::Workers;
