//! Puts a file in place so that a crash leaves all of it or none of it.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::error::{Doing, Result};

pub(crate) const UNFINISHED: &str = "tmp";

/// Writes, syncs, then renames. The name is durable only after [`sync_folder`].
pub(crate) fn put(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let unfinished = path.with_added_extension(UNFINISHED);
    let result = (|| {
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        let file = options.open(&unfinished).on_file("create", path)?;
        write(&file)?;
        file.sync_data().on_file("sync", path)?;
        fs::rename(&unfinished, path).on_file("rename", &unfinished)
    })();
    if result.is_err() {
        // If this fails too, the next opening of the store removes the file.
        let _ = fs::remove_file(&unfinished);
    }
    result
}

pub(crate) fn sync_folder(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|folder| folder.sync_all()).on_file("sync", folder)
}
