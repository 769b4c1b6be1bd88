//! Sandboxes that pause, resume and fork: the library to embed.
//!
//! An [`Engine`] owns one home. Its calls block, and any number of threads may make them; calls on one
//! sandbox take their turns. A program that embeds it must call [`run_worker_if_asked`] first in `main`,
//! because each sandbox runs in a new process of that same program.

mod alarms;
mod assets;
mod background;
mod cache;
mod catalog;
mod checkpoint;
mod config;
mod console;
mod directory;
mod engine;
mod error;
mod fork;
mod guest;
mod home;
mod host;
mod lifecycle;
mod pool;
mod recipe;
mod room;
mod sandbox;
mod settings;
mod shape;
mod template;
mod types;
mod upkeep;

pub use assets::{Cache, Progress};
pub use config::Config;
pub use console::Console;
pub use engine::Engine;
pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use forkling_net::Route;
pub use forkling_net::{BadDestination, Egress};
#[doc(hidden)]
pub use forkling_snapshot::FAILPOINT_VARIABLE;
pub use home::{Home, HomeLock};
pub use host::{
    Baseline, Confinement, KvmAbility, check_kernel, check_lazy_paging, run_worker_if_asked, try_kvm,
};
#[doc(hidden)]
pub use recipe::Recipe;
pub use settings::{Lifetime, OnTimeout, Settings, Traffic};
pub use shape::{Shape, format_size, parse_size};
pub use template::{DEFAULT_TEMPLATE, PROBE_TEMPLATE};
pub use types::{
    CheckpointInfo, CheckpointOptions, CreateOptions, DurablePoint, ForkOptions, PauseOptions, SandboxId,
    SandboxInfo, State, WorkerInfo,
};
pub use upkeep::{Collection, Damage, Holder, HolderKind, HolderUsage, Usage, Verification};
