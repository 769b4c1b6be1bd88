//! The memory engine and the life of a sandbox, proved with the probe guest.

mod bench;
#[path = "../common/mod.rs"]
mod common;
mod errors;
mod lifecycle;
mod memory;
mod twin;
