//! The native API's bodies, where they are not the engine's own types.

use forkling_engine::sources::Digest;
use forkling_engine::{Error, ErrorKind, LogLine, Result, TemplateInfo};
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
