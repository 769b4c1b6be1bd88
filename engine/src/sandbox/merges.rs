//! When a sandbox's layers are merged.
//!
//! A pause only notices the need. The merged layer is written in the background, once the sandbox is resumed or
//! has rested. It is put in place at once if the sandbox is paused, and else by its next pause. So no pause or
//! resume waits for a merge unless the layers have got out of hand.

use std::sync::Arc;
use std::time::{Duration, Instant};

use forkling_snapshot::{Checkpoint, Destination, Merge, MergeNeed};

use super::handle::{NextMerge, Sandbox, SandboxGuard};
use super::{Event, Sandboxes, state};
use crate::storage::{Durable, Survives};
use crate::{Error, Result, State};

/// How long after a pause its merge begins. This is before compression, which dead pages are so spared.
const REST: Duration = Duration::from_secs(1);

fn warn(sandbox: &Sandbox, error: &Error) {
    tracing::warn!("cannot merge the layers of sandbox {}: {error}", sandbox.record().id);
}

impl Sandboxes {
    /// For a sandbox that has been resumed: has the merge that its pause found worthwhile written.
    pub(super) fn want_merge(&self, sandbox: &Sandbox) {
        let mut next = sandbox.merge.lock();
        if matches!(*next, NextMerge::Needed(_)) {
            *next = NextMerge::Wanted;
            self.storage.gc.request();
        }
    }

    /// What a pause stores in place of `sealed`: the same contents, perhaps in fewer layers. With `is_last`, no
    /// background work will follow.
    pub(super) fn merge_for_pause(
        &self,
        sandbox: &Sandbox,
        sealed: Arc<Checkpoint>,
        is_last: bool,
    ) -> Arc<Checkpoint> {
        let storage = &self.storage;
        let mut next = sandbox.merge.lock();
        let checkpoint = match std::mem::take(&mut *next) {
            NextMerge::Written(merge) => merge.apply(&storage.store, &sealed),
            NextMerge::Wanted => {
                *next = NextMerge::Wanted;
                sealed
            }
            NextMerge::Unneeded | NextMerge::Needed(_) => sealed,
        };
        let before = sandbox.record().checkpoint;
        let mut merge = || match checkpoint.merge_need(&storage.catalog.unshared_layers(before.id)?)? {
            MergeNeed::None => Ok(None),
            MergeNeed::Soon if !is_last => {
                if matches!(*next, NextMerge::Unneeded) {
                    *next = NextMerge::Needed(Instant::now());
                }
                Ok(None)
            }
            MergeNeed::Soon | MergeNeed::Now => self.write_merge(&checkpoint, before),
        };
        match merge().inspect_err(|error| warn(sandbox, error)) {
            Ok(Some(merge)) => merge.apply(&storage.store, &checkpoint),
            Ok(None) | Err(_) => checkpoint,
        }
    }

    /// Writes the merged layers that sandboxes are waiting for, and asks to be called again when the next is due.
    pub fn write_due_merges(&self) {
        let is_local = self.ownership.is_local();
        let due_in = |sandbox: &Sandbox| match *sandbox.merge.try_lock()? {
            NextMerge::Wanted => Some(Duration::ZERO),
            NextMerge::Needed(since) if is_local => Some(REST.saturating_sub(since.elapsed())),
            _ => None,
        };
        let sandboxes = self.registry.sandboxes();
        for sandbox in sandboxes.iter().filter(|sandbox| due_in(sandbox) == Some(Duration::ZERO)) {
            self.write_merge_for(sandbox).unwrap_or_else(|error| warn(sandbox, &error));
        }
        if let Some(delay) = sandboxes.iter().filter_map(|sandbox| due_in(sandbox)).min() {
            self.storage.gc.request_in(delay);
        }
    }

    fn write_merge_for(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        // A pause may let go of the checkpoint at any moment, but not while this holds the lock.
        let Ok(guard) = sandbox.lock() else {
            *sandbox.merge.lock() = NextMerge::Unneeded;
            return Ok(());
        };
        *sandbox.merge.lock() = NextMerge::Wanted;
        let durable = guard.record().checkpoint;
        let loaded = self.storage.store.load(durable.id).map_err(Error::from);
        drop(guard);
        let written = loaded.and_then(|checkpoint| self.write_merge(&checkpoint, durable));
        let guard = sandbox.lock();
        *sandbox.merge.lock() = NextMerge::Unneeded;
        match (guard, written?) {
            (Ok(guard), Some(merge)) if self.is_at_rest(&guard) => self.apply_merge(&guard, &merge)?,
            (Ok(_guard), Some(merge)) => *sandbox.merge.lock() = NextMerge::Written(merge),
            _ => {}
        }
        Ok(())
    }

    /// Merges a paused sandbox's layers now, if that is worthwhile.
    pub fn merge_if_paused(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        let Some(guard) = self.lock(sandbox).ok().filter(|guard| self.is_at_rest(guard)) else {
            return Ok(());
        };
        *sandbox.merge.lock() = NextMerge::Unneeded;
        let before = guard.record().checkpoint;
        let merge = self.write_merge(&*self.storage.store.load(before.id)?, before)?;
        merge.map_or(Ok(()), |merge| self.apply_merge(&guard, &merge))
    }

    /// With a bucket, a paused sandbox is every daemon's, and its layers are merged only by a pause.
    fn is_at_rest(&self, guard: &SandboxGuard<'_>) -> bool {
        guard.record().state == State::Paused && self.ownership.is_local()
    }

    /// Writes merged layers for `checkpoint`, if that frees enough once its sandbox has let go of `before`.
    fn write_merge(&self, checkpoint: &Checkpoint, before: Durable) -> Result<Option<Merge>> {
        if self.ownership.check_in_touch().is_err() {
            return Ok(None);
        }
        let unshared = self.storage.catalog.unshared_layers(before.id)?;
        let reservation = self.runtime.memory.reserve(checkpoint.merge_bytes(&unshared)?);
        let destination = if reservation.is_ok() { Destination::Ram } else { Destination::Store };
        Ok(self.storage.store.merge(checkpoint, &unshared, destination)?)
    }

    /// Gives a paused sandbox a checkpoint with the same contents in fewer layers.
    fn apply_merge(&self, guard: &SandboxGuard<'_>, merge: &Merge) -> Result<()> {
        let storage = &self.storage;
        let before = guard.record();
        let unmerged = storage.store.load(before.checkpoint.id)?;
        let merged = merge.apply(&storage.store, &unmerged);
        let record = state::after(&before, Event::Saved(Durable { id: merged.id(), ..before.checkpoint }))?;
        storage.persist(&merged)?;
        let recorded = storage.catalog.write(Survives::PowerCut, |change| {
            change.add_checkpoint(&merged, record.checkpoint.sealed_at)?;
            change.update_sandbox(&record, None)
        });
        recorded.inspect_err(|_| storage.catalog.undo(&before))?;
        self.runtime.workers.exchange_kept(&record.id, &unmerged, &merged);
        storage.hot.used(&merged);
        guard.set(record, None);
        Ok(())
    }
}
