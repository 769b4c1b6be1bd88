//! Volumes, the host's folders, and mounts of them.

use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use utoipa::ToSchema;

use crate::{Project, Result};

const MAX_MOUNTS: usize = 16;
/// The guest's kernel and agent need these as they are.
const RESERVED: [&str; 7] = [
    "/dev",
    "/proc",
    "/sys",
    "/etc/forkling",
    "/etc/ssl",
    "/run/forkling",
    "/usr/local/share/ca-certificates",
];

/// A folder outside a sandbox that appears inside it. It is not part of any checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Mount {
    /// A volume's name, or the absolute path of a folder on the daemon's machine.
    pub source: String,
    /// Where it appears.
    pub path: String,
    /// By default a volume is writable, and a host's folder is not.
    pub writable: Option<bool>,
}

impl Mount {
    /// One with the default access.
    pub fn new(source: impl Into<String>, path: impl Into<String>) -> Self {
        Self { source: source.into(), path: path.into(), writable: None }
    }

    /// Whether its source is a folder of the host.
    pub fn is_of_host(&self) -> bool {
        self.source.starts_with('/')
    }

    /// Whether the guest may change it.
    pub fn is_writable(&self) -> bool {
        self.writable.unwrap_or(!self.is_of_host())
    }

    pub(crate) fn check_all(mounts: &[Self]) -> Result<()> {
        ensure!(mounts.len() <= MAX_MOUNTS, invalid!("a sandbox has at most {MAX_MOUNTS} mounts"));
        for (index, Self { path: text, .. }) in mounts.iter().enumerate() {
            let path = Path::new(text);
            let is_plain = path.is_absolute()
                && !text.contains('\0')
                && !path.components().any(|part| part == Component::ParentDir);
            ensure!(is_plain, invalid!("cannot mount on {text:?}: write an absolute path without `..`"));
            let mut taken = RESERVED.into_iter().chain(mounts[..index].iter().map(|other| &*other.path));
            if let Some(other) =
                taken.find(|other| path.starts_with(other) || Path::new(other).starts_with(path))
            {
                return Err(invalid!("cannot mount on {text}, which overlaps {other}"));
            }
        }
        Ok(())
    }
}

/// A folder of the host in which the operator lets sandboxes mount.
#[derive(Clone, Debug, Serialize, Deserialize, SmartDefault)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct HostFolder {
    /// It, or any folder in it.
    pub path: PathBuf,
    /// Whether a mount may ask to be writable.
    pub writable: bool,
    /// Who may mount it. By default only the default project.
    #[default(vec![Project::default()])]
    pub projects: Vec<Project>,
}

/// The volume to make.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema, SmartDefault)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct VolumeOptions {
    /// Unique in its project.
    pub name: String,
    /// The most that it may hold. By default 10 GiB.
    #[default(10 << 30)]
    pub size_bytes: u64,
}

/// Describes a volume.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct VolumeInfo {
    /// A UUID.
    pub id: String,
    /// Its name.
    pub name: String,
    /// The most that it may hold.
    pub size_bytes: u64,
    /// Each file's length in blocks of 4 KiB, and one block for each name.
    #[serde(default)]
    pub used_bytes: u64,
    /// RFC 3339, in UTC.
    pub created_at: String,
}
