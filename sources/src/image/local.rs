//! Images in files: OCI layouts, `docker save` archives and root file systems.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use forkling_archive::layer::{Item, Kind, Tree, resolve};
use oci_spec::image::Descriptor;
use serde::Deserialize;

use super::manifest::{self, Document, Manifest, digest_of, parse, read_document};
use super::types::{Config, Image, Layer, Location};
use crate::archive::{Archive, Member};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::reference::Reference;

/// A tar with any of these at its top is a root file system, and need not be read further to tell.
const SYSTEM_FOLDERS: [&str; 7] = ["bin", "dev", "etc", "lib", "sbin", "usr", "var"];
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
/// Marks an entry of an index that is about another, such as an attestation.
const SUBJECT_ANNOTATION: &str = "io.containerd.manifest.subject";

impl Image {
    /// Opens an OCI layout (a folder or a tar), a `docker save` archive or a tar of a root file system.
    /// A tar may be compressed, and may unpack to `limit` bytes. `name` chooses among several images.
    pub fn open(path: &Path, name: Option<&str>, limit: u64) -> Result<Self> {
        let in_path = |error| match error {
            Error::Invalid(reason) => Error::Invalid(format!("{}: {reason}", path.display())),
            other => other,
        };
        let cannot = format!("cannot read {}", path.display());
        let metadata = fs::metadata(path).context(&cannot)?;
        if metadata.is_dir() {
            return Files::Folder(path.to_owned()).image(name).map_err(in_path);
        }
        let is_file = metadata.is_file();
        ensure!(is_file, "{cannot}: it is neither a file nor a folder; save the archive to a file");
        let is_system = |item: &Item| SYSTEM_FOLDERS.iter().any(|folder| item.path.starts_with(folder));
        let archive = Archive::open(path, limit, is_system).context(&cannot)?;
        let has = |name: &str| archive.has(Path::new(name));
        ensure!(has(""), "{cannot}: the archive is empty");
        let has_index = ["oci-layout", "manifest.json", "repositories"].into_iter().any(has);
        if has_index && !SYSTEM_FOLDERS.into_iter().any(has) {
            return Files::Archive(archive).image(name).map_err(in_path);
        }
        if let Some(name) = name {
            bail!("{} is a root file system, so it has no image {name}", path.display());
        }
        let (digest, bytes) =
            File::open(path).and_then(|file| Digest::copy(file, io::sink())).context(&cannot)?;
        let layer =
            Layer { bytes, location: Location::File(path.to_owned()), digest: Some(digest), diff_id: None };
        Ok(Self { digest, config: Config::default(), layers: vec![layer] })
    }
}

/// An entry of `docker save`'s manifest.json.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

enum Files {
    Folder(PathBuf),
    Archive(Archive),
}

impl Files {
    fn image(&self, name: Option<&str>) -> Result<Image> {
        if self.find("index.json").is_ok() {
            let index: Document = parse(&self.read("index.json", None)?, "index.json")?;
            // Docker may list an image that has no name in manifest.json alone.
            if let Some(entries) = index.manifests.filter(|entries| !entries.is_empty()) {
                return self.layout_image(entries, name);
            }
        }
        ensure!(self.find("manifest.json").is_ok(), "neither index.json nor manifest.json lists an image");
        let mut saved: Vec<Saved> = parse(&self.read("manifest.json", None)?, "manifest.json")?;
        let names =
            |saved: &Saved| saved.repo_tags.iter().flatten().chain([&saved.config]).cloned().collect();
        keep_named(&mut saved, name, names)?;
        let Saved { config, layers, .. } = only(saved, |saved| saved.config.clone(), names)?;
        // The configuration's file is named after its digest.
        let hex = Path::new(&config).file_stem().unwrap_or_default().to_string_lossy();
        let config = self.read(&config, format!("sha256:{hex}").parse().ok().as_ref())?;
        let layers = layers.iter().flatten().map(|layer| self.find(layer)).collect::<Result<_>>()?;
        manifest::assemble(&config, layers)
    }

    fn layout_image(&self, mut entries: Vec<Descriptor>, name: Option<&str>) -> Result<Image> {
        let annotation = |entry: &Descriptor, key: &str| entry.annotations().as_ref()?.get(key).cloned();
        let names = |entry: &Descriptor| {
            let annotated = NAME_ANNOTATIONS.iter().filter_map(|key| annotation(entry, key));
            annotated.chain([entry.digest().to_string()]).collect()
        };
        entries.retain(|entry| annotation(entry, SUBJECT_ANNOTATION).is_none());
        keep_named(&mut entries, name, names)?;
        let entry = only(manifest::runnable(entries)?, |entry| entry.digest().to_string(), names)?;

        let blob = |digest: &Digest| format!("blobs/sha256/{}", digest.hex());
        let read = |digest: &Digest| self.read(&blob(digest), Some(digest));
        let Manifest { config, layers } = manifest::resolve(read(&digest_of(&entry)?)?, read)?;
        let layer = |&(digest, _)| Ok(Layer { digest: Some(digest), ..self.find(&blob(&digest))? });
        manifest::assemble(&read(&config)?, layers.iter().map(layer).collect::<Result<_>>()?)
    }

    fn read(&self, name: &str, expected: Option<&Digest>) -> Result<Vec<u8>> {
        let Layer { bytes, location, .. } = self.find(name)?;
        read_document(location.open(bytes).context(name)?, expected, name)
    }

    /// Neither `..` nor a link leads out of the folder or the archive.
    fn find(&self, name: &str) -> Result<Layer> {
        let found = match self {
            Self::Folder(folder) => {
                let path = folder.join(resolve(folder.as_path(), Path::new(name)).context(name)?);
                let metadata = fs::metadata(&path).ok().filter(fs::Metadata::is_file);
                metadata.map(|metadata| (metadata.len(), Location::File(path)))
            }
            Self::Archive(archive @ Archive { path, limit, .. }) => {
                match archive.get(&resolve(archive, Path::new(name)).context(name)?) {
                    Some(&Member { item: Item { kind: Kind::File { bytes }, .. }, offset }) => {
                        Some((bytes, Location::Member { archive: path.clone(), offset, limit: *limit }))
                    }
                    _ => None,
                }
            }
        };
        let Some((bytes, location)) = found else { bail!("the file {name:?} is missing") };
        Ok(Layer { bytes, location, digest: None, diff_id: None })
    }
}

fn keep_named<T>(images: &mut Vec<T>, wanted: Option<&str>, names: impl Fn(&T) -> Vec<String>) -> Result<()> {
    let Some(wanted) = wanted else { return Ok(()) };
    let all = list(images, &names);
    let reference = wanted.parse::<Reference>().ok();
    let is_wanted = |name: &String| name == wanted || (reference.is_some() && name.parse().ok() == reference);
    images.retain(|image| names(image).iter().any(is_wanted));
    ensure!(!images.is_empty(), "there is no image {wanted}, only {all}");
    Ok(())
}

/// One image may be listed under several names.
fn only<T>(mut images: Vec<T>, id: impl Fn(&T) -> String, names: impl Fn(&T) -> Vec<String>) -> Result<T> {
    let count = images.iter().map(id).collect::<HashSet<_>>().len();
    ensure!(count > 0, "there is no image");
    ensure!(count == 1, "there are several images; choose one of {}", list(&images, names));
    Ok(images.swap_remove(0))
}

fn list<T>(images: &[T], names: impl Fn(&T) -> Vec<String>) -> String {
    images.iter().flat_map(|image| names(image).into_iter().next()).collect::<Vec<_>>().join(", ")
}
