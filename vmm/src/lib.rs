//! The x86-64 virtual machine monitor, and the worker process that runs one machine.
//!
//! The crate has two sides, which talk over a Unix socket:
//!
//! - The **daemon** holds one [`Launcher`], and a [`Worker`] for each guest. It also serves each guest's page
//!   faults and disk requests.
//! - The **worker process** runs [`worker_main`]. It owns the KVM virtual machine, the vCPU threads and the
//!   devices. It gets all it needs as file descriptors, and is confined before any guest runs.
//!
//! # Example
//!
//! Boot a guest, take a snapshot, and start a copy of it in a second worker:
//!
//! ```no_run
//! use forkling_snapshot::{Destination, Image, Store, UserfaultfdSource};
//! use forkling_vmm::{Boot, Launcher, worker_main};
//!
//! // The launcher runs this same program again for each worker.
//! if std::env::args().nth(1).as_deref() == Some("worker") {
//!     worker_main();
//! }
//! let store = Store::open("store".as_ref(), "scratch".as_ref())?;
//! let paging = UserfaultfdSource::find().ok();
//! let launcher = Launcher::new(&store, std::env::current_exe()?, vec!["worker".into()], paging, None)?;
//!
//! let parent = launcher.launch(&launcher.spec(1, 256 << 20)?)?;
//! let kernel = std::fs::File::open("vmlinux")?;
//! parent.boot(Boot { kernel, initrd: Vec::new(), command_line: "console=ttyS0".into() }, Image::zeros(0))?;
//!
//! // The parent runs on as soon as the value that `stop` returns is dropped.
//! let (state, memory, disk) = parent.stop()?.seal(Destination::Ram)?;
//! let child = launcher.launch(&state.spec)?;
//! child.restore(state, &memory, &disk, || ())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![warn(missing_docs)]

#[macro_use(ensure)]
extern crate forkling_snapshot;

mod boot;
mod confine;
mod cpu;
mod cpu_clock;
mod error;
mod launcher;
mod layout;
mod link;
mod machine;
mod process;
mod spec;
mod stopped;
mod trial;
mod worker;
mod worker_process;

pub use boot::{Boot, check_kernel};
pub use confine::Confinement;
pub use cpu::Baseline;
use error::{Doing, other};
pub use error::{End, Error, Result};
pub use forkling_devices::{Section, Sections};
pub use launcher::Launcher;
pub use link::Flusher;
pub use spec::{MachineSpec, MachineState};
pub use stopped::Stopped;
pub use trial::{KvmAbility, try_kvm};
pub use worker::Worker;
pub use worker_process::worker_main;
