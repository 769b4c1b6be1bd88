//! The log of what happened, who did it, and webhooks.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use utoipa::{IntoParams, ToSchema};

use crate::util::{random_uuid, rfc3339};
use crate::{Project, SandboxId, Settings};

/// Larger labels are left out of events, so that the log's size has a bound.
const MAX_LABELS: usize = 8 << 10;

/// One thing that happened.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct EventInfo {
    /// Counts its project's events, from 1.
    pub sequence: u64,
    /// A UUID.
    pub id: String,
    /// RFC 3339, in UTC.
    pub time: String,
    /// Whose it is.
    pub project: Project,
    /// Such as `sandbox.paused`.
    pub kind: String,
    /// The id of what it happened to.
    pub subject: String,
    /// The name of that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The name of the key that asked for it. Without one, the daemon did it by itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
    /// Why. This may quote a guest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// What a fork or a checkpoint was made from, or where a rollback went.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// A sandbox's or a checkpoint's template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    /// Its labels, unless they take over 8 KiB.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
}

/// Who or what the work of this thread is for. Events take their actor from it.
#[derive(Clone, Default)]
pub(crate) struct Cause {
    actor: Option<Arc<str>>,
    reason: Option<&'static str>,
}

thread_local!(static CAUSE: RefCell<Cause> = RefCell::default());

/// Puts the earlier cause back.
#[must_use]
pub(crate) struct CauseGuard(Cause);

impl Cause {
    pub const TIME_OUT: &str = "its time was up";
    pub const HAND_OVER: &str = "it passed from one daemon to another";
    /// In a fleet, that daemon has logged the event.
    pub const ELSEWHERE: &str = "another daemon has taken or removed it";

    pub fn actor(name: &Arc<str>) -> CauseGuard {
        CauseGuard(CAUSE.replace(Self { actor: Some(name.clone()), reason: None }))
    }

    pub fn daemon(reason: Option<&'static str>) -> CauseGuard {
        CauseGuard(CAUSE.replace(Self { actor: None, reason }))
    }
}

impl Drop for CauseGuard {
    fn drop(&mut self) {
        CAUSE.set(std::mem::take(&mut self.0));
    }
}

impl EventInfo {
    /// For something that happens now, on this thread.
    pub(crate) fn new(project: &Project, kind: &str, subject: &str, name: Option<&str>) -> Self {
        let Cause { actor, reason } = CAUSE.with_borrow(Cause::clone);
        Self {
            id: random_uuid(),
            time: rfc3339(SystemTime::now()),
            project: project.clone(),
            kind: kind.to_owned(),
            subject: subject.to_owned(),
            name: name.map(str::to_owned),
            actor: actor.as_deref().map(str::to_owned),
            reason: reason.map(str::to_owned),
            ..Self::default()
        }
    }

    pub(crate) fn describing(self, template: &str, Settings { metadata, .. }: &Settings) -> Self {
        let fits =
            metadata.iter().map(|(name, value)| name.len() + value.len() + 6).sum::<usize>() <= MAX_LABELS;
        let metadata = if fits { metadata.clone() } else { BTreeMap::new() };
        Self { template: Some(template.to_owned()), metadata, ..self }
    }

    pub(crate) fn because(self, reason: impl ToString) -> Self {
        Self { reason: Some(reason.to_string()), ..self }
    }

    pub(crate) fn with_source(self, source: impl ToString) -> Self {
        Self { source: Some(source.to_string()), ..self }
    }

    pub(crate) fn of_network(project: &Project, kind: &str, sandbox: &SandboxId, line: &str) -> Self {
        Self::new(project, kind, sandbox.as_str(), None).because(line)
    }

    pub(crate) fn is_of_network(&self) -> bool {
        self.kind.starts_with("network.")
    }
}

/// Which events to give. They come oldest first.
#[derive(Clone, Debug, Serialize, Deserialize, IntoParams, SmartDefault)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct EventOptions {
    /// The first ones after this `sequence`. By default the latest ones.
    pub after: Option<u64>,
    /// At most this many: by default 100, and at most 1,000.
    #[default(100)]
    pub limit: usize,
    /// Only those about this id or name, or made from this id.
    pub subject: Option<String>,
    /// Gives the log of connections instead, which is counted apart.
    pub network: bool,
    /// If there are none, waits this long for one. At most a minute.
    pub wait_ms: u64,
}

/// A webhook, or a change to one. What is left out is the default, or stays as it is.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema, derive_more::Debug)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[non_exhaustive]
pub struct WebhookOptions {
    /// The caller's own word for it.
    pub name: Option<String>,
    /// Where events are posted.
    pub url: Option<String>,
    /// E2B's types, such as `sandbox.lifecycle.created`. By default all.
    pub events: Option<Vec<String>>,
    /// While it is off, events pass it by.
    pub enabled: Option<bool>,
    /// By default a random one.
    #[debug(skip)]
    pub signature_secret: Option<String>,
}

/// Describes a webhook, in E2B's words.
#[derive(Clone, Serialize, Deserialize, ToSchema, derive_more::Debug)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct WebhookInfo {
    /// A UUID.
    pub id: String,
    /// A UUID that stands for its project.
    pub team_id: String,
    /// The caller's own word for it.
    pub name: String,
    /// Where events are posted.
    pub url: String,
    /// The types that it gets.
    pub events: Vec<String>,
    /// Whether it gets any.
    pub enabled: bool,
    /// RFC 3339, in UTC.
    pub created_at: String,
    /// Why its last delivery failed, until one succeeds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    /// Only in the answer that made a random one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[debug(skip)]
    pub signature_secret: Option<String>,
}
