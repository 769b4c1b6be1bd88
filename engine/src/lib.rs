//! Sandboxes that pause, resume and fork: the library to embed.
//!
//! An [`Engine`] owns one home. Its calls block, and any number of threads may make them; calls on one
//! sandbox take their turns. A program that embeds it must call [`run_worker_if_asked`] first in `main`,
//! because each sandbox runs in a new process of that same program.

mod assets;
mod background;
mod cache;
mod catalog;
mod console;
mod engine;
mod error;
mod fork;
mod guest;
mod home;
mod host;
mod lifecycle;
mod pool;
mod recipe;
mod sandbox;
mod shape;
mod template;
mod types;

pub use assets::{Cache, Progress};
pub use console::Console;
pub use engine::{Config, Engine};
pub use error::{Error, ErrorKind, Result};
pub use home::{Home, HomeLock};
pub use host::{KvmAbility, check_kernel, check_lazy_paging, run_worker_if_asked, try_kvm};
#[doc(hidden)]
pub use recipe::Recipe;
pub use shape::{Shape, format_size, parse_size};
pub use template::{DEFAULT_TEMPLATE, PROBE_TEMPLATE};
pub use types::{CreateOptions, DurablePoint, SandboxId, SandboxInfo, State, WorkerInfo};
