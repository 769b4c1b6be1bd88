//! Pulls images from OCI and Docker registries, and files from URLs, into a content folder.

mod client;
mod download;
mod login;
mod retry;
mod transport;

use std::io::Read;
use std::path::Path;

use self::client::Client;
pub use self::client::{Credentials, Options};
pub use self::download::Download;
use self::retry::Resuming;
pub use self::transport::MayReach;
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::image::Image;
use crate::image::content::Folder;
use crate::image::manifest::{self, Manifest, read_document};
use crate::reference::Reference;
use crate::stream::Watched;

/// How much of the layers' stored bytes is in the content folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The bytes that are there so far, including layers that were there already.
    pub bytes: u64,
    /// The size of all layers, as the manifest gives it.
    pub total_bytes: u64,
}

impl Credentials {
    /// What `docker login` saved for the registry of this reference, in `$DOCKER_CONFIG` or `~/.docker`.
    pub fn from_docker_config(reference: &str) -> Result<Option<Self>> {
        login::saved(&reference.parse::<Reference>()?.host)
    }
}

/// Pulls the linux/amd64 image of `[HOST/]NAME[:TAG][@DIGEST]`. A tag is always looked up anew, but
/// nothing else that `folder` has is fetched again. [`Image::reopen`] finds the result later.
///
/// It blocks, so it must not be called from an asynchronous task.
pub fn pull(reference: &str, options: &Options, folder: &Path, progress: &dyn Fn(Progress)) -> Result<Image> {
    let fetched = fetch(&reference.parse()?, options, Folder(folder), progress);
    fetched.inspect(|image| Folder(folder).remember(reference, &image.digest)).map_err(|error| match error {
        Error::Unavailable { message, retry_after } => {
            Error::Unavailable { message: format!("cannot pull {reference}: {message}"), retry_after }
        }
        Error::Registry(reason) => Error::Registry(format!("cannot pull {reference}: {reason}")),
        Error::Invalid(reason) => Error::Invalid(format!("cannot pull {reference}: {reason}")),
        other => other,
    })
}

/// What `reference` stood for at its last pull, for when its registry is unavailable.
pub fn last_pulled(reference: &str, folder: &Path) -> Option<Image> {
    Image::reopen(folder, &Folder(folder).recall(reference)?).ok()
}

fn fetch(name: &Reference, options: &Options, folder: Folder, progress: &dyn Fn(Progress)) -> Result<Image> {
    let mut client = Client::new(name, options)?;
    let document = |client: &mut Client, kind: &str, digest: &Digest| {
        if let Some(bytes) = folder.document(digest) {
            return Ok(bytes);
        }
        let bytes =
            read_document(client.get(&format!("{kind}/{digest}"), 0)?, Some(digest), &digest.to_string())?;
        folder.put(&bytes[..], Some(digest))?;
        Ok(bytes)
    };
    let top = match &name.digest {
        Some(digest) => document(&mut client, "manifests", digest)?,
        None => {
            let bytes =
                read_document(client.get(&format!("manifests/{}", name.tag), 0)?, None, "the manifest")?;
            folder.put(&bytes[..], None)?;
            bytes
        }
    };
    let Manifest { config, layers } =
        manifest::resolve(top, |digest| document(&mut client, "manifests", digest))?;
    let config = document(&mut client, "blobs", &config)?;
    let stored = layers.iter().map(|&(digest, size)| folder.layer(digest, size)).collect();
    let image = manifest::assemble(&config, stored)?;

    let total_bytes = layers.iter().try_fold(0, |sum: u64, (_, size)| sum.checked_add(*size));
    let Some(total_bytes) = total_bytes else { bail!("the manifest's sizes are impossible") };
    let mut done = 0;
    for (digest, size) in layers {
        if !folder.has(&digest) {
            let body = Resuming::new(|offset| client.get(&format!("blobs/{digest}"), offset))?.take(size);
            let mut bytes = done;
            let watched = Watched(body, |piece| {
                bytes += piece.len() as u64;
                progress(Progress { bytes, total_bytes });
                Ok(())
            });
            folder.put(watched, Some(&digest))?;
        }
        done += size;
        progress(Progress { bytes: done, total_bytes });
    }
    folder.record(&image).context(format_args!("cannot write in {}", folder.0.display()))?;
    Ok(image)
}
