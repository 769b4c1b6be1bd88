//! [`Engine`]: the wiring of the parts below it, and the public calls, with one file for each subject.

mod checkpoints;
mod config;
mod diff;
mod each;
mod events;
mod fleet;
mod handle;
mod listing;
mod parts;
mod projects;
mod sandboxes;
mod secrets;
mod store;
mod templates;
mod transfer;
mod tree;
mod volumes;
mod wiring;

pub use config::Config;
pub use each::{EachOptions, Trial};
pub use fleet::{Location, Match, Routing};
pub use handle::Engine;
pub use listing::{ListOptions, SortKey};
pub use transfer::{ImportOptions, check_export};
pub use tree::TreeOptions;
