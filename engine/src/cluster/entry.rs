//! The bucket's records: one for each sandbox, checkpoint and tag of a template.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use forkling_bucket::Version;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::storage::{BuildRecord, CheckpointRecord, CpuUse, Durable, Key, SandboxRecord, as_micros};
use crate::{Project, Result, State};

/// Of all JSON in the bucket.
pub(super) const VERSION: u32 = 1;
/// Of a record that a reader of version 1 would give to the wrong project, run without its mounts or secrets, or take
/// for damaged because it has a score.
const TEAM_VERSION: u32 = 2;
/// Of a bucket whose daemons claim names and announce their changes, and of the objects for that.
pub(super) const FEED_VERSION: u32 = 3;
pub(super) const FOLDER: &str = "records";
pub(super) const MAX_ENTRY: u64 = 4 << 20;

/// The name of each checkpoint's manifest, by the checkpoint's id.
pub(crate) type Manifests = BTreeMap<String, String>;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Body {
    Sandbox(SandboxRecord),
    Checkpoint(CheckpointRecord),
    Tag {
        build: Box<BuildRecord>,
        #[serde(with = "as_micros")]
        assigned_at: SystemTime,
    },
    Removed,
}

impl Body {
    pub fn checkpoints(&self) -> Vec<Durable> {
        match self {
            Self::Sandbox(record) => vec![record.checkpoint],
            Self::Checkpoint(kept) => vec![kept.checkpoint],
            Self::Tag { build, .. } => build.files.into_iter().chain([build.warm]).collect(),
            Self::Removed => Vec::new(),
        }
    }

    pub fn name(&self) -> Option<(&Project, &str)> {
        match self {
            Self::Sandbox(record) => Some((&record.project, record.name.as_ref()?)),
            Self::Checkpoint(kept) => Some((&kept.project, kept.name.as_ref()?)),
            _ => None,
        }
    }

    pub fn project(&self) -> Option<Project> {
        match self {
            Self::Sandbox(SandboxRecord { project, .. })
            | Self::Checkpoint(CheckpointRecord { project, .. }) => Some(project.clone()),
            Self::Tag { build, .. } => Some(Project::split(&build.name).0),
            Self::Removed => None,
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self, Self::Sandbox(record) if record.state == State::Running)
    }

    /// When it times out or expires.
    pub fn due_ms(&self) -> Option<u64> {
        match self {
            Self::Sandbox(record) => record.due_ms(),
            Self::Checkpoint(kept) => kept.expires_ms,
            _ => None,
        }
    }

    /// When it came to be. A removal sorts first.
    pub fn time(&self) -> Option<SystemTime> {
        match self {
            Self::Sandbox(record) => Some(record.created_at),
            Self::Checkpoint(kept) => Some(kept.checkpoint.sealed_at),
            Self::Tag { assigned_at, .. } => Some(*assigned_at),
            Self::Removed => None,
        }
    }

    /// The oldest format that holds it.
    pub fn version(&self) -> u32 {
        let is_plain = match self {
            Self::Sandbox(SandboxRecord { project, settings, .. })
            | Self::Checkpoint(CheckpointRecord { project, settings, .. }) => {
                let is_annotated = settings.score.is_some() || settings.output.is_some();
                project.is_default() && settings.mounts.is_empty() && !settings.uses_proxy() && !is_annotated
            }
            Self::Tag { build, .. } => Project::split(&build.name).0.is_default(),
            Self::Removed => true,
        };
        if is_plain { VERSION } else { TEAM_VERSION }
    }

    pub fn is_removed(&self) -> bool {
        matches!(self, Self::Removed)
    }

    /// Whether it may stand under `key`.
    fn is_about(&self, key: &Key) -> bool {
        match (self, key) {
            (Self::Sandbox(record), Key::Sandbox(id)) => record.id.as_str() == id,
            (Self::Checkpoint(kept), Key::Checkpoint(id)) => kept.checkpoint.id == *id,
            (Self::Tag { build, .. }, Key::Tag(name, _)) => build.name == *name,
            _ => self.is_removed(),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub version: u32,
    /// The process that wrote it.
    pub writer: String,
    /// Random, so that no two states have the same entity tag.
    pub stamp: String,
    /// The daemon that runs the sandbox.
    pub owner: Option<String>,
    /// Counts the writes of this record.
    #[serde(default)]
    pub serial: u64,
    /// The daemon that last ran or sealed it, and so has its layers.
    #[serde(default)]
    pub daemon: Option<String>,
    /// Its place in the tree.
    pub origin: Option<String>,
    /// The next few above its origin. A record stays as it is when its origin is removed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ancestors: Vec<String>,
    pub head: Option<String>,
    pub manifests: Manifests,
    /// In a fleet, the upload and the length of each layer. Those of the default templates have no length.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<(u64, u64)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu: Option<CpuUse>,
    pub body: Body,
}

/// A record, and the version that a write must name to replace it.
#[derive(Clone)]
pub(crate) struct Known {
    pub version: Version,
    pub entry: Arc<Entry>,
}

impl Known {
    /// Records of format 1 all have the serial number 0.
    pub fn is_newer_than(&self, other: &Self) -> bool {
        self.version != other.version && self.entry.serial >= other.entry.serial
    }
}

impl Entry {
    /// One with no writer, place or manifest.
    pub fn of(body: Body) -> Self {
        Self {
            version: body.version(),
            writer: String::new(),
            stamp: String::new(),
            owner: None,
            serial: 0,
            daemon: None,
            origin: None,
            ancestors: Vec::new(),
            head: None,
            manifests: Manifests::new(),
            layers: Vec::new(),
            cpu: None,
            body,
        }
    }

    /// Whether it is of a sandbox that runs, or that may stand still only because its daemon went.
    pub fn is_active(&self) -> bool {
        matches!(&self.body, Body::Sandbox(record)
            if matches!(record.state, State::Running | State::Interrupted) || record.settings.lifetime.handed_over)
    }

    /// Its origin, and then those above it.
    pub fn lineage(&self) -> impl Iterator<Item = &String> {
        self.origin.iter().chain(&self.ancestors)
    }

    pub fn decode(bytes: &[u8], key: &str) -> Result<Self> {
        let entry: Self = decode(bytes, &format!("the record {key}"))?;
        let is_in_place = Key::parse(key).is_some_and(|key| entry.body.is_about(&key));
        ensure!(is_in_place, failed!("the record {key} is about something else"));
        Ok(entry)
    }
}

pub(super) fn encode(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("plain data always encodes")
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let damaged = |error| failed!("{what} is damaged: {error}");
    match serde_json::from_slice(bytes).map_err(damaged)? {
        Versioned { version: VERSION..=FEED_VERSION } => serde_json::from_slice(bytes).map_err(damaged),
        Versioned { version } => Err(failed!(
            "{what} has format version {version}, and this Forkling reads only up to version {FEED_VERSION}; use a newer Forkling"
        )),
    }
}
