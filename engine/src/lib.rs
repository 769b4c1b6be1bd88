//! Sandboxes that pause, resume and fork: the library to embed.
//!
//! An [`Engine`] owns one home. Its calls block, and any number of threads may make them; calls on one sandbox run one
//! after another. A program that embeds it must call [`run_worker_if_asked`] first in `main`, because each sandbox runs
//! in a new process of that same program.
//!
//! ```no_run
//! use forkling_engine::{Cache, Config, CreateOptions, Engine, Home};
//!
//! forkling_engine::run_worker_if_asked();
//! let engine = Engine::open(Config::new(Home::from_env()?, Cache::from_env()?))?;
//! let parent = engine.create(CreateOptions::default())?;
//! for child in engine.fork(parent.id.as_str(), 3)? {
//!     engine.pause(child.id.as_str())?;
//! }
//! engine.shut_down()?;
//! # Ok::<(), forkling_engine::Error>(())
//! ```
//!
//! An engine acts in the default project. [`Engine::in_project`] gives a handle that sees only another.
//!
//! # Layout
//!
//! Each folder uses only those below it.
//!
//! | Folder | Owner | Job |
//! |---|---|---|
//! | `engine` | [`Engine`] | the wiring, the public calls, and in `fleet` placement and hand-over |
//! | `policy` | `Scheduler` | time-outs, idleness, budgets, recovery points, and a host that runs short |
//! | `compare` | `View` | looks into hidden copies, for `diff` |
//! | `template` | `Templates`, `Builder` | boots and builds templates |
//! | `replication` | `Replicator` | keeps the catalog and a bucket in step |
//! | `sandbox` | `Sandboxes`, `Registry` | the only writer of a sandbox's state |
//! | `team` | `Team` | projects, keys, quotas, volumes, secrets and webhooks |
//! | `cluster` | `Ownership` | which daemon may run a sandbox, and who its peers are |
//! | `storage` | `Storage`, `Catalog` | the only SQL; collection and compaction |
//! | `runtime` | `Runtime`, `Vm`, `MemoryBudget` | virtual machines; never touches the catalog |
//! | `host` | [`Home`], [`Cache`] | the machine's folders and memory |
//! | `model` | | plain data and the error type |
//! | `util` | | threads, locks, time and randomness |

#![warn(missing_docs)]

#[macro_use(ensure)]
extern crate forkling_snapshot;

// First, since the others use its macros for errors.
#[macro_use]
mod model;

mod cluster;
mod compare;
mod engine;
mod host;
mod policy;
mod replication;
mod runtime;
mod sandbox;
mod storage;
mod team;
mod template;
mod util;

pub use cluster::PeerStatus;
#[doc(hidden)]
pub use cluster::{FleetConfig, Transport};
pub use compare::{ChangeKind, Diff, DiffOptions, FileChange, ProcessInfo};
pub use engine::{
    Config, EachOptions, Engine, ImportOptions, ListOptions, SortKey, TreeOptions, Trial, check_export,
};
#[doc(hidden)]
pub use engine::{Location, Match, Routing};
pub use forkling_bucket::Address as StoreAddress;
#[doc(hidden)]
pub use forkling_net::Route;
pub use forkling_net::{BadDestination, Egress, RANDOM_PREFIX, references};
#[doc(hidden)]
pub use forkling_snapshot::FAILPOINT_VARIABLE;
pub use forkling_sources as sources;
pub use forkling_vmm::{Baseline, Confinement, KvmAbility, try_kvm};
pub use forkling_volume as volume;
#[doc(hidden)]
pub use host::Recipe;
pub use host::{Cache, Home, HomeLock, Progress, check_lazy_paging, run_worker_if_asked};
pub use model::{
    Annotations, Caches, CheckpointInfo, CheckpointOptions, Collection, CpuBudget, CreateOptions,
    DEFAULT_TAG, DEFAULT_TEMPLATE, Damage, DurablePoint, Error, ErrorKind, EventInfo, EventOptions,
    ForkOptions, GrowOptions, Holder, HolderKind, HolderUsage, HostFolder, KeyInfo, KeyOptions, Lifetime,
    Mount, NewKey, OnTimeout, PROBE_TEMPLATE, PauseOptions, Project, ProjectInfo, Quota, ReportOptions,
    ReportRow, Result, ResumeOptions, Role, SandboxId, SandboxInfo, SandboxUsage, SecretInfo, SecretOptions,
    Settings, Shape, State, Stats, TagInfo, TemplateInfo, Traffic, TreeNode, Usage, Verification, VolumeInfo,
    VolumeOptions, WebhookInfo, WebhookOptions, WorkerInfo, check_kernel, format_size, is_built_in,
    is_reserved, parse_size, split_template,
};
use model::{LEAST_IDLE_TIME, check_name, image_of};
pub use runtime::{Cancel, Console};
pub use team::check_host_folders;
pub use template::{Action, Base, BuildOptions, LogLine, Login, Secret, Source, Step};
#[doc(hidden)]
pub use template::{HostTask, HostTaskRunner};
