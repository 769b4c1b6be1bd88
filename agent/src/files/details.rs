//! Describes files, one at a time or all beneath a folder, and keeps their metadata in extended attributes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use forkling_protocol::{Details, Reply, frame};
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};

use super::paths::{is_missing, require_folder};
use crate::answer::{Context, Result, reply};
use crate::users::Names;

const PREFIX: &str = "user.e2b.";

/// The kernel's limit on one value, and on the list of names.
const MAX_ATTRIBUTE: usize = 64 << 10;

/// Reads the accounts once for any number of files.
pub struct Describer {
    users: Names,
    groups: Names,
}

impl Describer {
    pub fn new() -> Self {
        Self { users: Names::of_users(), groups: Names::of_groups() }
    }

    pub fn describe(&self, path: &Path) -> io::Result<Details> {
        let mut found = fs::symlink_metadata(path)?;
        let mut target = None;
        if found.is_symlink() {
            target = Some(fs::canonicalize(path).or_else(|_| fs::read_link(path))?);
            found = fs::metadata(path).unwrap_or(found);
        }
        Ok(Details {
            path: path.display().to_string(),
            mode: found.mode(),
            size: found.len(),
            owner: self.users.get(found.uid()),
            group: self.groups.get(found.gid()),
            modified_unix_seconds: found.mtime(),
            modified_nanos: found.mtime_nsec().try_into().unwrap_or(0),
            link_target: target.map(|target| target.display().to_string()),
            metadata: keys(path).into_iter().filter_map(|key| attribute(path, key)).collect(),
        })
    }
}

/// Empty on a file system without extended attributes.
fn keys(path: &Path) -> Vec<String> {
    let mut list = Vec::with_capacity(MAX_ATTRIBUTE);
    let _ = listxattr(path, spare_capacity(&mut list));
    let key = |name| Some(str::from_utf8(name).ok()?.strip_prefix(PREFIX)?.to_owned());
    list.split(|&byte| byte == 0).filter_map(key).collect()
}

fn attribute(path: &Path, key: String) -> Option<(String, String)> {
    let mut value = Vec::with_capacity(MAX_ATTRIBUTE);
    getxattr(path, format!("{PREFIX}{key}"), spare_capacity(&mut value)).ok()?;
    Some((key, String::from_utf8_lossy(&value).into_owned()))
}

pub fn replace_metadata(path: &Path, metadata: &BTreeMap<String, String>) -> io::Result<()> {
    for key in keys(path) {
        removexattr(path, format!("{PREFIX}{key}"))?;
    }
    for (key, value) in metadata {
        setxattr(path, format!("{PREFIX}{key}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}

/// Bounds the names that a walk holds in order to sort them.
const MAX_WALKED: usize = 100_000;

/// Lists what is beneath a folder.
pub fn walk(connection: &File, root: &Path, depth: u32) -> Result<()> {
    require_folder(root)?;
    let describer = Describer::new();
    let mut out = BufWriter::with_capacity(frame::CHUNK, connection);
    let mut room = MAX_WALKED;
    let mut stack = vec![(root.to_owned(), 0, true)];
    while let Some((path, level, is_folder)) = stack.pop() {
        // An entry may vanish at any moment, and then is just not listed.
        if level > 0
            && let Ok(details) = describer.describe(&path)
        {
            out.write_all(&frame::encode_message(&Reply::Details(details))?)?;
        }
        if is_folder && level < depth {
            let mut entries = match list(&path, room + 1) {
                Err(error) if level > 0 && is_missing(&error) => continue,
                entries => entries.context(format_args!("cannot list {}", path.display()))?,
            };
            ensure!(entries.len() <= room, Exhausted, "a listing can have at most {MAX_WALKED} entries");
            room -= entries.len();
            entries.sort_unstable();
            stack.extend(entries.into_iter().rev().map(|(path, is_folder)| (path, level + 1, is_folder)));
        }
    }
    out.flush()?;
    reply(connection, &Reply::Done)
}

/// Each entry, and whether it is a folder. A link to one is not.
fn list(folder: &Path, most: usize) -> io::Result<Vec<(PathBuf, bool)>> {
    let entry = |entry: fs::DirEntry| (entry.path(), entry.file_type().is_ok_and(|kind| kind.is_dir()));
    fs::read_dir(folder)?.take(most).map(|found| found.map(entry)).collect()
}
