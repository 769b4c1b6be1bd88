//! The daemon: the engine behind an HTTP API of its own and E2B's, and a client for the first.
//!
//! [`serve`] runs a daemon on a home. A [`Client`] finds that daemon through the home's files, and has the engine's
//! calls.
//!
//! ```no_run
//! use forkling_engine::{CreateOptions, Home};
//! use forkling_server::Client;
//!
//! let client = Client::of(&Home::from_env()?)?.expect("a daemon runs");
//! let sandbox = client.create(&CreateOptions::default())?;
//! client.pause(sandbox.id.as_str())?;
//! # Ok::<(), forkling_engine::Error>(())
//! ```
//!
//! # Layout
//!
//! Each module uses only those below it.
//!
//! | Module | Job |
//! |---|---|
//! | `serve` | the daemon's start and stop, its port, the guard that checks keys, and the router that joins the three sets of routes |
//! | `native` | Forkling's own routes |
//! | `e2b` | E2B's control plane |
//! | `gateway` | requests into a sandbox: E2B's files, processes and code, and the guest's ports |
//! | `fleet` | which daemon serves a request, and the drain that hands sandboxes over |
//! | `daemon` | what all handlers share, and their way to the engine |
//! | `peers` | the links between the daemons of a fleet |
//! | `telemetry` | the log and the counters |
//! | `http` | request parsing, error responses, and what each route asks of a key |
//! | `api` | the native API's types, and the [`Client`] |
//! | `host` | the choice between KVM and the emulated host |

#![warn(missing_docs)]

#[macro_use]
mod http;

mod api;
mod daemon;
mod e2b;
mod fleet;
mod gateway;
mod host;
mod native;
mod peers;
mod serve;
mod telemetry;

pub use api::authority::Authority;
pub use api::{Client, FileKind, Limits, Status, Tunnel, VolumeFile};
pub use host::{Host, HostKind};
pub use serve::options::{FleetOptions, ServeOptions};
pub use serve::serve;
pub use telemetry::start_telemetry;
pub use tracing::level_filters::LevelFilter;
