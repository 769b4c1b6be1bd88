//! The processor that a guest sees, and whether this host can be that processor.

mod baseline;
mod features;
mod model;
pub(crate) mod msrs;

pub use baseline::Baseline;
pub(crate) use model::{CpuModel, HostCpu};

// The places of the registers in a leaf of CPUID.
const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;
