//! The commands for a daemon that serves a team.

mod events;
mod keys;
mod projects;
mod secrets;
mod volume_copy;
mod volumes;
mod webhooks;

pub use events::{EventArguments, events};
pub use keys::{KeyCommand, key};
pub use projects::{ProjectCommand, UsageArguments, project, usage};
pub use secrets::{SecretCommand, secret};
pub use volumes::{VolumeCommand, parse_mount, volume};
pub use webhooks::{WebhookCommand, webhook};
