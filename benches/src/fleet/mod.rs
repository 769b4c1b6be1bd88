//! The rows for several daemons on this one machine, which share its processors with one another and with the store.

mod daemons;
pub mod rows;
pub mod scale;
pub mod size;
