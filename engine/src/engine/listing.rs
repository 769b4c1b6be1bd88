//! Listings of sandboxes, with filters and orders.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Engine;
use crate::cluster::Question;
use crate::model::has_label;
use crate::sandbox::Status;
use crate::util::rfc3339;
use crate::{Result, SandboxId, SandboxInfo, SandboxUsage, State};

/// Which sandboxes to list, and how.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ListOptions {
    /// Each is `NAME=VALUE`, or `NAME` for any value. A sandbox must have them all.
    pub labels: Vec<String>,
    /// Any of these. With none, any state.
    pub states: Vec<State>,
    /// `NAME` for any of its tags, or `NAME:TAG`.
    pub template: Option<String>,
    /// The order.
    pub sort: SortKey,
    /// Turns the order round.
    pub reverse: bool,
    /// Only so many, from the start of that order.
    pub limit: Option<usize>,
    /// Fills in [`SandboxInfo::usage`]. An order that needs it does so too.
    pub usage: bool,
}

/// The orders of a listing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SortKey {
    /// Oldest first.
    #[default]
    Created,
    /// By name, with those that have none last.
    Name,
    /// Running ones first.
    State,
    /// By template.
    Template,
    /// Most resident memory first.
    Memory,
    /// Most stored bytes first.
    Stored,
    /// Most recently used first.
    Active,
}

impl ListOptions {
    fn selects(&self, SandboxInfo { state, template, settings, .. }: &SandboxInfo) -> bool {
        let is_from = |wanted: &String| {
            let wanted = crate::sandbox::untagged(wanted);
            template == wanted || template.split(':').next() == Some(wanted)
        };
        (self.states.is_empty() || self.states.contains(state))
            && self.template.iter().all(is_from)
            && self.labels.iter().all(|label| has_label(&settings.metadata, label))
    }
}

impl Engine {
    /// Every sandbox, oldest first.
    pub fn list(&self) -> Vec<SandboxInfo> {
        let mut all =
            Vec::from_iter(self.statuses().iter().map(|status| self.with_owner(status.record.info())));
        let mut heard = self.replicator.heard_sandboxes(&self.project);
        if !heard.is_empty() {
            // One that is just being taken in is both.
            let here: HashSet<_> = all.iter().map(|info| &info.id).collect();
            heard.retain(|info| !here.contains(&info.id));
            all.extend(heard);
            all.sort_by(|a, b| a.created_at.cmp(&b.created_at));
        }
        // One that is on its way to another daemon runs, as far as its user can tell.
        for info in all.iter_mut().filter(|info| info.settings.lifetime.handed_over) {
            if let Some(giver) = self.giver_of(info.id.as_str()) {
                (info.state, info.daemon) = (State::Running, Some(giver));
            }
        }
        all
    }

    /// What each sandbox in the catalog takes up on this daemon.
    pub(super) fn usages_here(&self) -> Result<Vec<(SandboxId, SandboxUsage)>> {
        let holders = self.storage.usage(&self.project)?.holders;
        let stored: HashMap<_, _> = holders.iter().map(|it| (it.holder.id.as_str(), it.own_bytes)).collect();
        let usage = |Status { record, guest }| {
            let usage = SandboxUsage {
                resident_bytes: guest.as_ref().map_or(0, |guest| guest.worker().memory().resident_bytes()),
                stored_bytes: stored.get(record.id.as_str()).copied().unwrap_or(0),
                active_at: rfc3339(
                    guest.map_or(record.checkpoint.sealed_at.max(record.created_at), |it| it.active_at()),
                ),
            };
            (record.id, usage)
        };
        Ok(self.statuses().into_iter().map(usage).collect())
    }

    fn statuses(&self) -> Vec<Status> {
        let mut all = self.sandboxes.registry.statuses();
        all.retain(|status| status.record.project == self.project);
        all
    }

    /// [`Self::list`], with options.
    pub fn list_with(&self, options: &ListOptions) -> Result<Vec<SandboxInfo>> {
        let needs_usage =
            options.usage || matches!(options.sort, SortKey::Memory | SortKey::Stored | SortKey::Active);
        let mut all = self.list();
        all.retain(|info| options.selects(info));
        if needs_usage {
            let elsewhere = self.ask_peers(&Question::Usage { project: self.project.clone() });
            let mut usages: HashMap<_, _> = self.usages_here()?.into_iter().chain(elsewhere).collect();
            for info in &mut all {
                let active_at = info.checkpoint.sealed_at.as_str().max(&info.created_at).to_owned();
                let unmeasured = SandboxUsage { resident_bytes: 0, stored_bytes: 0, active_at };
                info.usage = Some(usages.remove(&info.id).unwrap_or(unmeasured));
            }
        }
        all.sort_by(|a, b| {
            let by_usage = |order: fn(&SandboxUsage, &SandboxUsage) -> _| {
                a.usage.as_ref().zip(b.usage.as_ref()).map_or(std::cmp::Ordering::Equal, |(a, b)| order(b, a))
            };
            match options.sort {
                SortKey::Created => a.created_at.cmp(&b.created_at),
                SortKey::Name => (a.name.is_none(), &a.name).cmp(&(b.name.is_none(), &b.name)),
                SortKey::State => (a.state as u8).cmp(&(b.state as u8)),
                SortKey::Template => a.template.cmp(&b.template),
                SortKey::Memory => by_usage(|a, b| a.resident_bytes.cmp(&b.resident_bytes)),
                SortKey::Stored => by_usage(|a, b| a.stored_bytes.cmp(&b.stored_bytes)),
                SortKey::Active => by_usage(|a, b| a.active_at.cmp(&b.active_at)),
            }
        });
        if options.reverse {
            all.reverse();
        }
        all.truncate(options.limit.unwrap_or(usize::MAX));
        Ok(all)
    }
}
