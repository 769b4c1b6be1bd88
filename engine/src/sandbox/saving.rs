//! Seals a sandbox that is to stay as it is, and makes such a seal the state that it falls back to.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use forkling_snapshot::Checkpoint;

use super::state::{self, Event};
use super::{
    Guest, Named, PendingSeal, Sandbox, SandboxGuard, Sandboxes, Sealed, Stage, Status, UserCheckpoint,
};
use crate::runtime::SealTarget;
use crate::storage::{CheckpointRecord, Durable, Survives};
use crate::{Error, Result, SandboxId, State};

impl Sandboxes {
    /// The present state of a running or paused sandbox, as a checkpoint with a new id. A running one stands still only
    /// as it does for a fork. `owner` is whose identity the memory of a running one is to count as.
    pub fn seal(&self, guard: &SandboxGuard<'_>, owner: Option<&SandboxId>) -> Result<Sealed> {
        let Status { record, guest } = guard.status();
        let store = &self.storage.store;
        if let Some(guest) = guest {
            let target = SealTarget::anywhere(guest.worker(), &self.runtime.memory);
            return guest.seal_and_run_on(&self.runtime, &self.storage, target, owner);
        }
        ensure!(record.state == State::Paused, record.refusal());
        let Checkpoint { memory, disk, state, .. } = &*store.load(record.checkpoint.id)?;
        Ok(Sealed { checkpoint: store.checkpoint(memory.clone(), disk.clone(), state.clone()), mark: None })
    }

    /// The state that a sandbox or checkpoint has now, to be read.
    pub fn present_state(&self, source: &Named) -> Result<(Arc<Checkpoint>, CheckpointRecord)> {
        let sandbox = match source {
            Named::Sandbox(sandbox) => sandbox,
            Named::Checkpoint(checkpoint) => {
                return Ok((self.load(checkpoint)?, CheckpointRecord::clone(&checkpoint.record())));
            }
        };
        let guard = self.lock(sandbox)?;
        let record = guard.record();
        if record.state == State::Paused {
            let checkpoint = self.storage.store.load(record.checkpoint.id)?;
            return Ok((checkpoint, CheckpointRecord::of_sandbox(&record, record.checkpoint)));
        }
        let Sealed { checkpoint, .. } = self.seal(&guard, Some(&record.id))?;
        let described = CheckpointRecord::of_sandbox(&record, Durable::now(&checkpoint));
        Ok((checkpoint, described))
    }

    /// A user's checkpoint, once it is durable.
    pub fn load(&self, checkpoint: &UserCheckpoint) -> Result<Arc<Checkpoint>> {
        self.while_durable(checkpoint, || Ok(self.storage.store.load(checkpoint.record().checkpoint.id)?))
    }

    /// Makes the checkpoint durable now if it is not yet, and keeps it from being removed during `work`.
    pub fn while_durable<T>(
        &self,
        checkpoint: &UserCheckpoint,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut stage = checkpoint.stage.lock();
        match &*stage {
            Stage::Removed => {
                return Err(Error::not_found(format!("checkpoint {} was removed", checkpoint.label())));
            }
            Stage::Durable => {}
            Stage::Sealed(pending) => {
                self.make_durable(pending, checkpoint.record().checkpoint, Some(&checkpoint.record()))?;
                self.storage.hot.used(&pending.sealed.checkpoint);
                *stage = Stage::Durable;
                checkpoint.is_durable.store(true, Ordering::Relaxed);
            }
        }
        work()
    }

    /// Saves a recovery point, and returns it. Gives nothing if the guest has ended, or `is_due` now says no.
    pub fn save_recovery_point(
        &self,
        sandbox: &Arc<Sandbox>,
        guest: &Arc<Guest>,
        is_due: impl Fn() -> bool,
    ) -> Result<Option<Arc<Checkpoint>>> {
        let Some(mut pending) = self.seal_for_recovery(sandbox, guest, is_due)? else { return Ok(None) };
        // A quiet guest may not be sealed again for long, so it turns to its compacted layers now.
        if guest.compact(&self.storage) {
            let is_quiet = || !guest.progress.lock().has_changed();
            pending = self.seal_for_recovery(sandbox, guest, is_quiet)?.unwrap_or(pending);
        }
        self.make_durable(&pending, Durable::now(&pending.sealed.checkpoint), None)?;
        Ok(Some(pending.sealed.checkpoint))
    }

    fn seal_for_recovery(
        &self,
        sandbox: &Arc<Sandbox>,
        guest: &Arc<Guest>,
        is_wanted: impl Fn() -> bool,
    ) -> Result<Option<PendingSeal>> {
        let Ok(mut guard) = self.lock(sandbox) else { return Ok(None) };
        // A request may have come while it waited for the lock.
        if self.gate.check_open().is_err() || !sandbox.runs(guest) || !is_wanted() {
            return Ok(None);
        }
        let _operation = tracing::debug_span!("recovery point");
        let sealed = self.seal(&guard, Some(&guard.record().id))?;
        guest.progress.lock().note_save(Instant::now(), guest.worker().cpu_time());
        Ok(Some(PendingSeal {
            sealed,
            sandbox: Arc::downgrade(sandbox),
            number: guard.count_seal(),
            event: None,
        }))
    }

    /// Stores a seal, and lists it as `listed` if a user asked for it. It also becomes what its sandbox falls back to,
    /// unless that has moved past it.
    fn make_durable(
        &self,
        pending: &PendingSeal,
        durable: Durable,
        listed: Option<&CheckpointRecord>,
    ) -> Result<()> {
        let PendingSeal { sealed: Sealed { checkpoint, mark }, sandbox, number, event } = pending;
        let storage = &self.storage;
        storage.gc.request();
        storage.persist(checkpoint)?;

        let sandbox = sandbox.upgrade();
        let guard = sandbox.as_ref().and_then(|sandbox| self.lock(sandbox).ok());
        let guard = guard.filter(|guard| !guard.has_passed(*number));
        let moved = match &guard {
            Some(guard) => Some(state::after(&guard.record(), Event::Saved(durable))?),
            None if listed.is_none() => return Ok(()),
            None => None,
        };
        let commit = |has_all_flushes| {
            storage.catalog.write(Survives::PowerCut, |change| {
                change.add_checkpoint(checkpoint, durable.sealed_at)?;
                if let Some(listed) = listed {
                    change.add_kept(listed)?;
                }
                event.iter().try_for_each(|event| change.log(event))?;
                let Some(record) = &moved else { return Ok(()) };
                if has_all_flushes {
                    change.remove_flushed_disk(&record.id)?;
                }
                change.update_sandbox(record, None)
            })
        };
        match mark {
            Some(mark) if moved.is_some() => mark.supersede(commit)?,
            _ => commit(false)?,
        }
        if let Some((mut guard, record)) = guard.zip(moved) {
            guard.pass(*number);
            guard.set(record, guard.sandbox.guest());
        }
        storage.gc.request();
        Ok(())
    }
}
