//! Puts a file in place so that a crash leaves all of it or none of it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::{Doing, Result, failpoint};

pub(crate) const UNFINISHED: &str = "tmp";

/// Writes, syncs, then renames. The name is durable only after [`sync_folder`].
pub(crate) fn put(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let unfinished = path.with_added_extension(UNFINISHED);
    let result = (|| {
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        let file =
            failpoint("create a file").and_then(|()| options.open(&unfinished)).on_file("create", path)?;
        failpoint("write a file").on_file("write", path)?;
        write(&file)?;
        failpoint("sync a file").and_then(|()| file.sync_data()).on_file("sync", path)?;
        failpoint("rename a file").and_then(|()| fs::rename(&unfinished, path)).on_file("rename", &unfinished)
    })();
    if result.is_err() {
        // If this fails too, the next opening of the store removes the file.
        let _ = fs::remove_file(&unfinished);
    }
    result
}

pub(crate) fn put_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    put(path, |mut file| file.write_all(bytes).on_file("write", path))
}

pub(crate) fn sync_folder(folder: &Path) -> Result<()> {
    failpoint("sync the folder").and_then(|()| File::open(folder)?.sync_all()).on_file("sync", folder)
}
