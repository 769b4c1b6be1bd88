//! What a project has besides its sandboxes and templates. Nothing here starts or stops a guest.

mod documents;
mod epochs;
mod event_log;
mod in_fleet;
mod keys;
mod ledger;
mod owner;
mod projects;
mod quotas;
mod secrets;
mod shared;
mod shared_usage;
mod volumes;
mod webhook_format;
mod webhooks;

pub(crate) use ledger::days;
pub(crate) use owner::Team;
pub(crate) use quotas::{Admission, Demand, Guests};
pub use volumes::check_host_folders;
