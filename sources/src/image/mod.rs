//! Container images: layers in order, and what the image says about its commands.

pub(crate) mod content;
mod local;
pub(crate) mod manifest;
mod types;

pub use self::types::{Config, Image, Layer};
