//! A side's booted template as one file, which later runs use instead of booting.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use forkling_engine::{Cache, CreateOptions, Recipe};
use forkling_guest_kernel::cache::{file_key, key};
use tempfile::NamedTempFile;

use crate::{Bench, files};

/// The file `SIDE-SETTING-CONTENTS.tar` in the folder of kept templates, which may not exist yet.
pub struct KeptTemplate {
    folder: PathBuf,
    /// Stands for the side, the host, its clock and the guest's shape. Only the newest of a setting is kept.
    setting: String,
    /// Stands for all that the guest was booted from.
    contents: String,
}

impl KeptTemplate {
    /// `version` stands for the side's program.
    pub fn new(bench: &Bench, options: &CreateOptions, side: &str, version: &str) -> Result<Self> {
        let Recipe { kernel, linux } = Recipe::of(&Cache::new(&bench.cache)?, options)?;
        let linux = linux.context("the template has no Linux")?;
        // Files in the cache are named after their contents.
        let name_of = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let kernel = kernel.context("the template has no kernel")?;
        let agent = blake3::hash(&Recipe::initrd(&kernel)?).to_string();
        let kernel = match &options.kernel {
            Some(own) => file_key(own)?,
            None => name_of(&kernel),
        };
        let disk = name_of(&linux.disk.raw);
        let setting = key(&[&bench.host, &options.template, &options.shape.to_string()]);
        let contents = key(&[version, &kernel, Recipe::COMMAND_LINE, &agent, &disk, linux.warm_up]);
        Ok(Self { folder: bench.keep.clone(), setting: format!("{side}-{setting}-"), contents })
    }

    /// A file name that no other template has.
    pub fn name(&self) -> String {
        format!("{}{}", self.setting, self.contents)
    }

    fn path(&self) -> PathBuf {
        self.folder.join(self.name() + ".tar")
    }

    /// What to tell the user if the template does not start.
    pub fn advice(&self) -> String {
        format!("cannot start the template; if {} is from another build, delete it", self.path().display())
    }

    /// Unpacks the template into `folder`. Returns false if none has been kept.
    pub fn restore(&self, folder: &Path) -> Result<bool> {
        let path = self.path();
        if !path.exists() {
            return Ok(false);
        }
        files::unpack(&path, folder).with_context(|| format!("cannot unpack {}", path.display()))?;
        Ok(true)
    }

    /// Keeps the files in `folder` as the template, in place of any other of the same setting.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let unfinished = NamedTempFile::new_in(&self.folder)?;
        files::pack(folder, unfinished.as_file())
            .with_context(|| format!("cannot keep a template in {}", self.folder.display()))?;
        unfinished.persist(self.path())?;
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(&self.setting) && entry.path() != self.path() {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}
