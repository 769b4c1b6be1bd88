//! Removal: end the guest and forget the sandbox.

use std::sync::Arc;
use std::time::Duration;

use super::{Sandbox, SandboxGuard, Sandboxes, Status};
use crate::Result;
use crate::runtime::end_all;
use crate::storage::{Change, SandboxRecord};

/// How long a removal lets the operations ahead of it run.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

impl Sandboxes {
    pub fn remove(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        loop {
            match sandbox.lock_within(LOCK_TIMEOUT) {
                Some(guard) => return self.remove_locked(&mut guard?),
                None => sandbox.kill_latest_vm(),
            }
        }
    }

    pub fn remove_locked(&self, guard: &mut SandboxGuard<'_>) -> Result<()> {
        let _owned = self.ownership.acquire(&guard.record().id, None)?;
        self.remove_here(guard)
    }

    /// Leaves the bucket alone.
    pub fn remove_here(&self, guard: &mut SandboxGuard<'_>) -> Result<()> {
        let Status { record, guest } = guard.status();
        let event = SandboxRecord { reason: None, ..record.clone() }.event("sandbox.removed");
        self.storage
            .catalog
            .write_freeing(|change| change.remove_sandbox(&record.id).and(change.log(&event)))?;
        guard.mark_removed();
        // Before its streams break, so that whoever asks why learns that it is gone.
        self.registry.remove_sandbox(&record);
        if let Some(guest) = guest {
            // A sandbox that gives one answer and goes is never quiet, and a hint is no reason to fail.
            let _ = guest.worker().memory().learn();
            guest.worker().kill_unless_ended();
            self.charge(&record.id, &guest);
        }
        self.runtime.workers.drop_kept(&record.id);
        self.storage.catalog.lineage().remove(record.id.as_str());
        self.deleted_files(&record.project, &record.settings).forget(record.id.as_str());
        self.storage.gc.request();
        Ok(())
    }

    /// Takes a sandbox that does not run out of the catalog, together with `edit`. It lives on in the bucket.
    pub fn forget(
        &self,
        guard: &mut SandboxGuard<'_>,
        edit: impl Fn(&mut Change<'_>) -> Result<()>,
    ) -> Result<()> {
        let record = guard.record();
        self.storage
            .catalog
            .write_freeing(|change| change.remove_sandbox(&record.id).and_then(|()| edit(change)))?;
        guard.mark_removed();
        self.registry.remove_sandbox(&record);
        self.runtime.workers.drop_kept(&record.id);
        self.storage.gc.request();
        Ok(())
    }

    /// Ends every guest, and leaves the catalog as a crash would. No operation touches the catalog afterwards.
    pub fn abandon_all(&self) {
        let sandboxes = self.registry.take_sandboxes();
        let guests: Vec<_> = sandboxes.iter().filter_map(|sandbox| sandbox.guest()).collect();
        for mut guard in sandboxes.iter().filter_map(|sandbox| sandbox.lock().ok()) {
            guard.mark_removed();
        }
        end_all(guests.iter().map(|guest| &*guest.vm.worker));
    }
}
