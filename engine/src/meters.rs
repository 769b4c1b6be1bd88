//! What each sandbox uses, and budgets of processor time.

use std::collections::HashMap;
use std::time::Duration;

use forkling_snapshot::PAGE_SIZE;
use serde::{Deserialize, Serialize};

use crate::catalog::Survives;
use crate::engine::Core;
use crate::guest::Guest;
use crate::sandbox::Status;
use crate::{Engine, Error, Result, SandboxId, State};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    pub id: SandboxId,
    pub name: Option<String>,
    pub state: State,
    /// The host's processor time that its guest and devices have used since it was made.
    pub cpu_seconds: f64,
    /// The RAM that it has mapped, shared pages included, and the part that is its alone.
    pub resident_bytes: u64,
    pub private_bytes: u64,
    /// The stored bytes that it needs, and the part that nothing else does.
    pub stored_bytes: u64,
    pub own_stored_bytes: u64,
    pub cpu_budget: Option<CpuBudget>,
}

/// Shared by a sandbox and all that descends from it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CpuBudget {
    pub limit_seconds: f64,
    pub spent_seconds: f64,
}

impl Engine {
    /// What each sandbox uses, oldest first.
    pub fn stats(&self) -> Result<Vec<Stats>> {
        let core = &self.0;
        let usage = core.usage()?.holders.into_iter();
        let stored: HashMap<_, _> =
            usage.map(|used| (used.holder.id, (used.total_bytes, used.own_bytes))).collect();
        let all = core.statuses();
        for Status { record, guest } in &all {
            guest.as_ref().inspect(|guest| core.charge(&record.id, guest));
        }
        let stats = |Status { record, guest }| {
            let memory = guest.and_then(|guest| guest.worker.memory_stats().ok());
            let [resident_bytes, private_bytes] = memory
                .map_or([0; 2], |memory| [memory.resident_pages, memory.private_pages])
                .map(|pages| pages * PAGE_SIZE as u64);
            let (id, lineage) = (record.id.as_str(), core.catalog.lineage());
            let (stored_bytes, own_stored_bytes) = stored.get(id).copied().unwrap_or_default();
            Stats {
                cpu_seconds: lineage.place(id).cpu.as_secs_f64(),
                cpu_budget: lineage.budget(id).map(|budget| CpuBudget {
                    limit_seconds: budget.limit.as_secs_f64(),
                    spent_seconds: budget.spent.as_secs_f64(),
                }),
                id: record.id,
                name: record.name,
                state: record.state,
                resident_bytes,
                private_bytes,
                stored_bytes,
                own_stored_bytes,
            }
        };
        Ok(all.into_iter().map(stats).collect())
    }

    /// Changes or lifts the budget that covers a sandbox or checkpoint. Where none does, this gives it one
    /// that counts from now on and covers all its descendants too. When that is spent, they pause.
    pub fn set_cpu_budget(&self, reference: &str, limit: Option<Duration>) -> Result<()> {
        let core = &self.0;
        let (id, all) = (core.find_either(reference)?.id(), core.statuses());
        for Status { record, guest } in &all {
            guest.as_ref().inspect(|guest| core.charge(&record.id, guest));
        }
        core.catalog.lineage().limit(&id, limit).map_err(|other| {
            Error::conflict(format!(
                "{other} descends from {reference} and has a CPU budget of its own; lift that first"
            ))
        })?;
        let sandboxes = core.sandboxes.read().all();
        sandboxes.iter().for_each(|sandbox| core.watch(sandbox));
        core.catalog.write(Survives::PowerCut, |_| Ok(()))
    }
}

impl Core {
    /// Books the processor time that the guest has used since this was last done.
    pub(crate) fn charge(&self, id: &SandboxId, guest: &Guest) {
        let mut charged = guest.charged.lock();
        let used = guest.worker.cpu_time();
        self.catalog
            .lineage()
            .charge(id.as_str(), used.saturating_sub(std::mem::replace(&mut *charged, used)));
    }

    /// Refuses to let anything run under a budget that is spent.
    pub(crate) fn check_budget(&self, id: &str) -> Result<()> {
        let Some(budget) = self.catalog.lineage().budget(id).filter(|budget| budget.is_spent()) else {
            return Ok(());
        };
        Err(Error::conflict(format!(
            "the CPU budget of {} that it shares with its forks is spent; raise it with `forkling set {id} --cpu-budget`",
            humantime::format_duration(budget.limit)
        )))
    }
}
