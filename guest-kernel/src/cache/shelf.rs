//! Where finished builds are kept, and the keys that name them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::error::Error;

/// A folder of the cache that holds the builds of one thing.
///
/// A build never changes once it has its name. Beside the builds, one small file for each recipe
/// names that recipe's latest, so finding it takes neither a lock nor the build's inputs.
pub struct Shelf {
    pub(super) folder: PathBuf,
    pub(super) pointer: PathBuf,
}

impl Shelf {
    /// The folder `name` in `cache`. `recipe` is all the text in this program that decides the result.
    pub fn new(cache: &Path, name: &str, recipe: &[&str]) -> Self {
        let folder = cache.join(name);
        Self { pointer: folder.join(format!("latest-{}", key(recipe))), folder }
    }

    /// The latest finished build of the recipe.
    pub fn latest(&self) -> Option<PathBuf> {
        self.get(fs::read_to_string(&self.pointer).ok()?.trim_end())
    }

    /// Makes `other`, which nobody uses yet, hold the latest build alone.
    pub fn copy_latest_to(&self, other: &Self) -> Result<(), Error> {
        let name = fs::read_to_string(&self.pointer).map_err(Error::io("read", &self.pointer))?;
        fs::create_dir_all(&other.folder)
            .and_then(|()| fs::copy(self.folder.join(&name), other.folder.join(&name)))
            .and_then(|_| fs::write(&other.pointer, name))
            .map_err(Error::io("fill", &other.folder))
    }

    /// The finished build of that name.
    pub fn get(&self, name: &str) -> Option<PathBuf> {
        Some(self.folder.join(name)).filter(|path| path.is_file())
    }
}

/// A short name for a list of strings.
pub fn key(parts: &[&str]) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&part.len().to_le_bytes()).update(part.as_bytes());
    }
    shorten(&hasher)
}

/// A short name for a file's contents.
pub fn file_key(path: &Path) -> Result<String, Error> {
    let mut hasher = blake3::Hasher::new();
    File::open(path)
        .and_then(|file| hasher.update_reader(file).map(drop))
        .map_err(Error::io("read", path))?;
    Ok(shorten(&hasher))
}

fn shorten(hasher: &blake3::Hasher) -> String {
    hasher.finalize().to_hex()[..16].to_owned()
}
