//! What the catalog knows of each sandbox, checkpoint and build. Their JSON is part of the bucket's format.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use derive_more::Display;
use forkling_snapshot::{Checkpoint, CheckpointId, LayerId};
use forkling_sources::Config;
use serde::{Deserialize, Serialize};

use crate::util::{rfc3339, unix_ms};
use crate::{
    CheckpointInfo, DurablePoint, Error, EventInfo, Holder, Project, Result, SandboxId, SandboxInfo,
    Settings, Shape, State,
};

/// The kind of the documents that hold the records which are only heard of: an entity tag and JSON, by key.
pub(crate) const HEARD: &str = "heard";

/// A checkpoint that is whole on disk.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Durable {
    #[serde(with = "as_id")]
    pub id: CheckpointId,
    #[serde(with = "as_micros")]
    pub sealed_at: SystemTime,
}

/// A sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SandboxRecord {
    pub id: SandboxId,
    #[serde(default, skip_serializing_if = "Project::is_default")]
    pub project: Project,
    pub name: Option<String>,
    pub template: String,
    pub shape: Shape,
    pub parent: Option<SandboxId>,
    #[serde(with = "as_micros")]
    pub created_at: SystemTime,
    pub state: State,
    pub reason: Option<String>,
    pub checkpoint: Durable,
    pub settings: Arc<Settings>,
}

/// A checkpoint that a user asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CheckpointRecord {
    pub checkpoint: Durable,
    #[serde(default, skip_serializing_if = "Project::is_default")]
    pub project: Project,
    pub name: Option<String>,
    pub sandbox: SandboxId,
    pub template: String,
    pub shape: Shape,
    pub settings: Arc<Settings>,
    pub expires_ms: Option<u64>,
}

/// One build of a user's template.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BuildRecord {
    pub id: String,
    /// With its project, as [`Project::qualify`] gives it.
    pub name: String,
    pub blueprint: Blueprint,
    pub warm: Durable,
    pub files: Option<Durable>,
}

/// All that a build keeps besides its checkpoints.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Blueprint {
    pub shape: Shape,
    /// What a template that is built on this one inherits.
    pub config: Config,
    pub launch: Launch,
}

/// What happens between a template's boot and its seal.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Launch {
    /// The default template whose Python is loaded first.
    pub warm_up: Option<String>,
    /// A program and its arguments, or empty.
    pub start: Vec<String>,
    pub ready: Vec<String>,
    pub ready_seconds: Option<u64>,
    /// The variables that steps have set. Later steps and these two commands get them; the disk does not.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
}

/// One checkpoint that a holder keeps in the store.
pub(crate) struct Holding {
    pub holder: Holder,
    /// What all projects share counts as the default one's.
    pub project: Project,
    pub checkpoint: Durable,
    pub layers: Vec<LayerId>,
}

pub(super) fn micros(time: SystemTime) -> i64 {
    span_micros(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

pub(super) fn span_micros(span: Duration) -> i64 {
    span.as_micros().try_into().unwrap_or(i64::MAX)
}

pub(crate) mod as_micros {
    use super::{Deserialize, Duration, SystemTime};

    pub fn serialize<S: serde::Serializer>(time: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_i64(super::micros(*time))
    }

    pub fn deserialize<'a, D: serde::Deserializer<'a>>(from: D) -> Result<SystemTime, D::Error> {
        // Dates after the year 9999 cannot be printed.
        u64::deserialize(from)
            .map(|micros| SystemTime::UNIX_EPOCH + Duration::from_micros(micros.min(1 << 57)))
    }
}

mod as_id {
    use super::{CheckpointId, Deserialize};

    pub fn serialize<S: serde::Serializer>(id: &CheckpointId, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(id)
    }

    pub fn deserialize<'a, D: serde::Deserializer<'a>>(from: D) -> Result<CheckpointId, D::Error> {
        String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
    }
}

impl Durable {
    /// For a checkpoint that was sealed just now, and is about to be stored.
    pub fn now(checkpoint: &Checkpoint) -> Self {
        Self { id: checkpoint.id(), sealed_at: SystemTime::now() }
    }
}

impl CheckpointRecord {
    /// A checkpoint of that sandbox, with no name and no expiry.
    pub fn of_sandbox(sandbox: &SandboxRecord, checkpoint: Durable) -> Self {
        Self {
            checkpoint,
            project: sandbox.project.clone(),
            name: None,
            sandbox: sandbox.id.clone(),
            template: sandbox.template.clone(),
            shape: sandbox.shape,
            settings: sandbox.settings.inherited().into(),
            expires_ms: None,
        }
    }

    pub fn info(&self, durable: bool) -> CheckpointInfo {
        let Self { checkpoint, name, sandbox, template, shape, settings, expires_ms, project: _ } =
            self.clone();
        CheckpointInfo {
            id: checkpoint.id.to_string(),
            name,
            sandbox,
            template,
            shape,
            sealed_at: rfc3339(checkpoint.sealed_at),
            settings,
            expires_ms,
            in_bucket: false,
            durable,
        }
    }

    pub fn event(&self, kind: &str) -> EventInfo {
        let event =
            EventInfo::new(&self.project, kind, &self.checkpoint.id.to_string(), self.name.as_deref());
        event.describing(&self.template, &self.settings).with_source(&self.sandbox)
    }
}

impl SandboxRecord {
    /// When it will be removed for having been paused too long.
    pub fn expires_ms(&self) -> Option<u64> {
        let lifetime = &self.settings.lifetime;
        let is_retained = self.state == State::Paused && lifetime.deadline_ms.is_none();
        let seconds = lifetime.retention_seconds.filter(|_| is_retained)?;
        Some(self.retained_from_ms().saturating_add(seconds.saturating_mul(1000)))
    }

    /// When the retention of a paused sandbox began to count.
    pub fn retained_from_ms(&self) -> u64 {
        unix_ms(self.checkpoint.sealed_at).max(self.settings.lifetime.retention_from_ms.unwrap_or(0))
    }

    /// When its time-out or its retention ends.
    pub fn due_ms(&self) -> Option<u64> {
        self.settings.lifetime.deadline_ms.or_else(|| self.expires_ms())
    }

    /// It has the sandbox's reason, if that has one.
    pub fn event(&self, kind: &str) -> EventInfo {
        let event = EventInfo::new(&self.project, kind, self.id.as_str(), self.name.as_deref());
        let event = event.describing(&self.template, &self.settings);
        EventInfo { reason: self.reason.clone().or(event.reason), ..event }
    }

    /// What to call the sandbox in a message.
    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(self.id.as_str())
    }

    pub fn info(&self) -> SandboxInfo {
        let Durable { id, sealed_at } = self.checkpoint;
        SandboxInfo {
            id: self.id.clone(),
            name: self.name.clone(),
            state: self.state,
            reason: self.reason.clone().or_else(|| self.settings.lifetime.went_back.clone()),
            template: self.template.clone(),
            shape: self.shape,
            parent: self.parent.clone(),
            created_at: rfc3339(self.created_at),
            checkpoint: DurablePoint { id: id.to_string(), sealed_at: rfc3339(sealed_at) },
            settings: self.settings.clone(),
            expires_ms: self.expires_ms(),
            in_bucket: false,
            daemon: None,
            worker: None,
            usage: None,
            other_side: None,
        }
    }

    /// The same sandbox with other settings, unless those are refused.
    pub fn with_settings(&self, change: impl FnOnce(&mut Settings)) -> Result<Self> {
        let mut settings = Settings::clone(&self.settings);
        change(&mut settings);
        settings.check().map(|()| Self { settings: settings.into(), ..self.clone() })
    }

    /// Why a sandbox that is not running cannot be used.
    pub fn refusal(&self) -> Error {
        if self.state == State::Paused {
            let why = self.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            return conflict!("sandbox {} is paused{why}", self.label());
        }
        conflict!(
            "sandbox {label} is {state}: {reason}; `forkling resume {label}` takes it back to its state of \
             {time}, and `forkling resume --reboot {label}` boots its newest disk",
            label = self.label(),
            state = self.state.as_str(),
            reason = self.reason.as_deref().unwrap_or_default(),
            time = rfc3339(self.checkpoint.sealed_at),
        )
    }
}

/// A sandbox, a checkpoint, or a template's name and tag. Its text is part of the bucket's format.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Display)]
pub(crate) enum Key {
    #[display("sandboxes/{_0}")]
    Sandbox(String),
    #[display("checkpoints/{_0}")]
    Checkpoint(CheckpointId),
    #[display("templates/{_0}:{_1}")]
    Tag(String, String),
}

impl Key {
    pub fn parse(text: &str) -> Option<Self> {
        match text.split_once('/')? {
            ("sandboxes", id) => Some(Self::Sandbox(id.to_owned())),
            ("checkpoints", id) => id.parse().ok().map(Self::Checkpoint),
            ("templates", rest) => rest.split_once(':').map(|(name, tag)| Self::Tag(name.into(), tag.into())),
            _ => None,
        }
    }

    /// The key of the sandbox or checkpoint that has this id, if it has the form of one.
    pub fn of_id(id: &str) -> Option<Self> {
        if SandboxId::is_one(id) {
            Some(Self::Sandbox(id.to_owned()))
        } else {
            id.parse().ok().map(Self::Checkpoint)
        }
    }

    /// A tag has none.
    pub fn id(&self) -> Option<String> {
        match self {
            Self::Sandbox(id) => Some(id.clone()),
            Self::Checkpoint(id) => Some(id.to_string()),
            Self::Tag(..) => None,
        }
    }

    /// Whether it is about the sandbox or checkpoint with this id, or the template with this name.
    pub fn is_of(&self, subject: &str) -> bool {
        match self {
            Self::Sandbox(id) | Self::Tag(id, _) => id == subject,
            Self::Checkpoint(id) => subject.parse() == Ok(*id),
        }
    }

    /// A tag can be given again after its removal. An id never comes back.
    pub fn is_tag(&self) -> bool {
        matches!(self, Self::Tag(..))
    }
}
