//! Rollback: start a checkpoint under the sandbox's own id, and only then end its old guest.

use std::sync::Arc;

use super::{Event, Guest, Sandbox, Sandboxes, Status, UserCheckpoint, state};
use crate::runtime::Source;
use crate::storage::{CheckpointRecord, SandboxRecord, Survives};
use crate::{Result, SandboxInfo, Settings, State};

impl Sandboxes {
    /// `target` must be durable, and stay so meanwhile. If this fails, nothing has changed.
    pub fn roll_back(&self, sandbox: &Arc<Sandbox>, target: &UserCheckpoint) -> Result<SandboxInfo> {
        let Self { runtime, storage, .. } = self;
        let mut guard = self.lock(sandbox)?;
        let Status { record: before, guest: old } = guard.status();
        let CheckpointRecord { template, shape, .. } = &*target.record();
        if *template != before.template || shape.cpus != before.shape.cpus {
            let own = format!("{} with {}", before.template, before.shape);
            let other = format!("checkpoint {} from {template} with {shape}", target.label());
            return Err(invalid!("it is from {own}, and {other}; fork the checkpoint instead"));
        }
        self.check_budget(before.id.as_str())?;
        let _reservation = self.reserve_starts(1)?;
        // The sandbox may have grown since.
        let record = SandboxRecord {
            shape: *shape,
            settings: Settings { score: None, output: None, ..Settings::clone(&before.settings) }.into(),
            ..state::after(&before, Event::Started(target.record().checkpoint))?
        };
        let _admission = self.admit_all(std::slice::from_ref(&record))?;
        let deleted = self.deleted_files(&record.project, &record.settings);
        let _held = deleted.hold();
        let release_old_files = deleted.replacing(record.id.as_str(), &target.id());
        deleted.share(&target.id(), record.id.as_str());
        let _owned =
            if old.is_none() { Some(self.ownership.acquire(&record.id, Some(&record))?) } else { None };
        let checkpoint = storage.store.load(record.checkpoint.id)?;
        let vm = runtime.start(&checkpoint, self.team.vm_options(&record)?, |vm| {
            guard.note_vm(vm);
            Ok(())
        })?;

        // Nobody hears from the new guest before this. Going back to what it would fall back to anyway promises nothing new.
        let is_news = before.state != State::Running
            || before.checkpoint.id != record.checkpoint.id
            || before.settings != record.settings;
        let console = old.as_ref().map(|old| old.vm.console.tail());
        let commit = |has_flushed_disk| {
            let survives = if is_news || has_flushed_disk { Survives::PowerCut } else { Survives::Crash };
            let recorded = storage.catalog.write(survives, |change| {
                change.remove_flushed_disk(&record.id)?;
                change.update_sandbox(&record, console.as_deref())?;
                change.log(&record.event("sandbox.rolled_back").with_source(target.id()))
            });
            recorded.inspect_err(|_| storage.catalog.undo(&before))
        };
        match &old {
            Some(old) => old.journal.close(commit)?,
            None => commit(false)?,
        }
        storage.catalog.lineage().move_head(record.id.as_str(), &target.id());
        runtime.workers.want_standby(vm.worker.spec(), &checkpoint, Source::Stored);
        self.install(&mut guard, record.clone(), Guest::new(storage, &record, vm, &checkpoint, None));
        if let Some(old) = old {
            runtime.workers.retire(old.worker().clone());
            self.charge(&record.id, &old);
        }
        release_old_files();
        storage.hot.used(&checkpoint);
        storage.gc.request();
        Ok(record.info())
    }
}
