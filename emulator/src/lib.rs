//! The emulated host: runs this same program inside QEMU, for machines whose KVM cannot run Linux.
//!
//! QEMU's software processor implements AMD-V with nested paging, so the Linux booted in it has a real
//! `kvm_amd`. QEMU only stands in for the processor. Sandboxes still run on Forkling's own VMM.
//!
//! # Example
//!
//! ```no_run
//! use forkling_emulator::{EmulatedHost, Job, run_init_if_asked};
//!
//! // Inside QEMU this program is also the first process. There, this call runs the job and never returns.
//! run_init_if_asked();
//! if std::env::args().nth(1).as_deref() == Some("inside") {
//!     println!("hello from the emulated host");
//!     return Ok(());
//! }
//!
//! let job = Job { arguments: vec!["inside".into()], ..Job::default() };
//! let mut host = EmulatedHost::start("vmlinuz".as_ref(), 1 << 30, &job, None)?;
//! while let Some(line) = host.next_line() {
//!     println!("{line}");
//! }
//! assert_eq!(host.wait()?, 0);
//! # Ok::<(), std::io::Error>(())
//! ```
#![warn(missing_docs)]

mod init;
mod job;
mod qemu;
mod root;
mod version;

pub use init::run_init_if_asked;
pub use job::{ADDRESS, Access, GATEWAY, Job, SLOWDOWN, Share};
pub use qemu::EmulatedHost;
pub use version::{QEMU, processors, qemu_version};
