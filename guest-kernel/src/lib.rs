//! What a sandbox can boot: the Linux kernel, built once and cached, and the probe guest.

pub mod cache;
mod kernel;
pub mod probe;
mod source;
mod svm_fix;

pub use cache::{Error, MissingTool, Progress};
pub use kernel::{build, cached, missing_tools};

/// The probe guest: a freestanding ELF, entered like a 64-bit Linux kernel, that obeys the commands
/// of [`probe::Probe`]. It runs in ring 3, so it has native speed even on a software KVM. It needs
/// one vCPU, a serial port, and the PIC wired to that vCPU as KVM leaves it.
pub const PROBE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probe.elf"));
