//! Finds, makes and removes what a path names.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::chown;
use std::path::Path;

use forkling_protocol::FailureKind;

use crate::answer::{Result, failure};
use crate::users::User;

pub fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

pub fn not_found(error: io::Error, path: &Path) -> forkling_protocol::Error {
    let kind = if is_missing(&error) { FailureKind::NotFound } else { FailureKind::Other };
    failure(kind, format!("cannot find {}: {error}", path.display()))
}

pub fn require_folder(path: &Path) -> Result<()> {
    let found = fs::metadata(path).map_err(|error| not_found(error, path))?;
    ensure!(found.is_dir(), Invalid, "{} is not a directory", path.display());
    Ok(())
}

pub fn make_parents(path: &Path, owner: &User) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| make_folders(parent, owner))
}

pub fn make_folders(path: &Path, owner: &User) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.is_dir()).collect();
    let (uid, gid) = owner.ids();
    for folder in missing.into_iter().rev() {
        match fs::create_dir(folder) {
            Ok(()) => chown(folder, Some(uid), Some(gid))?,
            // Another request was quicker.
            Err(_) if folder.is_dir() => {}
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let message = format!("{} is not a directory", folder.display());
                return Err(io::Error::new(ErrorKind::InvalidInput, message));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Removes a file, a link, or a folder with all that is in it. It is no error if there is nothing.
pub fn remove(path: &Path) -> io::Result<()> {
    let removed = fs::symlink_metadata(path)
        .and_then(|found| if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) });
    removed.or_else(|error| if is_missing(&error) { Ok(()) } else { Err(error) })
}
