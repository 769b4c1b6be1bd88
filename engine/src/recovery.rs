//! Brings back a sandbox whose guest was lost, or boots a sandbox's disk anew.
//!
//! Such a sandbox can have two sides: its durable checkpoint, with processes, and a disk that was flushed later. One
//! is started, and the other is kept as a checkpoint.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, SystemTime};

use forkling_snapshot::{Checkpoint, Image};

use crate::catalog::{Change, Durable, Kept, Record, Survives};
use crate::engine::Core;
use crate::guest::{Guest, Saved, files_only};
use crate::sandbox::Turn;
use crate::{Cancel, CheckpointInfo, Result, Settings, State};

/// How long a guest gets to write out its cached files before its disk is booted. It may be hung.
const SYNC_TIME: Duration = Duration::from_secs(15);

/// The side that is not started.
struct Spare {
    checkpoint: Arc<Checkpoint>,
    kept: Kept,
}

impl Spare {
    fn new(record: &Record, side: &str, checkpoint: Arc<Checkpoint>, sealed_at: SystemTime) -> Self {
        let durable = Durable { id: checkpoint.id(), sealed_at };
        let name = format!("{side}-{:.12}", durable.id.to_string());
        Self { checkpoint, kept: Kept { name: Some(name), ..Kept::of_record(record, durable) } }
    }

    fn add(&self, change: &mut Change<'_>) -> rusqlite::Result<()> {
        change.add_checkpoint(&self.checkpoint, self.kept.checkpoint.sealed_at)?;
        change.add_kept(&self.kept)
    }

    /// Once the catalog has it.
    fn list(self, core: &Core) -> CheckpointInfo {
        core.catalog.lineage().add(&self.checkpoint.id().to_string(), Some(self.kept.sandbox.as_str()));
        core.list_kept(self.kept)
    }
}

/// The disk that the sandbox's guest flushed after `saved` was sealed, if it differs.
fn newer_disk(core: &Core, record: &Record, saved: &Checkpoint) -> Result<Option<Image>> {
    Ok(core.storage.journals.flushed_disk(&record.id)?.filter(|disk| !disk.is_same_as(&saved.disk)))
}

/// Starts a sandbox that does not run: from its newest disk with `reboot`, and else from its durable checkpoint. Returns
/// the other side, if there is one. If this fails, nothing has changed.
pub(crate) fn recover(
    core: &Core,
    turn: &mut Turn<'_>,
    reboot: bool,
    change: impl FnOnce(&mut Settings),
) -> Result<Option<CheckpointInfo>> {
    let before = turn.status().record;
    let mut record = Record { state: State::Running, reason: None, ..before.with_settings(change)? };
    core.check_budget(record.id.as_str())?;
    let _room = core.reserve_starts(1)?;
    let _claim = core.claim_to_run(&record)?;
    let saved = core.store.load(before.checkpoint.id)?;
    let (Saved { owner, has_agent }, machine) = Saved::decode(&saved.state)?;
    let booting = |disk| files_only(&core.store, disk, has_agent);
    let already_kept = core.checkpoints.read().by_id(&saved.id().to_string()).map(|entry| entry.info());

    let (chosen, spare, listed) = match (newer_disk(core, &before, &saved)?, machine) {
        (Some(disk), None) => (booting(disk), None, None),
        (disk, Some(_)) if reboot => {
            let disk = disk.unwrap_or_else(|| synced_disk(core, &before, &saved, has_agent));
            // A template's memory has nothing of the user's.
            let is_worth_keeping = owner.is_some() && already_kept.is_none();
            let spare =
                is_worth_keeping.then(|| Spare::new(&before, "memory", saved, before.checkpoint.sealed_at));
            (booting(disk), spare, already_kept)
        }
        (Some(disk), Some(_)) => {
            (saved, Some(Spare::new(&before, "disk", booting(disk), SystemTime::now())), None)
        }
        (None, _) => (saved, None, None),
    };
    core.collect.request();
    for checkpoint in spare.iter().map(|spare| &spare.checkpoint).chain([&chosen]) {
        if checkpoint.id() != before.checkpoint.id {
            core.persist(checkpoint)?;
        }
    }
    if chosen.id() != before.checkpoint.id {
        record.checkpoint = Durable { id: chosen.id(), sealed_at: SystemTime::now() };
    }

    let guest = Guest::start(core, &chosen, &record, |guest| {
        *turn.sandbox.latest_guest.lock() = Arc::downgrade(guest);
        Ok(())
    })?;
    let recorded = core.catalog.write(Survives::PowerCut, |change| {
        change.add_checkpoint(&chosen, record.checkpoint.sealed_at)?;
        spare.iter().try_for_each(|spare| spare.add(change))?;
        change.remove_flushed_disk(&record.id)?;
        change.update_sandbox(&record, None)
    });
    // A failed commit may still be in the log, where a crash would bring it out. This overwrites it.
    recorded.inspect_err(|_| drop(core.record(&before, None)))?;
    core.hot.used(&chosen);
    core.collect.request();
    turn.supersede_checkpoints();
    let other_side = spare.map(|spare| spare.list(core)).or(listed);
    core.install(turn, record, guest);
    Ok(other_side)
}

/// The disk of `saved`, with the files that its memory had yet to write if a hidden copy writes them in time.
fn synced_disk(core: &Core, record: &Record, saved: &Checkpoint, has_agent: bool) -> Image {
    if !has_agent {
        return saved.disk.clone();
    }
    let (cancel, (done, finished)) = (Cancel::default(), mpsc::channel::<()>());
    let timer = cancel.clone();
    let sync = || {
        let end_it = move || {
            let _ = finished.recv_timeout(SYNC_TIME);
            timer.cancel();
        };
        thread::Builder::new().spawn(end_it).map_err(crate::Error::failed)?;
        let guest = Guest::start_hidden(core, saved, record.shape, |guest| cancel.watch(guest))?;
        guest.while_frozen(|| {
            let stopped = guest.worker.stop()?;
            let disk = stopped.seal_disk();
            guest.worker.kill();
            Ok(disk)
        })
    };
    let synced = sync();
    drop(done);
    synced.unwrap_or_else(|error| {
        tracing::warn!("sandbox {} boots without the files that it had not synced: {error}", record.id);
        saved.disk.clone()
    })
}

/// For a sandbox that passes to another daemon. Keeps its flushed disk, which only this home has, as a checkpoint.
pub(crate) fn keep_flushed_disk(core: &Core, record: &Record) -> Result<()> {
    if core.catalog.flushed_disk(&record.id)?.is_none() {
        return Ok(());
    }
    let saved = core.store.load(record.checkpoint.id)?;
    let has_agent = Saved::decode(&saved.state)?.0.has_agent;
    let spare = newer_disk(core, record, &saved)?
        .map(|disk| Spare::new(record, "disk", files_only(&core.store, disk, has_agent), SystemTime::now()));
    spare.iter().try_for_each(|spare| core.persist(&spare.checkpoint))?;
    core.catalog.write(Survives::PowerCut, |change| {
        spare.iter().try_for_each(|spare| spare.add(change))?;
        change.remove_flushed_disk(&record.id)
    })?;
    if let Some(name) = spare.and_then(|spare| spare.list(core).name) {
        tracing::warn!(
            "sandbox {} leaves this daemon; its newest disk is kept as the checkpoint {name}",
            record.id
        );
    }
    Ok(())
}

/// The same for every sandbox, before a home that shares a bucket is given up.
pub(crate) fn keep_flushed_disks(core: &Core) -> Result<()> {
    let all = core.sandboxes.read().all();
    for sandbox in all {
        // One that has been removed meanwhile has no turn, and no disk.
        if let Ok(turn) = sandbox.take_turn() {
            keep_flushed_disk(core, &turn.status().record)?;
        }
    }
    Ok(())
}
