//! Pause, resume and removal.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::catalog::{Durable, Record, Survives};
use crate::ending::note_ending;
use crate::engine::Core;
use crate::fork::in_parallel;
use crate::guest::Guest;
use crate::sandbox::{Sandbox, Status, Turn};
use crate::{Error, PauseOptions, Result, SandboxInfo, Settings, State, merges, recovery};

/// How long a removal lets the operations ahead of it run.
const PATIENCE: Duration = Duration::from_secs(5);

/// What a resume does with a sandbox.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Resumption {
    /// Refuses one that has exited or was interrupted.
    Wake,
    /// Takes that back to its last durable checkpoint.
    Recover,
    /// Boots the newest disk of one that does not run.
    RebootIfStopped,
    /// The same, and of one that runs too.
    Reboot,
}

/// Why a sandbox is paused.
pub(crate) enum Cause {
    Asked,
    /// Its user still takes it to be running after this, `Idle` and `Pressure`, so it keeps its deadline.
    Stop,
    Idle(String),
    /// The host is short of memory or disk.
    Pressure(&'static str),
    Budget(String),
    /// Another daemon has taken it, or its disk is about to boot.
    Replaced,
}

impl Core {
    /// Waits for the sandbox's turn, and first takes note of a guest that has ended meanwhile.
    pub(crate) fn turn<'a>(&self, sandbox: &'a Arc<Sandbox>) -> Result<Turn<'a>> {
        let mut turn = sandbox.take_turn()?;
        note_ending(self, &mut turn);
        Ok(turn)
    }

    pub(crate) fn record(&self, record: &Record, console: Option<&[u8]>) -> Result<()> {
        self.catalog.write(Survives::PowerCut, |change| change.update_sandbox(record, console))
    }

    /// Makes `guest` the sandbox's, and sees to it that its end is noticed.
    pub(crate) fn install(&self, turn: &mut Turn<'_>, record: Record, guest: Arc<Guest>) {
        *turn.sandbox.latest_guest.lock() = Arc::downgrade(&guest);
        let id = record.id.clone();
        let journal = guest.journal.get_or_init(|| self.storage.journals.begin(&id, guest.has_agent, None));
        guest.worker.flush_through(journal.clone());
        self.set(turn, record, Some(guest.clone()));
        self.policy.watch(self, &id, turn.sandbox);
        let (core, sandbox) = (self.this.clone(), Arc::downgrade(turn.sandbox));
        let watched = guest.worker.when_ended(move || {
            if let Some((core, sandbox)) = core.upgrade().zip(sandbox.upgrade()) {
                drop(core.turn(&sandbox));
            }
        });
        if !watched {
            note_ending(self, turn);
        }
    }

    /// Changes what the sandbox is, and when it is next due.
    pub(crate) fn set(&self, turn: &Turn<'_>, record: Record, guest: Option<Arc<Guest>>) {
        self.alarms.set(record.id.as_str(), record.due_ms());
        turn.set(record, guest);
        self.watch(turn.sandbox);
    }

    pub(crate) fn configure_in(
        &self,
        turn: &Turn<'_>,
        change: impl FnOnce(&mut Settings),
    ) -> Result<SandboxInfo> {
        let Status { record: before, guest } = turn.status();
        let mut record = before.with_settings(change)?;
        let retention = record.settings.lifetime.retention_seconds;
        let was_counting =
            before.expires_ms().is_some() && before.settings.lifetime.retention_seconds == retention;
        if record.expires_ms().is_some() && !was_counting {
            record = record.with_settings(|settings| settings.lifetime.retain_for(retention))?;
        }
        if record.settings != before.settings {
            // If a power cut takes back only a nearer deadline, the sandbox lives a little longer.
            let (old, new) = (&before.settings.lifetime, &record.settings.lifetime);
            let is_nearer = new.deadline_ms.is_some() && new.deadline_ms < old.deadline_ms;
            let moved_alone = before.with_settings(|settings| {
                (settings.lifetime.deadline_ms, settings.lifetime.timeout_seconds) =
                    (new.deadline_ms, new.timeout_seconds);
            })?;
            let survives = if is_nearer && moved_alone.settings == record.settings {
                Survives::Crash
            } else {
                Survives::PowerCut
            };
            let _claim = guest.is_none().then(|| self.claim(&record.id, Some(&record))).transpose()?;
            self.catalog.write(survives, |change| change.update_sandbox(&record, None))?;
            let is_narrowed = record.settings.traffic != before.settings.traffic;
            if let Some(guest) = guest.as_ref().filter(|_| is_narrowed) {
                guest.link.narrow(record.settings.traffic.narrowing()?);
            }
            self.set(turn, record.clone(), guest);
        }
        Ok(record.info())
    }

    pub(crate) fn pause_in(
        &self,
        turn: &mut Turn<'_>,
        options: PauseOptions,
        cause: Cause,
    ) -> Result<SandboxInfo> {
        let _operation = tracing::debug_span!("pause");
        let Status { record, guest } = turn.status();
        let is_last = matches!(cause, Cause::Stop);
        let may_resume_soon = matches!(cause, Cause::Asked | Cause::Idle(_)) && !options.files_only;
        let (keep_deadline, reason) = match cause {
            Cause::Asked => (false, None),
            Cause::Stop => (true, None),
            Cause::Idle(reason) => (true, Some(reason)),
            Cause::Budget(reason) => (false, Some(reason)),
            Cause::Pressure(reason) => (true, Some(reason.to_owned())),
            Cause::Replaced => (true, None),
        };
        let lift = |settings: &mut Settings| _ = settings.lifetime.deadline_ms.take_if(|_| !keep_deadline);
        let Some(guest) = guest else {
            return if record.state == State::Paused {
                self.configure_in(turn, lift)
            } else {
                Err(record.refusal())
            };
        };
        // The guest stays stopped, with every page, until the catalog has the checkpoint. On any failure
        // before that it runs on.
        let paused = || -> Result<Record> {
            let mut stopped = guest.worker.stop()?;
            let _loan =
                self.storage.budget.lend(|| guest.worker.unsealed_bytes() + self.store.unsaved_bytes());
            let checkpoint = match options.files_only {
                true => guest.seal_files(&self.store, &stopped),
                false => guest.seal(self, &mut stopped, Some(&record.id))?,
            };
            let checkpoint = merges::for_pause(self, turn.sandbox, checkpoint, is_last);
            let durable = Durable { id: checkpoint.id(), sealed_at: SystemTime::now() };
            let paused =
                Record { state: State::Paused, reason, checkpoint: durable, ..record.with_settings(lift)? };
            self.charge(&record.id, &guest);
            self.persist(&checkpoint)?;
            let commit = |_| {
                self.catalog.write(Survives::PowerCut, |change| {
                    change.add_checkpoint(&checkpoint, durable.sealed_at)?;
                    change.remove_flushed_disk(&record.id)?;
                    change.update_sandbox(&paused, Some(&guest.console.tail()))
                })
            };
            let recorded = match guest.journal.get() {
                Some(journal) => journal.mark().supersede(commit),
                None => commit(true),
            };
            // A failed commit may still be in the log, where a crash would bring it out. This overwrites it.
            recorded.inspect_err(|_| drop(self.record(&record, None)))?;
            if !may_resume_soon || !self.runtime.has_room_to_keep(&guest.worker) {
                guest.worker.kill();
            } else if let Ok(worker) = stopped.park(&checkpoint.memory, &checkpoint.disk) {
                self.runtime.keep(&record.id, &checkpoint, worker);
            }
            self.hot.used(&checkpoint);
            Ok(paused)
        };
        let paused = if options.files_only { guest.while_frozen(paused) } else { paused() };
        self.collect.request();
        let paused =
            paused.map_err(|error| error.during(format_args!("cannot pause sandbox {}", record.label())))?;
        self.set(turn, paused.clone(), None);
        turn.supersede_checkpoints();
        Ok(paused.info())
    }

    pub(crate) fn pause_all(&self) -> Result<()> {
        let all = self.sandboxes.read().all();
        let running: Vec<_> = all.into_iter().filter(|sandbox| sandbox.is_running()).collect();
        let guests: Vec<_> = running.iter().filter_map(|sandbox| sandbox.status().guest).collect();
        let results = in_parallel(&running, |sandbox| {
            match self
                .turn(sandbox)
                .and_then(|mut turn| self.pause_in(&mut turn, PauseOptions::default(), Cause::Stop))
            {
                // Only a sandbox that still runs has state to lose.
                Err(error) if self.turn(sandbox).is_ok_and(|turn| turn.status().guest.is_some()) => {
                    Err(error)
                }
                _ => Ok(()),
            }
        });
        results.into_iter().collect::<Result<()>>()?;
        guests.iter().for_each(|guest| drop(guest.worker.wait()));
        Ok(())
    }

    pub(crate) fn resume(
        &self,
        sandbox: &Arc<Sandbox>,
        how: Resumption,
        change: impl FnOnce(&mut Settings),
    ) -> Result<SandboxInfo> {
        let _open = self.while_open()?;
        let mut turn = self.turn(sandbox)?;
        if how == Resumption::Reboot && sandbox.is_running() {
            self.pause_in(&mut turn, PauseOptions::default(), Cause::Replaced)?;
        }
        let record = turn.status().record;
        let reboot = matches!(how, Resumption::Reboot | Resumption::RebootIfStopped);
        let other_side = match record.state {
            State::Running => {
                turn.status().guest.inspect(|guest| guest.note_activity());
                return self.configure_in(&turn, change);
            }
            State::Paused if !reboot => self.restart(&mut turn, change).map(|()| None)?,
            _ if how == Resumption::Wake => return Err(record.refusal()),
            _ => recovery::recover(self, &mut turn, reboot, change)
                .map_err(|error| error.during(format_args!("cannot resume sandbox {}", record.label())))?,
        };
        Ok(SandboxInfo { other_side: other_side.map(Box::new), ..turn.status().record.info() })
    }

    /// Runs `work` on the sandbox's guest, resuming it if it is paused and `wake` is set.
    pub(crate) fn with_guest<T>(
        &self,
        sandbox: &Arc<Sandbox>,
        wake: bool,
        work: impl FnOnce(&Guest) -> Result<T>,
    ) -> Result<T> {
        let _open = self.while_open()?;
        let mut turn = self.turn(sandbox)?;
        let record = turn.status().record;
        if record.state == State::Paused && (wake || record.settings.idle_ms.is_some()) {
            self.restart(&mut turn, |_| ())?;
        }
        let Status { record, guest } = turn.status();
        work(&*guest.inspect(|guest| guest.note_request(&self.runtime)).ok_or_else(|| record.refusal())?)
    }

    /// Starts the last durable checkpoint of a sandbox that has no flushed disk.
    pub(crate) fn restart(&self, turn: &mut Turn<'_>, change: impl FnOnce(&mut Settings)) -> Result<()> {
        let _operation = tracing::debug_span!("resume");
        let before = turn.status().record;
        let record = Record { state: State::Running, reason: None, ..before.with_settings(change)? };
        let started = || {
            self.check_budget(record.id.as_str())?;
            let _room = self.reserve_starts(1)?;
            let _claim = self.claim_to_run(&record)?;
            let checkpoint = self.store.load(record.checkpoint.id)?;
            // Nobody hears from the guest until the catalog says that it runs. Otherwise a power cut would
            // leave it paused, and silently take back what the caller had seen it do.
            let mut may_be_recorded = false;
            let guest = Guest::start(self, &checkpoint, &record, |guest| {
                (*turn.sandbox.latest_guest.lock(), may_be_recorded) = (Arc::downgrade(guest), true);
                self.record(&record, None)
            });
            self.hot.used(&checkpoint);
            // If this fails too, the next daemon finds it interrupted, at the same checkpoint.
            guest.inspect_err(|_| drop(may_be_recorded.then(|| self.record(&before, None))))
        };
        let guest = started()
            .map_err(|error: Error| error.during(format_args!("cannot resume sandbox {}", record.label())))?;
        turn.supersede_checkpoints();
        self.install(turn, record, guest);
        if turn.sandbox.want_merge() {
            self.collect.request();
        }
        Ok(())
    }

    pub(crate) fn remove(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        let mut turn = loop {
            if let Some(turn) = sandbox.take_turn_within(PATIENCE) {
                break turn?;
            }
            // An operation that is stuck on the guest ends with it, and gives up the turn.
            sandbox.latest_guest.lock().upgrade().inspect(|guest| guest.worker.kill());
        };
        self.remove_in(&mut turn)
    }

    pub(crate) fn remove_in(&self, turn: &mut Turn<'_>) -> Result<()> {
        let _claim = self.claim(&turn.status().record.id, None)?;
        self.remove_here(turn)
    }

    /// Leaves the bucket alone.
    pub(crate) fn remove_here(&self, turn: &mut Turn<'_>) -> Result<()> {
        let Status { record, guest } = turn.status();
        self.catalog.write_freeing(|change| change.remove_sandbox(&record.id))?;
        turn.mark_removed();
        // Before its streams break, so that whoever asks why learns that it is gone.
        self.sandboxes.write().remove(record.id.as_str(), record.name.as_deref());
        if let Some(guest) = guest {
            // A sandbox that gives one answer and goes is never quiet, and a hint is no reason to fail.
            let _ = guest.worker.learn_from_start();
            guest.worker.kill_unless_ended();
            self.charge(&record.id, &guest);
        }
        self.runtime.drop_kept(&record.id);
        self.forget(record.id.as_str());
        self.collect.request();
        Ok(())
    }

    /// For a sandbox or a checkpoint that the catalog no longer has.
    pub(crate) fn forget(&self, id: &str) {
        self.alarms.set(id, None);
        self.catalog.lineage().remove(id);
    }
}
