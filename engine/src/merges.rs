//! When a sandbox's layers are merged.
//!
//! A pause only notices the need. The merged layer is written in the background, once the sandbox is resumed or
//! has rested. It is put in place at once if the sandbox is paused, and else by its next pause. So no pause or
//! resume waits for a merge unless the layers have got out of hand.

use std::sync::Arc;
use std::time::{Duration, Instant};

use forkling_snapshot::{Checkpoint, Destination, Merge, MergeNeed};

use crate::catalog::{Durable, Record, Survives};
use crate::engine::Core;
use crate::sandbox::{Sandbox, Turn};
use crate::{Error, Result, State};

/// How long after a pause its merge begins. This is before compression, which dead pages are so spared.
const REST: Duration = Duration::from_secs(1);

/// How far a sandbox's next merge has come.
#[derive(Default)]
pub(crate) enum NextMerge {
    #[default]
    Unneeded,
    /// Its last pause, at this time, found one worthwhile.
    Needed(Instant),
    /// It has been resumed since.
    Wanted,
    Written(Merge),
}

impl Sandbox {
    /// For a sandbox that has been resumed. Returns whether [`write_wanted`] now has work.
    pub fn want_merge(&self) -> bool {
        let mut next = self.merge.lock();
        let is_needed = matches!(*next, NextMerge::Needed(_));
        if is_needed {
            *next = NextMerge::Wanted;
        }
        is_needed
    }
}

/// Writes merged layers for `checkpoint`, if that frees enough once its sandbox has let go of `before`.
fn write(core: &Core, checkpoint: &Checkpoint, before: Durable) -> Result<Option<Merge>> {
    if core.shared.as_ref().is_some_and(|shared| !shared.is_in_touch()) {
        return Ok(None);
    }
    let unshared = core.catalog.unshared_layers(before.id)?;
    let reservation = core.runtime.memory.reserve(checkpoint.merge_bytes(&unshared)?);
    let destination = if reservation.is_ok() { Destination::Ram } else { Destination::Store };
    Ok(core.store.merge(checkpoint, &unshared, destination)?)
}

/// What a pause stores in place of `sealed`: the same contents, perhaps in fewer layers. With `is_last`, no
/// background work will follow.
pub(crate) fn for_pause(
    core: &Core,
    sandbox: &Sandbox,
    sealed: Arc<Checkpoint>,
    is_last: bool,
) -> Arc<Checkpoint> {
    let mut next = sandbox.merge.lock();
    let checkpoint = match std::mem::take(&mut *next) {
        NextMerge::Written(merge) => merge.apply(&core.store, &sealed),
        NextMerge::Wanted => {
            *next = NextMerge::Wanted;
            sealed
        }
        NextMerge::Unneeded | NextMerge::Needed(_) => sealed,
    };
    let record = sandbox.status().record;
    let mut merge = || match checkpoint.merge_need(&core.catalog.unshared_layers(record.checkpoint.id)?)? {
        MergeNeed::None => Ok(None),
        MergeNeed::Soon if !is_last => {
            if matches!(*next, NextMerge::Unneeded) {
                *next = NextMerge::Needed(Instant::now());
            }
            Ok(None)
        }
        MergeNeed::Soon | MergeNeed::Now => write(core, &checkpoint, record.checkpoint),
    };
    match merge().inspect_err(|error| warn(sandbox, error)) {
        Ok(Some(merge)) => merge.apply(&core.store, &checkpoint),
        Ok(None) | Err(_) => checkpoint,
    }
}

/// Writes the merged layers that sandboxes are waiting for. Returns when the next will be due.
pub(crate) fn write_wanted(core: &Core) -> Option<Duration> {
    let due_in = |sandbox: &Sandbox| match *sandbox.merge.try_lock()? {
        NextMerge::Wanted => Some(Duration::ZERO),
        NextMerge::Needed(since) if core.shared.is_none() => Some(REST.saturating_sub(since.elapsed())),
        _ => None,
    };
    let sandboxes = core.sandboxes.read().all();
    for sandbox in sandboxes.iter().filter(|sandbox| due_in(sandbox) == Some(Duration::ZERO)) {
        write_for(core, sandbox).unwrap_or_else(|error| warn(sandbox, &error));
    }
    sandboxes.iter().filter_map(|sandbox| due_in(sandbox)).min()
}

fn write_for(core: &Core, sandbox: &Arc<Sandbox>) -> Result<()> {
    // A pause may let go of the checkpoint at any moment, but not while this has the turn.
    let Ok(turn) = sandbox.take_turn() else {
        *sandbox.merge.lock() = NextMerge::Unneeded;
        return Ok(());
    };
    *sandbox.merge.lock() = NextMerge::Wanted;
    let durable = turn.status().record.checkpoint;
    let loaded = core.store.load(durable.id).map_err(Error::from);
    drop(turn);
    let written = loaded.and_then(|checkpoint| write(core, &checkpoint, durable));
    let turn = sandbox.take_turn();
    *sandbox.merge.lock() = NextMerge::Unneeded;
    match (turn, written?) {
        (Ok(turn), Some(merge)) if is_at_rest(core, &turn) => put_in_place(core, &turn, &merge)?,
        (Ok(_turn), Some(merge)) => *sandbox.merge.lock() = NextMerge::Written(merge),
        _ => {}
    }
    Ok(())
}

/// Merges a paused sandbox's layers now, if that is worthwhile.
pub(crate) fn if_paused(core: &Core, sandbox: &Arc<Sandbox>) -> Result<()> {
    let Some(turn) = core.turn(sandbox).ok().filter(|turn| is_at_rest(core, turn)) else { return Ok(()) };
    *sandbox.merge.lock() = NextMerge::Unneeded;
    let before = turn.status().record.checkpoint;
    let merge = write(core, &*core.store.load(before.id)?, before)?;
    merge.map_or(Ok(()), |merge| put_in_place(core, &turn, &merge))
}

/// With a store, a paused sandbox is every daemon's, and its layers are merged only by a pause.
fn is_at_rest(core: &Core, turn: &Turn<'_>) -> bool {
    turn.status().record.state == State::Paused && core.shared.is_none()
}

/// Gives a paused sandbox a checkpoint with the same contents in fewer layers.
fn put_in_place(core: &Core, turn: &Turn<'_>, merge: &Merge) -> Result<()> {
    let record = turn.status().record;
    let before = core.store.load(record.checkpoint.id)?;
    let merged = merge.apply(&core.store, &before);
    let after = Record { checkpoint: Durable { id: merged.id(), ..record.checkpoint }, ..record.clone() };
    core.persist(&merged)?;
    let recorded = core.catalog.write(Survives::PowerCut, |change| {
        change.add_checkpoint(&merged, record.checkpoint.sealed_at)?;
        change.update_sandbox(&after, None)
    });
    // A failed commit may still be in the log, where a crash would bring it out. This overwrites it.
    recorded.inspect_err(|_| drop(core.record(&record, None)))?;
    core.runtime.exchange_kept(&record.id, &before, &merged);
    core.hot.used(&merged);
    turn.set(after, None);
    Ok(())
}

fn warn(sandbox: &Sandbox, error: &Error) {
    tracing::warn!("cannot merge the layers of sandbox {}: {error}", sandbox.status().record.id);
}
