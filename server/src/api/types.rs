//! The native API's bodies, where they are not the engine's own types.

use std::path::PathBuf;

use forkling_engine::sources::Digest;
use forkling_engine::{Error, ErrorKind, LogLine, Quota, Result, TemplateInfo};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A change of limits. What is left out stays as it is, and 0 lifts a limit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// The sandbox pauses after this long without a request or work.
    pub idle_ms: Option<u64>,
    /// The processor time that it and its descendants may use.
    pub cpu_budget_ms: Option<u64>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rollback {
    pub checkpoint: String,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RemoveTree {
    /// A descendant that stays, with its ancestors.
    pub keep: Option<String>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct NewProject {
    pub name: String,
    #[serde(default)]
    pub quota: Quota,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Resize {
    pub size_bytes: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Uploaded {
    /// What a later request calls the file.
    #[schema(value_type = String)]
    pub path: PathBuf,
}

/// Describes a file or a folder in a volume, in E2B's words. Times are RFC 3339.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct VolumeFile {
    /// The last part of its path.
    pub name: String,
    /// What it is.
    #[serde(rename = "type")]
    pub kind: FileKind,
    /// From the volume's top folder.
    pub path: String,
    /// In bytes.
    pub size: u64,
    /// As `chmod` takes it.
    pub mode: u32,
    /// Its user's number.
    pub uid: u32,
    /// Its group's.
    pub gid: u32,
    /// Its last access.
    pub atime: String,
    /// Its last modification.
    pub mtime: String,
    /// Its last change of any kind.
    pub ctime: String,
    /// Where a link leads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

/// The types of [`VolumeFile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    /// An ordinary file.
    File,
    /// A folder.
    Directory,
    /// A symbolic link.
    Symlink,
    /// Anything else.
    Unknown,
}

/// One line of a build's answer. The last one is `built` or `failed`.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BuildEvent {
    Log(LogLine),
    Built(TemplateInfo),
    Failed(Error),
}

/// What the process outside the emulated host says about a task that it runs.
#[derive(Serialize, Deserialize)]
pub(crate) enum HostTaskReport {
    Line(String),
    Done(Result<Option<Digest>>),
}

/// The body of every error.
#[derive(Serialize, ToSchema)]
pub(crate) struct ErrorBody {
    /// The HTTP status.
    pub code: u16,
    /// E2B's routes leave it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<ErrorKind>,
    pub message: String,
}
