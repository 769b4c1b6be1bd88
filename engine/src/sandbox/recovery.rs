//! Brings back a sandbox whose guest was lost, or boots a sandbox's disk anew.
//!
//! Such a sandbox can have two sides: its durable checkpoint, with processes, and a disk that was flushed later. One
//! is started, and the other is kept as a checkpoint.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, SystemTime};

use forkling_snapshot::{Checkpoint, Image};

use super::{Event, Guest, SandboxGuard, Sandboxes, state};
use crate::runtime::{Saved, VmOptions, files_only};
use crate::storage::{Change, CheckpointRecord, Durable, SandboxRecord, Survives};
use crate::util::now_ms;
use crate::{Cancel, CheckpointInfo, Error, Result, Settings};

/// How long a guest gets to write out its cached files before its disk is booted. It may be hung.
const SYNC_TIME: Duration = Duration::from_secs(15);
/// What a sandbox gets whose time-out passed while another daemon was taken to run it.
const LEAST_TIME: Duration = Duration::from_secs(120);

/// The side that is not started.
struct OtherSide {
    checkpoint: Arc<Checkpoint>,
    record: CheckpointRecord,
}

impl OtherSide {
    /// `side` starts the checkpoint's name.
    fn new(of: &SandboxRecord, side: &str, checkpoint: Arc<Checkpoint>, sealed_at: SystemTime) -> Self {
        let durable = Durable { id: checkpoint.id(), sealed_at };
        let name = Some(format!("{side}-{:.12}", durable.id.to_string()));
        Self { checkpoint, record: CheckpointRecord { name, ..CheckpointRecord::of_sandbox(of, durable) } }
    }

    fn add_to(&self, change: &mut Change<'_>) -> Result<()> {
        change.add_checkpoint(&self.checkpoint, self.record.checkpoint.sealed_at)?;
        change.add_kept(&self.record)?;
        change.log(
            &self.record.event("checkpoint.created").because("it keeps what its sandbox did not go on with"),
        )
    }
}

impl Sandboxes {
    /// Starts a sandbox that does not run: from its newest disk with `reboot`, and else from its durable checkpoint.
    /// Returns the other side, if there is one. If this fails, nothing has changed.
    pub(super) fn recover(
        &self,
        guard: &mut SandboxGuard<'_>,
        reboot: bool,
        change: impl FnOnce(&mut Settings),
    ) -> Result<Option<CheckpointInfo>> {
        let storage = &self.storage;
        let before = guard.record();
        let change = |settings: &mut Settings| {
            // The time in which it could not be used does not count.
            if settings.lifetime.deadline_ms.is_some_and(|deadline_ms| deadline_ms <= now_ms()) {
                settings.lifetime.start_anew(LEAST_TIME);
            }
            change(settings);
        };
        let mut record = state::after(&before.with_settings(change)?, Event::Started(before.checkpoint))?;
        self.check_budget(record.id.as_str())?;
        let _admission = self.admit_all(std::slice::from_ref(&record))?;
        let _reservation = self.reserve_starts(1)?;
        let _owned = self.ownership.acquire(&record.id, Some(&record))?;

        let saved = storage.store.load(before.checkpoint.id)?;
        let (Saved { owner, has_agent }, machine) = Saved::decode(&saved.state)?;
        let booting = |disk| files_only(&storage.store, disk, has_agent);
        let mut already_listed = None;
        let (chosen, other_side) = match (self.newer_disk(&before, &saved)?, machine) {
            (Some(disk), None) => (booting(disk), None),
            (disk, Some(_)) if reboot => {
                let files = disk.map(booting).map_or_else(|| self.synced_files(&before, &saved), Ok)?;
                already_listed =
                    self.registry.checkpoint_by_id(&saved.id().to_string()).map(|listed| listed.info());
                // A template's memory has nothing of the user's.
                let is_worth_keeping = owner.is_some() && already_listed.is_none();
                let memory = OtherSide::new(&before, "memory", saved, before.checkpoint.sealed_at);
                (files, is_worth_keeping.then_some(memory))
            }
            (Some(disk), Some(_)) => {
                (saved, Some(OtherSide::new(&before, "disk", booting(disk), SystemTime::now())))
            }
            (None, _) => (saved, None),
        };
        storage.gc.request();
        for checkpoint in other_side.iter().map(|side| &side.checkpoint).chain([&chosen]) {
            if checkpoint.id() != before.checkpoint.id {
                storage.persist(checkpoint)?;
            }
        }
        if chosen.id() != before.checkpoint.id {
            record = state::after(&record, Event::Saved(Durable::now(&chosen)))?;
        }

        let vm = self.runtime.start(&chosen, self.team.vm_options(&record)?, |vm| {
            guard.note_vm(vm);
            Ok(())
        })?;
        let recorded = storage.catalog.write(Survives::PowerCut, |change| {
            change.add_checkpoint(&chosen, record.checkpoint.sealed_at)?;
            if let Some(side) = &other_side {
                side.add_to(change)?;
            }
            change.remove_flushed_disk(&record.id)?;
            change.update_sandbox(&record, None)?;
            let how = if chosen.memory.size() == 0 {
                "it booted its disk"
            } else {
                record
                    .settings
                    .lifetime
                    .went_back
                    .as_deref()
                    .unwrap_or("it went back to its last durable state")
            };
            change.log(&record.event("sandbox.resumed").because(how))
        });
        recorded.inspect_err(|_| storage.catalog.undo(&before))?;
        storage.hot.used(&chosen);
        storage.gc.request();
        let other_side = other_side.map(|side| self.list_side(side.record)).or(already_listed);
        let guest = Guest::new(storage, &record, vm, &chosen, None);
        self.install(guard, record, guest);
        Ok(other_side)
    }

    /// The disk that the sandbox's guest flushed after `saved` was sealed, if it differs.
    fn newer_disk(&self, record: &SandboxRecord, saved: &Checkpoint) -> Result<Option<Image>> {
        Ok(self.storage.journals.flushed_disk(&record.id)?.filter(|disk| !disk.is_same_as(&saved.disk)))
    }

    /// Lets callers see a state that was set aside for a sandbox, once the catalog has it.
    pub fn list_side(&self, record: CheckpointRecord) -> CheckpointInfo {
        self.storage.catalog.lineage().add(&record.checkpoint.id.to_string(), Some(record.sandbox.as_str()));
        self.deleted_files(&record.project, &record.settings)
            .share(record.sandbox.as_str(), &record.checkpoint.id.to_string());
        self.registry.add_durable_checkpoint(record)
    }

    /// A checkpoint that boots the disk of `saved`, with the files that its memory had yet to write if a hidden copy
    /// writes them in time.
    pub(super) fn synced_files(&self, record: &SandboxRecord, saved: &Checkpoint) -> Result<Arc<Checkpoint>> {
        let (Saved { has_agent, .. }, machine) = Saved::decode(&saved.state)?;
        let mut disk = saved.disk.clone();
        if has_agent && machine.is_some() {
            match self.sync_in_a_copy(record, saved) {
                Ok(synced) => disk = synced,
                Err(error) => {
                    tracing::warn!(
                        "sandbox {} boots without the files that it had not synced: {error}",
                        record.id
                    );
                }
            }
        }
        Ok(files_only(&self.storage.store, disk, has_agent))
    }

    fn sync_in_a_copy(&self, record: &SandboxRecord, saved: &Checkpoint) -> Result<Image> {
        let cancel = Cancel::default();
        let timer = cancel.clone();
        let (_until_done, done) = mpsc::channel::<()>();
        let time_out = move || {
            let _ = done.recv_timeout(SYNC_TIME);
            timer.cancel();
        };
        thread::Builder::new().spawn(time_out).map_err(Error::failed)?;
        // Its kernel can mostly sync even where its processes could not run.
        let options = VmOptions { at_any_risk: true, ..VmOptions::hidden(record.shape) };
        let vm = self.runtime.start(saved, options, |vm| cancel.watch(vm))?;
        vm.while_frozen(|| {
            let stopped = vm.worker.stop()?;
            let disk = stopped.seal_disk();
            vm.worker.kill();
            Ok(disk)
        })
    }

    /// For a sandbox that passes to another daemon. Keeps its flushed disk, which only this home has, as a checkpoint.
    pub fn keep_flushed_disk(&self, guard: &SandboxGuard<'_>) -> Result<()> {
        let storage = &self.storage;
        let catalog = &storage.catalog;
        let record = guard.record();
        if catalog.flushed_disk(&record.id)?.is_none() {
            return Ok(());
        }
        let saved = storage.store.load(record.checkpoint.id)?;
        let Some(disk) = self.newer_disk(&record, &saved)? else {
            return catalog.write(Survives::PowerCut, |change| change.remove_flushed_disk(&record.id));
        };
        let (Saved { has_agent, .. }, _) = Saved::decode(&saved.state)?;
        let side =
            OtherSide::new(&record, "disk", files_only(&storage.store, disk, has_agent), SystemTime::now());
        storage.persist(&side.checkpoint)?;
        catalog.write(Survives::PowerCut, |change| {
            side.add_to(change)?;
            change.remove_flushed_disk(&record.id)
        })?;
        let name = self.list_side(side.record).name.unwrap_or_default();
        let id = record.id;
        tracing::warn!("sandbox {id} leaves this daemon; its newest disk is kept as the checkpoint {name}");
        Ok(())
    }
}
