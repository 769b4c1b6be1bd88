//! What the engine says about a sandbox, a checkpoint or a template.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{SandboxId, Settings, Shape};

/// Where a sandbox is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// It has a worker process.
    Running,
    /// It is whole on disk.
    Paused,
    /// The guest powered off or panicked.
    Exited,
    /// Its worker or daemon died.
    Interrupted,
}

impl State {
    pub(crate) const ALL: [Self; 4] = [Self::Running, Self::Paused, Self::Exited, Self::Interrupted];

    /// Its name in listings and in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Exited => "exited",
            Self::Interrupted => "interrupted",
        }
    }
}

/// Describes a sandbox.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// Its id.
    pub id: SandboxId,
    /// The name that it was given.
    pub name: Option<String>,
    /// Where it is in its life.
    pub state: State,
    /// Why it exited, was interrupted, or paused by itself. This may quote the guest.
    pub reason: Option<String>,
    /// The template that it comes from.
    pub template: String,
    /// Its processors, memory and disk.
    pub shape: Shape,
    /// The sandbox it was forked from, which may be gone.
    pub parent: Option<SandboxId>,
    /// RFC 3339, in UTC.
    pub created_at: String,
    /// Its last durable state: where a paused sandbox is, and what an interrupted one goes back to.
    pub checkpoint: DurablePoint,
    /// Whether the store's bucket has that checkpoint too.
    #[serde(default)]
    pub in_bucket: bool,
    /// The other daemon on the bucket that is running it.
    #[serde(default)]
    pub daemon: Option<String>,
    /// What its user has set.
    pub settings: Arc<Settings>,
    /// When its retention ends, in milliseconds since 1970.
    pub expires_ms: Option<u64>,
    /// Only from [`Engine::inspect`](crate::Engine::inspect), and only while it runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worker: Option<WorkerInfo>,
    /// Only from a listing that asks for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<SandboxUsage>,
    /// Only from a resume that had to choose between a newer disk and the memory: the checkpoint that keeps the other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub other_side: Option<Box<CheckpointInfo>>,
}

/// What a sandbox takes up, and when it was last used.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct SandboxUsage {
    /// The RAM that it has mapped, shared pages included.
    pub resident_bytes: u64,
    /// The stored bytes that nothing else needs.
    pub stored_bytes: u64,
    /// Its last request if it runs, and else when it stopped. RFC 3339, in UTC.
    pub active_at: String,
}

/// A state that is on disk.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct DurablePoint {
    /// The checkpoint's id.
    pub id: String,
    /// RFC 3339, in UTC.
    pub sealed_at: String,
}

/// Describes a checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct CheckpointInfo {
    /// Its id.
    pub id: String,
    /// The name that it was given.
    pub name: Option<String>,
    /// The sandbox it was taken of, which may be gone.
    pub sandbox: SandboxId,
    /// The template that it comes from.
    pub template: String,
    /// Its processors, memory and disk.
    pub shape: Shape,
    /// RFC 3339, in UTC.
    pub sealed_at: String,
    /// Whether it would survive a power cut.
    pub durable: bool,
    /// Whether the store's bucket has it too.
    #[serde(default)]
    pub in_bucket: bool,
    /// What its forks inherit.
    pub settings: Arc<Settings>,
    /// When it will be removed, in milliseconds since 1970.
    pub expires_ms: Option<u64>,
}

impl CheckpointInfo {
    /// `durable` or `sealed`.
    pub fn state(&self) -> &'static str {
        if self.durable { "durable" } else { "sealed" }
    }
}

/// Counts are of 4 KiB pages of memory, since the sandbox last started.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct WorkerInfo {
    /// On the emulated host, a process inside it.
    pub pid: i32,
    /// Whether pages arrive when first touched, rather than before the guest starts.
    pub lazy: bool,
    /// Page faults that the daemon answered.
    pub faults: u64,
    /// Pages read from the store for this sandbox.
    pub fetched_pages: u64,
    /// The pages of its latest checkpoint that are not zeros.
    pub stored_pages: u64,
    /// Pages that it shares with no other sandbox.
    pub private_pages: u64,
    /// Why its guest is waiting for a page, while the store fails.
    #[serde(default)]
    pub waiting: Option<String>,
}

/// One build of a template.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct TemplateInfo {
    /// The template's name.
    pub name: String,
    /// A UUID, which also serves as a tag.
    pub build: String,
    /// The tags that lead to this build.
    pub tags: Vec<TagInfo>,
    /// The shape that starts at once.
    pub shape: Shape,
    /// RFC 3339, in UTC.
    pub built_at: String,
    /// A program and its arguments, or empty.
    pub start_command: Vec<String>,
    /// The command that had to succeed before it was sealed.
    pub ready_command: Vec<String>,
}

/// A tag of a template.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct TagInfo {
    /// The part after the colon.
    pub name: String,
    /// RFC 3339, in UTC.
    pub assigned_at: String,
}
