//! What a sandbox can boot: the Linux kernel, built once and cached, and the probe guest.
//!
//! - [`build`] compiles the kernel from a source tarball, and [`cached`] finds the last one built.
//! - [`take_packaged`] takes the one that the Debian package brings instead.
//! - [`PROBE`] is a tiny guest for tests and benchmarks, and [`probe`] is its client.
//! - [`cache`] has the locking, logging and naming of slow builds. The disk images use it too.
//!
//! # Example
//!
//! ```no_run
//! use forkling_guest_kernel::{Error, Progress, build};
//!
//! let show = |progress: Progress| eprintln!("{}: {:.0}%", progress.step, progress.fraction * 100.0);
//! // Without a tarball, this takes the distribution's source package.
//! let kernel = build("cache".as_ref(), None, &show)?;
//! println!("{}", kernel.display());
//! # Ok::<(), Error>(())
//! ```
#![warn(missing_docs)]

pub mod cache;
mod kernel;
mod packaged;
pub mod probe;
mod source;
mod svm_fix;

pub use cache::{Error, MissingTool, Progress};
pub use kernel::{build, cached, missing_tools};
pub use packaged::{put_in_package, take_packaged};

/// The probe guest: a freestanding ELF, entered like a 64-bit Linux kernel, that obeys the commands
/// of [`probe::Probe`]. It runs in ring 3, so it has native speed even on a software KVM. It needs
/// one vCPU, a serial port, and the PIC wired to that vCPU as KVM leaves it.
pub const PROBE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probe.elf"));
