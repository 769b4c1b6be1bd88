//! Makes room for more guests, or refuses them.

use std::time::Duration;

use super::Sandboxes;
use crate::runtime::Reservation;
use crate::storage::SandboxRecord;
use crate::team::{Admission, Demand};
use crate::{Project, Result};

/// What a guest takes to give its first answer, with some to spare.
const PER_START: u64 = 4 << 20;

impl Sandboxes {
    /// Refuses guests that would pass their project's quota. They count against it until the result is dropped.
    pub fn admit_guests(&self, project: &Project, wanted: Demand) -> Result<Admission<'_>> {
        self.team.admit(project, wanted, || self.running_of(project))
    }

    pub fn running_of(&self, project: &Project) -> Demand {
        let records = self.registry.running().into_iter().map(|(sandbox, _)| sandbox.record());
        records.filter(|record| record.project == *project).map(|record| (record.id, record.shape)).collect()
    }

    /// The same for sandboxes of one project.
    pub(super) fn admit_all(&self, records: &[SandboxRecord]) -> Result<Admission<'_>> {
        self.admit_guests(
            &records[0].project,
            records.iter().map(|record| (record.id.clone(), record.shape)).collect(),
        )
    }

    /// Refuses if `bytes` would eat into the host's reserve even without caches and idle sandboxes.
    pub fn reserve_memory(&self, bytes: u64) -> Result<Reservation> {
        loop {
            match self.runtime.memory.reserve(bytes) {
                Err(_) if self.storage.drop_a_cache_entry() || self.pause_the_idlest() => {}
                outcome => return outcome,
            }
        }
    }

    /// The same for `count` guests that are to start. They also need the disk to be paused.
    pub fn reserve_starts(&self, count: usize) -> Result<Reservation> {
        let bytes = count as u64 * PER_START;
        let reservation = self.reserve_memory(bytes)?;
        self.storage.budget.check_room(bytes)?;
        Ok(reservation)
    }

    /// Pauses the sandbox that has been idle longest, of those that have an idle time. Returns whether there was one.
    fn pause_the_idlest(&self) -> bool {
        let mut candidates = self.registry.running();
        candidates.retain(|(sandbox, _)| sandbox.record().settings.idle_ms.is_some());
        candidates.sort_by_cached_key(|(_, guest)| std::cmp::Reverse(guest.quiet_for()));
        candidates.iter().any(|(sandbox, _)| {
            // The caller may hold a sandbox's lock, so it waits for no other.
            let Some(Ok(mut guard)) = sandbox.lock_within(Duration::ZERO) else { return false };
            self.pause_if_idle(&mut guard, true).unwrap_or(false)
        })
    }
}
