//! What each sandbox uses, and budgets of processor time.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use forkling_snapshot::PAGE_SIZE;

use super::{Guest, Sandboxes, Status};
use crate::storage::{Key, Survives};
use crate::{CpuBudget, Project, Result, SandboxId, Stats};

impl Sandboxes {
    /// Books the processor time and the memory that the guest has used since this was last done.
    pub fn charge(&self, id: &SandboxId, guest: &Guest) {
        let mut charged = guest.charged.lock();
        let now = (guest.worker().cpu_time(), Instant::now());
        let (before, since) = std::mem::replace(&mut *charged, now);
        let cpu = now.0.saturating_sub(before);
        self.storage.catalog.lineage().charge(id.as_str(), cpu);
        let (project, settings) = &guest.account;
        self.team.ledger.charge(
            project,
            &settings.metadata,
            cpu,
            guest.worker().spec().memory(),
            now.1 - since,
        );
    }

    /// Books all that has been used so far, and writes it to the catalog.
    pub fn save_usage(&self) -> Result<()> {
        self.charge_all();
        self.team.save_usage()
    }

    fn charge_all(&self) {
        for (sandbox, guest) in self.registry.running() {
            self.charge(&sandbox.record().id, &guest);
        }
    }

    /// Refuses to let anything run under a budget that is spent.
    pub fn check_budget(&self, id: &str) -> Result<()> {
        let Some(budget) = self.storage.catalog.lineage().budget(id).filter(|budget| budget.is_spent())
        else {
            return Ok(());
        };
        Err(conflict!(
            "the CPU budget of {} that it shares with its forks is spent; raise it with `forkling set {id} --cpu-budget`",
            humantime::format_duration(budget.limit)
        ))
    }

    /// Sets or lifts the budget that covers the sandbox or checkpoint `id`, which the user called `reference`.
    pub fn set_cpu_budget(&self, id: &str, reference: &str, limit: Option<Duration>) -> Result<()> {
        self.charge_all();
        let mut covered = self.storage.catalog.lineage().covered_with(id);
        self.storage.catalog.lineage().limit(id, limit).map_err(|other| {
            conflict!("{other} descends from {reference} and has a CPU budget of its own; lift that first")
        })?;
        for (sandbox, _) in self.registry.running() {
            self.notify(&sandbox);
        }
        if let Some(cluster) = &self.ownership.cluster {
            covered.extend(self.storage.catalog.lineage().covered_with(id));
            cluster.records.note_changes(covered.iter().filter_map(|id| Key::of_id(id)));
        }
        self.storage.catalog.save_lineage(Survives::PowerCut)
    }

    /// Oldest first.
    pub fn stats(&self, project: &Project) -> Result<Vec<Stats>> {
        let holders = self.storage.usage(project)?.holders;
        let stored: HashMap<_, _> = holders.iter().map(|usage| (usage.holder.id.as_str(), usage)).collect();
        self.charge_all();
        let stats_of = |Status { record, guest }| {
            let memory = guest.and_then(|guest| guest.worker().memory().stats().ok());
            let stored = stored.get(record.id.as_str());
            let lineage = self.storage.catalog.lineage();
            Stats {
                cpu_seconds: lineage.place(record.id.as_str()).cpu.as_secs_f64(),
                cpu_budget: lineage.budget(record.id.as_str()).map(|budget| CpuBudget {
                    limit_seconds: budget.limit.as_secs_f64(),
                    spent_seconds: budget.spent.as_secs_f64(),
                }),
                resident_bytes: memory.as_ref().map_or(0, |memory| memory.resident_pages * PAGE_SIZE as u64),
                private_bytes: memory.as_ref().map_or(0, |memory| memory.private_pages * PAGE_SIZE as u64),
                stored_bytes: stored.map_or(0, |usage| usage.total_bytes),
                own_stored_bytes: stored.map_or(0, |usage| usage.own_bytes),
                id: record.id,
                name: record.name,
                state: record.state,
            }
        };
        Ok(self
            .registry
            .statuses()
            .into_iter()
            .filter(|status| status.record.project == *project)
            .map(stats_of)
            .collect())
    }
}
