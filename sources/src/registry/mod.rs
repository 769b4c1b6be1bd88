//! Pulls images from OCI and Docker registries into a content folder.
#![allow(unused)]
use std::path::Path;

use crate::{Image, Result};

#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

#[derive(Clone, Default)]
pub struct Options {
    /// Without these the pull is anonymous. See [`Credentials::from_docker_config`].
    pub credentials: Option<Credentials>,
    /// Allows plain HTTP to a registry that is not on loopback.
    pub plain_http: bool,
}

/// How much of the layers' stored bytes is in the content folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub bytes: u64,
    pub total_bytes: u64,
}

impl Credentials {
    /// What `docker login` saved for the registry of this reference, in `$DOCKER_CONFIG` or `~/.docker`.
    pub fn from_docker_config(reference: &str) -> Result<Option<Self>> {
        todo!()
    }
}

/// Pulls the linux/amd64 image of `[HOST/]NAME[:TAG][@DIGEST]`. A tag is always looked up anew, but
/// nothing else that `folder` has is fetched again. [`Image::reopen`] finds the result later.
pub fn pull(reference: &str, options: &Options, folder: &Path, progress: &dyn Fn(Progress)) -> Result<Image> {
    todo!()
}
