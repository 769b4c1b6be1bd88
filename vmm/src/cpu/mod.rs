//! The processor that a guest sees, and whether this host can be that processor.

mod baseline;
mod model;
pub(crate) mod msrs;

pub use baseline::Baseline;
pub(crate) use model::{CpuModel, HostCpu};
