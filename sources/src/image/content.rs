//! The content folder: `blobs/sha256/` holds files by digest, `images/` a record of each image, and `names/` what
//! each reference or URL last stood for.
//!
//! A file gets its name only when it is whole, so any number of processes may share the folder.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::manifest::{parse, read_document};
use super::types::{Config, Image, Layer, Location};
use crate::digest::{Digest, mismatch};
use crate::error::{Context, Result};

/// A partial file that has not grown for this long was left by a process that was killed.
const ABANDONED: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
pub struct Folder<'a>(pub &'a Path);

#[derive(Serialize, Deserialize)]
struct Record {
    config: Config,
    layers: Vec<LayerRecord>,
}

#[derive(Serialize, Deserialize)]
struct LayerRecord {
    digest: Digest,
    diff_id: Option<Digest>,
    bytes: u64,
}

impl Image {
    /// Copies the image, still packed, into a content folder. What is there already is kept.
    pub fn store(&self, folder: &Path) -> Result<()> {
        let content = Folder(folder);
        let mut image = self.clone();
        for layer in &mut image.layers {
            // A layer without a digest of its own is as a rule not compressed.
            let digest = match layer.digest.or(layer.diff_id).filter(|digest| content.has(digest)) {
                Some(digest) => digest,
                None => content.put(layer.stored().context(layer.location.path().display())?, None)?,
            };
            let path = content.blob_path(&digest);
            layer.digest = Some(digest);
            layer.bytes = fs::metadata(&path).context(path.display())?.len();
        }
        content.record(&image).context(format_args!("cannot write in {}", folder.display()))
    }

    /// Opens an image that was stored or pulled into a content folder. This only reads.
    pub fn reopen(folder: &Path, digest: &Digest) -> Result<Self> {
        let content = Folder(folder);
        let bytes = fs::read(content.record_path(digest));
        let bytes = bytes.context(format_args!("cannot find the image {digest} in {}", folder.display()))?;
        let Record { config, layers } = parse(&bytes, &format!("the record of the image {digest}"))?;
        let layer =
            |LayerRecord { digest, diff_id, bytes }| Layer { diff_id, ..content.layer(digest, bytes) };
        Ok(Self { digest: *digest, config, layers: layers.into_iter().map(layer).collect() })
    }
}

impl Folder<'_> {
    pub fn blob_path(self, digest: &Digest) -> PathBuf {
        self.0.join("blobs/sha256").join(digest.hex())
    }

    fn record_path(self, digest: &Digest) -> PathBuf {
        self.0.join("images").join(digest.hex() + ".json")
    }

    fn name_path(self, name: &str) -> PathBuf {
        self.0.join("names").join(Digest::of(name.as_bytes()).hex())
    }

    /// If this fails, only a later build without a network does.
    pub fn remember(self, name: &str, digest: &Digest) {
        let _ = self.partial().and_then(|mut file| {
            write!(file, "{digest}")?;
            install(file, &self.name_path(name))
        });
    }

    pub fn recall(self, name: &str) -> Option<Digest> {
        fs::read_to_string(self.name_path(name)).ok()?.parse().ok()
    }

    /// Reads the blob, so that one that was damaged gets replaced.
    pub fn has(self, digest: &Digest) -> bool {
        let found = File::open(self.blob_path(digest)).and_then(|file| Digest::copy(file, io::sink()));
        found.is_ok_and(|(found, _)| found == *digest)
    }

    pub fn document(self, digest: &Digest) -> Option<Vec<u8>> {
        read_document(File::open(self.blob_path(digest)).ok()?, Some(digest), "").ok()
    }

    pub fn layer(self, digest: Digest, bytes: u64) -> Layer {
        let location = Location::File(self.blob_path(&digest));
        Layer { bytes, location, digest: Some(digest), diff_id: None }
    }

    pub fn put(self, contents: impl Read, expected: Option<&Digest>) -> Result<Digest> {
        let put = self.partial().and_then(|file| {
            let (digest, _) = Digest::copy(contents, file.as_file())?;
            if let Some(expected) = expected.filter(|expected| **expected != digest) {
                return Err(mismatch("it", &digest, expected));
            }
            install(file, &self.blob_path(&digest))?;
            Ok(digest)
        });
        put.context(format_args!("cannot save a blob in {}", self.0.display()))
    }

    /// The image's layers must be in the folder.
    pub fn record(self, image: &Image) -> io::Result<()> {
        let layer =
            |&Layer { bytes, digest, diff_id, .. }| Some(LayerRecord { digest: digest?, diff_id, bytes });
        let layers = image.layers.iter().map(layer).collect::<Option<_>>().ok_or(io::ErrorKind::NotFound)?;
        let mut file = self.partial()?;
        file.write_all(&serde_json::to_vec(&Record { config: image.config.clone(), layers })?)?;
        install(file, &self.record_path(&image.digest))
    }

    fn partial(self) -> io::Result<NamedTempFile> {
        let folder = self.0.join("partial");
        fs::create_dir_all(&folder)?;
        for entry in fs::read_dir(&folder)?.flatten() {
            let modified = entry.metadata().and_then(|metadata| metadata.modified());
            if modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED)) {
                let _ = fs::remove_file(entry.path());
            }
        }
        NamedTempFile::new_in(folder)
    }
}

fn install(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    file.persist(path)?;
    Ok(())
}
