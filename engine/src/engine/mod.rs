//! [`Engine`]: the wiring of the parts below it, and the public calls, with one file for each subject.

mod checkpoints;
mod config;
mod diff;
mod each;
mod sandboxes;
mod store;
mod templates;
mod transfer;
mod tree;
mod wiring;

pub use config::Config;
pub use each::{EachOptions, Trial};
pub use transfer::check_export;
pub use wiring::Engine;
