//! Sandboxes that pause, resume and fork: the library to embed.
//!
//! An [`Engine`] owns one home. Its calls block, and any number of threads may make them; calls on one
//! sandbox take their turns. A program that embeds it must call [`run_worker_if_asked`] first in `main`,
//! because each sandbox runs in a new process of that same program.

mod alarms;
mod assets;
mod background;
mod build;
mod cache;
mod cancel;
mod catalog;
mod checkpoint;
mod compare;
mod config;
mod console;
mod directory;
mod ending;
mod engine;
mod error;
mod failed_consoles;
mod fork;
mod guest;
mod home;
mod host;
mod library;
mod lifecycle;
mod lookup;
mod merges;
mod meters;
mod monitor;
mod policy;
mod recipe;
mod recovery;
mod rollback;
mod room;
mod runtime;
mod sandbox;
mod settings;
mod shape;
mod shared;
mod storage;
mod template;
mod transfer;
mod tree;
mod types;
mod upkeep;

pub use assets::{Cache, Progress};
pub use build::{Action, Base, BuildOptions, LogLine, Login, Source, Step};
#[doc(hidden)]
pub use build::{Courier, Errand};
pub use cancel::Cancel;
pub use compare::{ChangeKind, Diff, DiffOptions, EachOptions, FileChange, ProcessInfo, Trial};
pub use config::Config;
pub use console::Console;
pub use engine::Engine;
pub use error::{Error, ErrorKind, Result};
pub use forkling_bucket::Address as StoreAddress;
#[doc(hidden)]
pub use forkling_net::Route;
pub use forkling_net::{BadDestination, Egress};
#[doc(hidden)]
pub use forkling_snapshot::FAILPOINT_VARIABLE;
pub use forkling_sources as sources;
pub use home::{Home, HomeLock};
pub use host::{
    Baseline, Confinement, KvmAbility, check_kernel, check_lazy_paging, run_worker_if_asked, try_kvm,
};
pub use library::{DEFAULT_TAG, TagInfo, TemplateInfo, split_template};
pub use meters::{CpuBudget, Stats};
#[doc(hidden)]
pub use recipe::Recipe;
pub use runtime::Caches;
pub use settings::{Lifetime, OnTimeout, Settings, Traffic};
pub use shape::{Shape, format_size, parse_size};
pub use template::{DEFAULT_TEMPLATE, PROBE_TEMPLATE, is_built_in};
pub use transfer::check_export;
pub use tree::TreeNode;
pub use types::{
    CheckpointInfo, CheckpointOptions, CreateOptions, DurablePoint, ForkOptions, PauseOptions, ResumeOptions,
    SandboxId, SandboxInfo, State, WorkerInfo,
};
pub use upkeep::{Collection, Damage, Holder, HolderKind, HolderUsage, Usage, Verification};
