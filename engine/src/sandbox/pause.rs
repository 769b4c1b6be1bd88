//! Pause: seal the guest, store the checkpoint, and only then let the guest go.

use super::{Event, Guest, PauseCause, SandboxGuard, Sandboxes, Status, state};
use crate::runtime::{SealTarget, files_only};
use crate::storage::{Durable, SandboxRecord};
use crate::util::in_parallel;
use crate::{LEAST_IDLE_TIME, Result, SandboxInfo, State};

impl Sandboxes {
    /// Returns once the state would survive a power cut. If it fails, the guest runs on.
    pub fn pause(&self, guard: &mut SandboxGuard<'_>, cause: PauseCause) -> Result<SandboxInfo> {
        let _operation = tracing::debug_span!("pause");
        let Status { record, guest } = guard.status();
        let Some(guest) = guest else {
            ensure!(record.state == State::Paused, record.refusal());
            return self.configure(guard, |settings| {
                if cause.lifts_deadline() {
                    settings.lifetime.deadline_ms = None;
                    settings.lifetime.handed_over = false;
                }
            });
        };
        let _cause = cause.cause();
        let is_files_only = cause.is_files_only();
        let save = || self.stop_and_save(guard, &guest, cause);
        let saved = if is_files_only { guest.vm.while_frozen(save) } else { save() };
        self.storage.gc.request();
        let paused =
            saved.map_err(|error| error.during(format_args!("cannot pause sandbox {}", record.label())))?;
        self.publish(guard, paused.clone(), None);
        guard.pass_all_seals();
        Ok(paused.info())
    }

    /// The guest stays stopped, with every page, until the catalog has the checkpoint. On any failure before that,
    /// dropping `stopped` lets it run on.
    fn stop_and_save(
        &self,
        guard: &SandboxGuard<'_>,
        guest: &Guest,
        cause: PauseCause,
    ) -> Result<SandboxRecord> {
        let Self { runtime, storage, .. } = self;
        let before = guard.record();
        let worker = guest.worker();
        let is_worth_keeping = cause.may_resume_soon() && !cause.is_files_only();

        let _mounts = guest.vm.hold_mounts();
        let mut stopped = worker.stop()?;
        let _loan = storage.budget.lend(|| worker.unsealed_bytes() + storage.store.unsaved_bytes());
        let sealed = if cause.is_files_only() {
            files_only(&storage.store, stopped.seal_disk(), guest.vm.has_agent)
        } else {
            let target = SealTarget::anywhere(worker, &runtime.memory);
            guest.seal(storage, &mut stopped, &target, Some(&before.id))?
        };
        let checkpoint = self.merge_for_pause(guard.sandbox, sealed, matches!(cause, PauseCause::Shutdown));
        let paused = state::after(&before, Event::Paused(Durable::now(&checkpoint), cause))?;
        self.charge(&before.id, guest);

        storage.persist(&checkpoint)?;
        let event = paused.event("sandbox.paused");
        let commit =
            |_| storage.catalog.save_last_state(&paused, &checkpoint, &guest.vm.console.tail(), Some(&event));
        guest.journal.mark().supersede(commit).inspect_err(|_| storage.catalog.undo(&before))?;

        if !is_worth_keeping || !runtime.workers.has_room_to_keep(worker) {
            worker.kill();
        } else if let Ok(parked) = stopped.park(&checkpoint.memory, &checkpoint.disk) {
            runtime.workers.keep(&before.id, &checkpoint, parked);
        }
        storage.hot.used(&checkpoint);
        Ok(paused)
    }

    /// Pauses a sandbox whose idle time has passed, or that is idle at all while memory is short. Returns whether it did.
    pub fn pause_if_idle(&self, guard: &mut SandboxGuard<'_>, is_short_of_memory: bool) -> Result<bool> {
        let Status { record, guest } = guard.status();
        let Some((guest, idle)) = guest.zip(record.settings.idle()) else { return Ok(false) };
        let (time, reason) = if is_short_of_memory {
            (LEAST_IDLE_TIME, "it was idle while the host was short of memory".to_owned())
        } else {
            (idle, format!("it was idle for {}", humantime::format_duration(idle)))
        };
        if !guest.has_been_idle_for(time)? {
            return Ok(false);
        }
        self.pause(guard, PauseCause::Idle(reason))?;
        guest.worker().wait();
        Ok(true)
    }

    /// For a shutdown. Returns once the workers are gone.
    pub fn pause_all(&self) -> Result<()> {
        let running = self.registry.running();
        let outcomes = in_parallel(&running, |(sandbox, _)| {
            let cause =
                if self.ownership.fleet().is_some() { PauseCause::HandOver } else { PauseCause::Shutdown };
            let pause = |mut guard| self.pause(&mut guard, cause);
            match self.lock(sandbox).and_then(pause) {
                // Only a sandbox that still runs has state to lose.
                Err(error) if self.lock(sandbox).is_ok() && sandbox.is_running() => Err(error),
                _ => Ok(()),
            }
        });
        outcomes.into_iter().collect::<Result<()>>()?;
        for (_, guest) in running {
            guest.worker().wait();
        }
        Ok(())
    }
}
