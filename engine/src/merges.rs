//! When a sandbox's layers are merged.
//!
//! A pause only notices the need. If the sandbox is resumed, the merged layer is written in the background, and
//! a later pause puts it in place. So no pause waits for a merge unless the layers have got out of hand.

use std::sync::Arc;

use forkling_snapshot::{Checkpoint, Merge, MergeNeed};

use crate::catalog::Durable;
use crate::engine::Core;
use crate::sandbox::Sandbox;
use crate::{Error, Result};

/// How far a sandbox's next merge has come.
#[derive(Default)]
pub(crate) enum NextMerge {
    #[default]
    Unneeded,
    /// Its last pause found one worthwhile.
    Needed,
    /// It has been resumed since.
    Wanted,
    Written(Merge),
}

impl Sandbox {
    /// For a sandbox that has been resumed. Returns whether [`write_wanted`] now has work.
    pub fn want_merge(&self) -> bool {
        let mut next = self.merge.lock();
        let is_needed = matches!(*next, NextMerge::Needed);
        if is_needed {
            *next = NextMerge::Wanted;
        }
        is_needed
    }
}

/// Writes merged layers for `checkpoint`, if that frees enough once its sandbox has let go of `before`.
pub(crate) fn write(core: &Core, checkpoint: &Checkpoint, before: Durable) -> Result<Option<Merge>> {
    if core.shared.as_ref().is_some_and(|shared| !shared.is_in_touch()) {
        return Ok(None);
    }
    Ok(core.store.merge(checkpoint, &core.catalog.unshared_layers(before.id)?)?)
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
        NextMerge::Unneeded | NextMerge::Needed => sealed,
    };
    let record = sandbox.status().record;
    let mut merge = || match checkpoint.merge_need(&core.catalog.unshared_layers(record.checkpoint.id)?)? {
        MergeNeed::None => Ok(None),
        MergeNeed::Soon if !is_last => {
            if matches!(*next, NextMerge::Unneeded) {
                *next = NextMerge::Needed;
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

/// Writes the merged layers that resumed sandboxes are waiting for.
pub(crate) fn write_wanted(core: &Core) {
    let sandboxes = core.sandboxes.read().all();
    for sandbox in sandboxes {
        let is_wanted = || sandbox.merge.try_lock().is_some_and(|next| matches!(*next, NextMerge::Wanted));
        if !is_wanted() {
            continue;
        }
        // A pause may let go of the checkpoint at any moment, but not while this has the turn.
        let Ok(turn) = sandbox.take_turn() else { continue };
        let durable = turn.status().record.checkpoint;
        let loaded = core.store.load(durable.id).map_err(Error::from);
        drop(turn);
        let written = loaded.and_then(|checkpoint| write(core, &checkpoint, durable));
        let written = written.inspect_err(|error| warn(&sandbox, error)).ok().flatten();
        *sandbox.merge.lock() = written.map_or(NextMerge::Unneeded, NextMerge::Written);
    }
}

fn warn(sandbox: &Sandbox, error: &Error) {
    tracing::warn!("cannot merge the layers of sandbox {}: {error}", sandbox.status().record.id);
}
