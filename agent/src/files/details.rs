//! Describes files, and keeps their metadata in extended attributes.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use forkling_protocol::Details;
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};

use crate::users;

const PREFIX: &str = "user.e2b.";

/// The kernel's limit on one value, and on the list of names.
const MAX_ATTRIBUTE: usize = 64 << 10;

/// Reads the accounts once for any number of files.
pub struct Describer {
    users: Vec<(u32, String)>,
    groups: Vec<(u32, String)>,
}

impl Describer {
    pub fn new() -> Self {
        Self { users: users::names(), groups: users::group_names() }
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
            owner: name(&self.users, found.uid()),
            group: name(&self.groups, found.gid()),
            modified_unix_seconds: found.mtime(),
            modified_nanos: found.mtime_nsec().try_into().unwrap_or(0),
            link_target: target.map(|target| target.display().to_string()),
            metadata: keys(path)
                .into_iter()
                .filter_map(|key| value(path, &key).map(|text| (key, text)))
                .collect(),
        })
    }
}

fn name(names: &[(u32, String)], id: u32) -> String {
    names.iter().find(|(other, _)| *other == id).map_or_else(|| id.to_string(), |(_, name)| name.clone())
}

/// Empty on a file system without extended attributes.
fn keys(path: &Path) -> Vec<String> {
    let mut list = Vec::with_capacity(MAX_ATTRIBUTE);
    let _ = listxattr(path, spare_capacity(&mut list));
    let key = |name| Some(str::from_utf8(name).ok()?.strip_prefix(PREFIX)?.to_owned());
    list.split(|&byte| byte == 0).filter_map(key).collect()
}

fn value(path: &Path, key: &str) -> Option<String> {
    let mut value = Vec::with_capacity(MAX_ATTRIBUTE);
    getxattr(path, format!("{PREFIX}{key}"), spare_capacity(&mut value)).ok()?;
    Some(String::from_utf8_lossy(&value).into_owned())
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
