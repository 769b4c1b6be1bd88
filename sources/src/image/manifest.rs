//! The JSON documents of OCI and Docker images, which differ only in their media types.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::types::{Config, Image, Layer};
use crate::digest::{Digest, mismatch};
use crate::error::{Context, Error, Result, invalid};

pub const MAX_DOCUMENT: u64 = 16 << 20;
const MAX_NESTING: usize = 4;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    media_type: String,
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn fits(&self) -> bool {
        matches!(&*self.os, "linux" | "") && matches!(&*self.architecture, "amd64" | "x86_64" | "")
    }

    fn name(&self) -> String {
        let parts = [&self.os, &self.architecture].into_iter().chain(&self.variant);
        parts.map(String::as_str).collect::<Vec<_>>().join("/")
    }
}

/// An index or a manifest.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Document {
    schema_version: Option<u32>,
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

pub struct Manifest {
    pub config: Digest,
    pub layers: Vec<Descriptor>,
}

pub fn read_document(stream: impl Read, expected: Option<&Digest>, what: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes).context(format_args!("cannot read {what}"))?;
    if bytes.len() as u64 > MAX_DOCUMENT {
        return invalid(format!("{what} is over the limit of 16 MiB"));
    }
    match expected.map(|expected| (Digest::of(&bytes), expected)) {
        Some((found, expected)) if found != *expected => {
            invalid(mismatch(what, &found, expected).to_string())
        }
        _ => Ok(bytes),
    }
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| Error::Invalid(format!("{what} is malformed: {error}")))
}

/// The entries of an index that can run in a sandbox, of which there is at least one. The best is first.
pub fn runnable(entries: Vec<Descriptor>) -> Result<Vec<Descriptor>> {
    let (mut fitting, others): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|entry| entry.platform.as_ref().is_none_or(Platform::fits));
    if fitting.is_empty() {
        // Attestations are listed for an unknown platform.
        let platforms =
            others.iter().flat_map(|entry| &entry.platform).filter(|platform| platform.os != "unknown");
        return wrong_platform(&platforms.map(Platform::name).collect::<Vec<_>>());
    }
    // The plainest variant runs on every processor.
    fitting.sort_by_key(|entry| (entry.platform.is_none(), entry.platform.as_ref().map(Platform::name)));
    Ok(fitting)
}

fn wrong_platform<T>(platforms: &[String]) -> Result<T> {
    match platforms {
        [] => invalid("the index lists no image"),
        _ => {
            invalid(format!("sandboxes are linux/amd64, and the image is only for {}", platforms.join(", ")))
        }
    }
}

/// Goes from an index or a manifest to the manifest for linux/amd64.
pub fn resolve(mut bytes: Vec<u8>, mut fetch: impl FnMut(&Digest) -> Result<Vec<u8>>) -> Result<Manifest> {
    for _ in 0..=MAX_NESTING {
        match parse(&bytes, "the manifest")? {
            Document { manifests: Some(entries), .. } => bytes = fetch(&runnable(entries)?[0].digest)?,
            Document { config: Some(Descriptor { media_type, digest, .. }), layers, .. } => {
                if !media_type.is_empty() && !media_type.contains(".image.") {
                    return invalid(format!("this is not a container image, but {media_type}"));
                }
                return Ok(Manifest { config: digest, layers: layers.unwrap_or_default() });
            }
            Document { schema_version: Some(1), .. } => {
                return invalid(
                    "the manifest is of Docker's schema 1, which is not supported; push the image anew",
                );
            }
            _ => return invalid("the manifest lists neither images nor layers"),
        }
    }
    invalid("the image's indexes are nested too deeply")
}

#[derive(Deserialize)]
struct ConfigFile {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

/// Docker writes `null` for what is not set.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
}

/// Joins a configuration and the layers that it describes.
pub fn assemble(config: &[u8], mut layers: Vec<Layer>) -> Result<Image> {
    let file: ConfigFile = parse(config, "the image's configuration")?;
    if !file.platform.fits() {
        return wrong_platform(&[file.platform.name()]);
    }
    let diff_ids = file.rootfs.diff_ids.unwrap_or_default();
    if diff_ids.len() != layers.len() {
        let (has, lists) = (layers.len(), diff_ids.len());
        return invalid(format!("the image has {has} layers, but its configuration lists {lists}"));
    }
    for (layer, diff_id) in layers.iter_mut().zip(diff_ids) {
        layer.diff_id = Some(diff_id);
    }
    let Settings { env, user, working_dir, entrypoint, cmd, shell } = file.config.unwrap_or_default();
    let pairs = env.iter().flatten().filter_map(|pair| pair.split_once('='));
    let settings = Config {
        env: pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
        user: user.filter(|user| !user.is_empty()),
        workdir: working_dir.filter(|folder| !folder.is_empty()),
        entrypoint: entrypoint.unwrap_or_default(),
        cmd: cmd.unwrap_or_default(),
        shell: shell.unwrap_or_default(),
    };
    Ok(Image { digest: Digest::of(config), config: settings, layers })
}
