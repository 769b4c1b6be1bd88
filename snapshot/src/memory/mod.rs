//! A running guest's memory, as the daemon sees it from outside the worker.
//!
//! One rule holds at all times: a page reads as the worker's private copy if it has one, and otherwise as
//! the current image says. [`layout`] chooses mappings that keep the rule, [`load`] sets them up for a start,
//! [`pager`] answers the faults that they leave open, and [`seal`] turns private pages into the next image.
//!
//! A page is *marked* if it is write-protected in userfaultfd's asynchronous mode. A write then only clears
//! the mark, so a page that still has it has not changed. [`tracking`] sets marks.

mod fetch;
mod guest_ram;
mod layout;
mod load;
mod pagemap;
mod pager;
mod process;
mod remap;
mod seal;
mod settle;
mod state;
mod supply;
#[cfg(test)]
mod tests;
mod tracking;
mod uffd;
mod watch;

pub use guest_ram::{GuestRam, Handles};
pub use layout::{MapOp, Plan};
use layout::{Mapped, Paging, Planner, resident};
pub use load::Timing;
use pagemap::{Query, ScanResult};
pub use process::ProcessId;
pub use seal::Destination;
pub use state::{Memory, MemoryStats};
use state::{State, Watch};
pub use uffd::{Userfaultfd, UserfaultfdSource};
