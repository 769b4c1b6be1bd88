//! The x86-64 virtual machine monitor, and the worker process that runs one machine.
//!
//! The daemon holds a [`Launcher`] and a [`Worker`] for each guest. The worker process runs
//! [`worker_main`], and gets all it needs as file descriptors.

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
pub use error::{Error, Result};
pub use forkling_devices::{Section, Sections};
pub use launcher::Launcher;
pub use link::{End, Flusher};
pub use spec::{MachineSpec, MachineState};
pub use stopped::Stopped;
pub use trial::{KvmAbility, try_kvm};
pub use worker::Worker;
pub use worker_process::worker_main;
