//! What the daemons of a fleet ask one another. Two releases meet in a rolling upgrade, so these only ever gain fields.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::storage::CheckpointRecord;
use crate::{ForkOptions, Project};

/// Each says what its answer is, unless that is nothing.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Question {
    /// Whether it has what the bucket does not know yet. With `publish`, it first puts that there.
    Find { project: Option<Project>, id: String, publish: bool },
    /// Publishes what callers have been told of. The answer is the `Batch` that the feed still lacks.
    News { project: Option<Project> },
    /// Appends the project's events to the shared log.
    ShipEvents { project: Project },
    /// Writes the usage so far to the bucket.
    SaveUsage,
    /// Reads the shared documents, of which one has changed.
    ReadDocuments,
    /// The project's guests there, as `Guests`.
    Guests { project: Project },
    /// Counts a request against the project's rate.
    CountRequest { project: Project },
    /// The id and the `SandboxUsage` of each sandbox that it runs, or ran last.
    Usage { project: Project },
    /// The `Stats` of the same.
    Stats { project: Project },
    /// Fails unless it could start the sandbox or checkpoint with this id now.
    CanStart { id: String },
    /// A [`Seed`] of a sandbox that it runs.
    Seed { project: Project, id: String },
    /// Starts forks, and answers with their `SandboxInfo`s.
    Fork { actor: String, seed: Box<Seed>, options: Box<ForkOptions> },
    /// Starts the time-out of such a fork, and answers with its `SandboxInfo`.
    StartClock { project: Project, id: String, timeout: Duration },
    /// Starts a sandbox that a draining daemon has paused, or whose daemon was lost.
    TakeOver { id: String },
    /// Removes a sandbox that it runs, or a checkpoint whose layers it has.
    Remove { actor: String, project: Project, id: String },
}

/// A state in the bucket that has no record of its own. The grace time keeps it until its forks have theirs.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Seed {
    pub record: CheckpointRecord,
    pub manifest: String,
    /// Where its forks go in the tree, nearest first.
    pub ancestors: Vec<String>,
    /// The id of the sandbox or checkpoint whose state it is.
    pub source: String,
}
