//! The JSON documents of OCI and Docker images, which differ only in their media types.

use std::io::Read;

use oci_spec::image::{self as oci, Descriptor, Platform};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::types::{Config, Image, Layer};
use crate::digest::{Digest, mismatch};
use crate::error::{Context, Error, Result};

const MAX_DOCUMENT: u64 = 16 << 20;
const MAX_NESTING: usize = 4;

/// An index or a manifest. Unlike the types of `oci_spec`, it takes the `null` that Docker writes for an empty list.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Document {
    schema_version: Option<u32>,
    /// The entries, if this is an index.
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// The blobs of one image.
pub struct Manifest {
    /// The digest of its configuration.
    pub config: Digest,
    /// Each layer's digest and size as stored, lowest first.
    pub layers: Vec<(Digest, u64)>,
}

/// Reads a JSON document of up to 16 MiB, and checks its digest. Errors call it `what`.
pub fn read_document(stream: impl Read, expected: Option<&Digest>, what: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes).context(format_args!("cannot read {what}"))?;
    ensure!(bytes.len() as u64 <= MAX_DOCUMENT, "{what} is over the limit of 16 MiB");
    match expected.map(|expected| (Digest::of(&bytes), expected)) {
        Some((found, expected)) if found != *expected => bail!("{}", mismatch(what, &found, expected)),
        _ => Ok(bytes),
    }
}

/// Parses JSON. Errors call it `what`.
pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| Error::Invalid(format!("{what} is malformed: {error}")))
}

/// The digest of what a descriptor points to, which must be a SHA-256.
pub fn digest_of(descriptor: &Descriptor) -> Result<Digest> {
    descriptor.digest().as_ref().parse()
}

fn fits(platform: &Platform) -> bool {
    matches!(&*platform.os().to_string(), "linux" | "")
        && matches!(&*platform.architecture().to_string(), "amd64" | "x86_64" | "")
}

fn name_of(platform: &Platform) -> String {
    let variant = platform.variant().as_ref().map(|variant| format!("/{variant}"));
    format!("{}/{}{}", platform.os(), platform.architecture(), variant.unwrap_or_default())
}

/// The entries of an index that can run in a sandbox, of which there is at least one. The best is first.
pub fn runnable(entries: Vec<Descriptor>) -> Result<Vec<Descriptor>> {
    let (mut fitting, others): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|entry| entry.platform().as_ref().is_none_or(fits));
    if fitting.is_empty() {
        // Attestations are listed for an unknown platform.
        let names = others.iter().flat_map(Descriptor::platform).map(name_of);
        return wrong_platform(&names.filter(|name| !name.starts_with("unknown/")).collect::<Vec<_>>());
    }
    // The plainest variant runs on every processor.
    fitting.sort_by_key(|entry| (entry.platform().is_none(), entry.platform().as_ref().map(name_of)));
    Ok(fitting)
}

fn wrong_platform<T>(platforms: &[String]) -> Result<T> {
    ensure!(!platforms.is_empty(), "the index lists no image");
    bail!("sandboxes are linux/amd64, and the image is only for {}", platforms.join(", "))
}

/// Goes from an index or a manifest to the manifest for linux/amd64.
pub fn resolve(mut bytes: Vec<u8>, mut fetch: impl FnMut(&Digest) -> Result<Vec<u8>>) -> Result<Manifest> {
    for _ in 0..=MAX_NESTING {
        match parse(&bytes, "the manifest")? {
            Document { manifests: Some(entries), .. } => bytes = fetch(&digest_of(&runnable(entries)?[0])?)?,
            Document { config: Some(config), layers, .. } => {
                let media_type = config.media_type().as_ref();
                let is_image = media_type.is_empty() || media_type.contains(".image.");
                ensure!(is_image, "this is not a container image, but {media_type}");
                let layers = layers.iter().flatten().map(|layer| Ok((digest_of(layer)?, layer.size())));
                return Ok(Manifest { config: digest_of(&config)?, layers: layers.collect::<Result<_>>()? });
            }
            Document { schema_version: Some(1), .. } => {
                bail!("the manifest is of Docker's schema 1, which is not supported; push the image anew");
            }
            _ => bail!("the manifest lists neither images nor layers"),
        }
    }
    bail!("the image's indexes are nested too deeply")
}

/// Docker's form of an image's configuration, which adds `Shell` to OCI's and may have `null` for its layers.
#[derive(Deserialize)]
struct ConfigFile {
    #[serde(flatten)]
    platform: Option<Platform>,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

#[derive(Default, Deserialize)]
struct Settings {
    #[serde(flatten)]
    standard: oci::Config,
    #[serde(rename = "Shell")]
    shell: Option<Vec<String>>,
}

/// Joins a configuration and the layers that it describes.
pub fn assemble(config: &[u8], mut layers: Vec<Layer>) -> Result<Image> {
    let file: ConfigFile = parse(config, "the image's configuration")?;
    if let Some(platform) = file.platform.filter(|platform| !fits(platform)) {
        return wrong_platform(&[name_of(&platform)]);
    }
    let diff_ids = file.rootfs.diff_ids.unwrap_or_default();
    let [found, listed] = [layers.len(), diff_ids.len()];
    ensure!(found == listed, "the image has {found} layers, but its configuration lists {listed}");
    for (layer, diff_id) in layers.iter_mut().zip(diff_ids) {
        layer.diff_id = Some(diff_id);
    }
    let Settings { standard, shell } = file.config.unwrap_or_default();
    let pairs = standard.env().iter().flatten().filter_map(|pair| pair.split_once('='));
    let settings = Config {
        env: pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
        user: standard.user().clone().filter(|user| !user.is_empty()),
        workdir: standard.working_dir().clone().filter(|folder| !folder.is_empty()),
        entrypoint: standard.entrypoint().clone().unwrap_or_default(),
        cmd: standard.cmd().clone().unwrap_or_default(),
        shell: shell.unwrap_or_default(),
    };
    Ok(Image { digest: Digest::of(config), config: settings, layers })
}
