//! What `df`, `gc`, `verify`, `stats`, `status` and `tree` report.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Project, SandboxId, State};

/// Something that keeps a checkpoint in the store.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Holder {
    /// What it is.
    pub kind: HolderKind,
    /// For a template, its name and shape.
    pub id: String,
    /// The name that it was given.
    pub name: Option<String>,
}

/// The types of [`Holder`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HolderKind {
    /// A sandbox.
    Sandbox,
    /// A checkpoint that a user took.
    Checkpoint,
    /// One shape of a template, which can be booted again.
    Template,
    /// One build of a user's template.
    BuiltTemplate,
    /// The steps of earlier builds.
    BuildCache,
}

impl HolderKind {
    /// Its name in listings and in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Sandbox => "sandbox",
            Self::Checkpoint => "checkpoint",
            Self::Template => "template",
            Self::BuiltTemplate => "built_template",
            Self::BuildCache => "build_cache",
        }
    }
}

/// The disk and the memory that a home uses.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Usage {
    /// All files in the store.
    pub stored_bytes: u64,
    /// What the store's file system has left.
    pub available_bytes: u64,
    /// Layers in RAM.
    pub resident_bytes: u64,
    /// The memory that the host has left.
    pub available_memory_bytes: u64,
    /// The share of each sandbox, checkpoint and template.
    pub holders: Vec<HolderUsage>,
}

/// One holder's share of the store.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct HolderUsage {
    /// Whose it is.
    #[serde(flatten)]
    pub holder: Holder,
    /// The stored bytes that nothing else needs.
    pub own_bytes: u64,
    /// All the stored bytes that it needs.
    pub total_bytes: u64,
}

/// What a garbage collection achieved.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Collection {
    /// The bytes deleted from the store.
    pub freed_bytes: u64,
    /// The bytes left there.
    pub stored_bytes: u64,
    /// The bytes deleted from the bucket.
    #[serde(default)]
    pub freed_in_bucket_bytes: u64,
}

/// The outcome of reading all that is stored.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Verification {
    /// How many checkpoints were read.
    pub checkpoints: usize,
    /// How many layers were read.
    pub layers: usize,
    /// Empty if all is sound.
    pub damaged: Vec<Damage>,
}

/// Something that needs a damaged file.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Damage {
    /// What is affected.
    #[serde(flatten)]
    pub holder: Holder,
    /// Whose that is.
    #[serde(default)]
    pub project: Project,
    /// Each names a file and what is wrong with it.
    pub problems: Vec<String>,
}

/// What one sandbox uses.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Stats {
    /// Its id.
    pub id: SandboxId,
    /// The name that it was given.
    pub name: Option<String>,
    /// Where it is in its life.
    pub state: State,
    /// The host's processor time that its guest and devices have used since it was made.
    pub cpu_seconds: f64,
    /// The RAM that it has mapped, shared pages included, and the part that is its alone.
    pub resident_bytes: u64,
    /// The part of `resident_bytes` that is its alone.
    pub private_bytes: u64,
    /// The stored bytes that it needs, and the part that nothing else does.
    pub stored_bytes: u64,
    /// The part of `stored_bytes` that nothing else needs.
    pub own_stored_bytes: u64,
    /// Its budget, if it has one.
    pub cpu_budget: Option<CpuBudget>,
}

/// Shared by a sandbox and all that descends from it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct CpuBudget {
    /// The processor time allowed.
    pub limit_seconds: f64,
    /// The processor time used.
    pub spent_seconds: f64,
}

/// The memory that is held only to make starts quick.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Caches {
    /// Paused sandboxes whose stopped workers are kept.
    pub kept_workers: usize,
    /// Workers that are mapped ahead for a template, checkpoint or sandbox in use.
    pub standbys: usize,
    /// About what those two take up, and the most that they may.
    pub warm_bytes: u64,
    /// The limit on `warm_bytes`.
    pub warm_limit_bytes: u64,
    /// Layers in RAM. Those that running sandboxes map are among them.
    pub layer_bytes: u64,
}

/// A sandbox or a checkpoint. A sandbox stays where it was made, and its checkpoints and forks descend from its head.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct TreeNode {
    /// Its id.
    pub id: String,
    /// Whether it is a sandbox or a checkpoint.
    pub kind: HolderKind,
    /// The name that it was given.
    pub name: Option<String>,
    /// A sandbox's state, or `sealed` or `durable`.
    pub state: String,
    /// Its nearest ancestor that still exists.
    pub origin: Option<String>,
    /// For a sandbox, the checkpoint that it last took or was rolled back to.
    pub head: Option<String>,
    /// RFC 3339, in UTC.
    pub created_at: String,
    /// Its labels.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// Its score.
    #[serde(default)]
    pub score: Option<f64>,
    /// The stored bytes that it was the first to need.
    pub added_bytes: u64,
    /// The stored bytes that nothing else needs.
    pub own_bytes: u64,
}

impl Stats {
    /// For a sandbox of which no daemon within reach has more than its record.
    pub(crate) fn unmeasured(id: SandboxId, name: Option<String>, state: State) -> Self {
        let [resident_bytes, private_bytes, stored_bytes, own_stored_bytes] = [0; 4];
        let (cpu_seconds, cpu_budget) = (0.0, None);
        Self {
            id,
            name,
            state,
            cpu_seconds,
            cpu_budget,
            resident_bytes,
            private_bytes,
            stored_bytes,
            own_stored_bytes,
        }
    }
}
