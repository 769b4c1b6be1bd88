//! The calls on sandboxes.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::Engine;
use crate::cluster::Question;
use crate::runtime::{adapter, join_tails};
use crate::sandbox::{Guest, Named, PauseCause, Resumption, Sandbox};
use crate::storage::Key;
use crate::{
    Console, CreateOptions, Error, ForkOptions, GrowOptions, PauseOptions, Result, ResumeOptions,
    SandboxInfo, Settings, State, Stats, WorkerInfo,
};

impl Engine {
    /// Starts a sandbox from a template. The same name, template and shape again give the existing sandbox.
    /// [`Self::options_for`] gives the shape that a template was built with.
    pub fn create(&self, options: CreateOptions) -> Result<SandboxInfo> {
        let _actor = self.act();
        let options = options.validated()?;
        if let Some(name) = &options.name {
            self.replicator.pull_exactly(&self.project, name)?;
        }
        self.sandboxes
            .create(&self.project, &options, || self.templates.checkpoint_for(&self.project, &options))
    }

    /// Returns once the sandbox's state would survive a power cut. If that fails, the sandbox runs on. With a store,
    /// it returns once the bucket has that state too; if only this fails, the sandbox stays paused.
    pub fn pause(&self, sandbox: &str) -> Result<SandboxInfo> {
        self.pause_with(sandbox, PauseOptions::default())
    }

    /// [`Self::pause`], with options.
    pub fn pause_with(&self, sandbox: &str, options: PauseOptions) -> Result<SandboxInfo> {
        let _actor = self.act();
        let found = self.replicator.find_sandbox(&self.project, sandbox)?;
        let mut guard = self.sandboxes.lock(&found)?;
        let info = self.sandboxes.pause(&mut guard, PauseCause::Asked(options))?;
        let record = guard.record();
        drop(guard);
        self.replicator
            .push(format_args!("sandbox {sandbox} is paused"), |key| key.is_of(info.id.as_str()))?;
        self.replicator.check_not_overruled(&record)?;
        Ok(self.with_owner(info))
    }

    /// Continues a paused sandbox, or takes an exited or interrupted one back to its last recovery point. If its disk
    /// is newer than that, the disk is kept as the checkpoint that [`SandboxInfo::other_side`] names.
    pub fn resume(&self, sandbox: &str) -> Result<SandboxInfo> {
        self.resume_with(sandbox, ResumeOptions::default())
    }

    /// [`Self::resume`], with options.
    pub fn resume_with(&self, sandbox: &str, options: ResumeOptions) -> Result<SandboxInfo> {
        let _actor = self.act();
        let asked = if options.reboot { Resumption::Reboot } else { Resumption::Recover };
        self.sandboxes.resume(&self.replicator.find_sandbox(&self.project, sandbox)?, asked, |_| ())
    }

    /// Changes the settings of a running or paused sandbox, and sees to it that it runs. Unlike
    /// [`Self::resume`], this refuses one that has exited or was interrupted.
    pub fn wake(&self, sandbox: &str, change: impl FnOnce(&mut Settings)) -> Result<SandboxInfo> {
        let _actor = self.act();
        self.sandboxes.resume(
            &self.replicator.find_sandbox(&self.project, sandbox)?,
            Resumption::Wake,
            change,
        )
    }

    /// The same, but any sandbox that does not run boots its newest disk. Its memory is kept as a checkpoint.
    pub fn wake_by_reboot(&self, sandbox: &str, change: impl FnOnce(&mut Settings)) -> Result<SandboxInfo> {
        let _actor = self.act();
        self.sandboxes.resume(
            &self.replicator.find_sandbox(&self.project, sandbox)?,
            Resumption::RebootIfStopped,
            change,
        )
    }

    /// Changes a sandbox's settings, durably.
    pub fn configure(&self, sandbox: &str, change: impl FnOnce(&mut Settings)) -> Result<SandboxInfo> {
        let _actor = self.act();
        let sandbox = self.replicator.find_sandbox(&self.project, sandbox)?;
        let info = self.sandboxes.configure(&self.sandboxes.lock(&sandbox)?, change)?;
        Ok(self.with_owner(info))
    }

    /// Starts the time-out of a sandbox that was made just now. That is part of making it, so it has no event.
    pub fn start_clock(&self, sandbox: &str, timeout: Duration) -> Result<SandboxInfo> {
        let sandbox = self.replicator.find_sandbox(&self.project, sandbox)?;
        let guard = self.sandboxes.lock(&sandbox)?;
        Ok(self.with_owner(
            self.sandboxes.configure_as(&guard, None, |settings| settings.lifetime.time_out_in(timeout))?,
        ))
    }

    /// Gives a running or paused sandbox more memory or disk, durably. It keeps its processes, but as in a pause its
    /// connections end.
    pub fn grow(&self, sandbox: &str, options: GrowOptions) -> Result<SandboxInfo> {
        let _actor = self.act();
        let info = self.sandboxes.grow(&self.replicator.find_sandbox(&self.project, sandbox)?, options)?;
        self.replicator
            .push(format_args!("sandbox {sandbox} has grown"), |key| key.is_of(info.id.as_str()))?;
        Ok(self.with_owner(info))
    }

    /// Starts `count` copies of a checkpoint, or of a running or paused sandbox, which keeps its state. All
    /// start or none does.
    pub fn fork(&self, source: &str, count: usize) -> Result<Vec<SandboxInfo>> {
        self.fork_with(source, ForkOptions { count, ..ForkOptions::default() })
    }

    /// [`Self::fork`], with options.
    pub fn fork_with(&self, source: &str, options: ForkOptions) -> Result<Vec<SandboxInfo>> {
        let _actor = self.act();
        self.fork_in_fleet(&self.replicator.find(&self.project, source)?, options)
    }

    pub(super) fn fork_here(&self, source: &Named, options: ForkOptions) -> Result<Vec<SandboxInfo>> {
        match source {
            Named::Sandbox(sandbox) => self.sandboxes.fork(sandbox, options),
            Named::Checkpoint(checkpoint) => self.sandboxes.fork_checkpoint(checkpoint, options),
        }
    }

    /// Ends and forgets a sandbox or a checkpoint. What was made from it is not affected.
    pub fn remove(&self, reference: &str) -> Result<()> {
        // The daemon that a checkpoint's requests go to must be the first to know.
        let found = self.replicator.find_anywhere(&self.project, reference)?;
        if let Some((fleet, cluster)) = self.fleet().filter(|_| matches!(found, Named::Checkpoint(_)))
            && let Some(keeper) =
                cluster.records.latest(&found.key()).and_then(|it| self.keeper_of(&found.id(), &it))
            && self.remove_on(fleet, &keeper, &found.id()).is_ok()
        {
            return self.replicator.pull_key(&found.key());
        }
        self.remove_found(found, reference)
    }

    pub(super) fn remove_found(&self, found: Named, reference: &str) -> Result<()> {
        let _actor = self.act();
        let ownership = &self.sandboxes.ownership;
        match found {
            Named::Sandbox(sandbox) => {
                let record = sandbox.record();
                if let Some((fleet, owner)) = ownership.fleet().zip(ownership.running_on(&record.id)) {
                    return self.remove_on(fleet, &owner, record.id.as_str());
                }
                ownership.check_not_elsewhere(&record)?;
                self.sandboxes.remove(&sandbox).inspect(|()| self.replicator.announce_unless_asked())
            }
            Named::Checkpoint(checkpoint) => {
                self.sandboxes.remove_checkpoint(&checkpoint)?;
                let own = Key::Checkpoint(checkpoint.record().checkpoint.id);
                self.replicator.push(format_args!("checkpoint {reference} is removed"), |key| *key == own)
            }
        }
    }

    /// The sandbox with exactly this id or name. Unlike [`Self::inspect`], it costs next to nothing.
    pub fn sandbox(&self, reference: &str) -> Option<SandboxInfo> {
        Some(
            self.with_owner(self.sandboxes.registry.exact_sandbox(&self.project, reference)?.record().info()),
        )
    }

    /// All that is known of a sandbox, with its worker's figures while it runs.
    pub fn inspect(&self, sandbox: &str) -> Result<SandboxInfo> {
        let sandbox = self.replicator.find_to_show(&self.project, sandbox)?;
        if sandbox.guest().is_some_and(|guest| guest.worker().has_exited()) {
            // Taking the lock notes the guest's end.
            drop(self.sandboxes.lock(&sandbox)?);
        }
        let status = sandbox.status();
        let worker = status.guest.and_then(|guest| self.worker_info(&guest));
        Ok(SandboxInfo { worker, ..self.with_owner(status.record.info()) })
    }

    /// A worker that is just going has no figures.
    fn worker_info(&self, guest: &Guest) -> Option<WorkerInfo> {
        let stats = guest.worker().memory().stats().ok()?;
        Some(WorkerInfo {
            pid: guest.worker().pid(),
            lazy: self.is_lazy(),
            faults: stats.faults,
            fetched_pages: stats.fetched_pages,
            stored_pages: stats.stored_pages,
            private_pages: stats.private_pages,
            waiting: guest.worker().waiting(),
        })
    }

    /// Whether the sandbox is paused without its memory, so that a resume would boot it.
    pub fn is_paused_without_memory(&self, sandbox: &str) -> Result<bool> {
        let record = self.replicator.find_sandbox(&self.project, sandbox)?.record();
        Ok(record.state == State::Paused && self.storage.store.load(record.checkpoint.id)?.memory.size() == 0)
    }

    /// The last 64 KiB that the guest wrote to its console.
    pub fn logs(&self, sandbox: &str) -> Result<Vec<u8>> {
        let status = self.replicator.find_to_show(&self.project, sandbox)?.status();
        let later = status.guest.map(|guest| guest.vm.console.tail()).unwrap_or_default();
        Ok(join_tails(self.storage.catalog.console(&status.record.id)?, &later))
    }

    /// A stream to the guest's agent, good for one operation of its protocol. Resumes a paused sandbox. A command or
    /// a cell that is started through it gets the sandbox's variables.
    pub fn connect(&self, sandbox: &str) -> Result<UnixStream> {
        self.connect_with(sandbox, true)
    }

    /// The same, but without `resume` it refuses a paused sandbox that has no idle time.
    pub fn connect_with(&self, sandbox: &str, resume: bool) -> Result<UnixStream> {
        let found = self.replicator.find_sandbox(&self.project, sandbox)?;
        let stream = self.agent(&found, sandbox, resume)?;
        match found.record().settings.variables() {
            none if none.is_empty() => Ok(stream),
            variables => adapter::with_variables(stream, variables).map_err(Error::failed),
        }
    }

    /// The same, but it adds no variables, and refuses a paused sandbox unless that has an idle time, and so sleeps
    /// and wakes by itself.
    pub fn connect_if_running(&self, sandbox: &str) -> Result<UnixStream> {
        self.agent(&self.replicator.find_sandbox(&self.project, sandbox)?, sandbox, false)
    }

    fn agent(&self, sandbox: &Arc<Sandbox>, label: &str, wake: bool) -> Result<UnixStream> {
        let _actor = self.act();
        self.sandboxes.with_vm(sandbox, wake, |vm| {
            ensure!(vm.has_agent, conflict!("sandbox {label} is a probe guest, which runs no commands"));
            vm.agent(None)
        })
    }

    /// Takes over the guest's serial port. Resumes a paused sandbox.
    pub fn console(&self, sandbox: &str) -> Result<Console> {
        let _actor = self.act();
        let sandbox = self.replicator.find_sandbox(&self.project, sandbox)?;
        self.sandboxes.with_vm(&sandbox, true, |vm| Ok(vm.console.clone()))?.take_over()
    }

    /// What each sandbox uses, oldest first.
    pub fn stats(&self) -> Result<Vec<Stats>> {
        let here = self.sandboxes.stats(&self.project)?;
        if self.sandboxes.ownership.is_local() {
            return Ok(here);
        }
        let question = Question::Stats { project: self.project.clone() };
        let rows = here.into_iter().chain(self.ask_peers::<Stats>(&question));
        let mut rows: HashMap<_, _> = rows.map(|row| (row.id.clone(), row)).collect();
        let row = |SandboxInfo { id, name, state, .. }| match rows.remove(&id) {
            Some(row) => Stats { name, state, ..row },
            None => Stats::unmeasured(id, name, state),
        };
        Ok(self.list().into_iter().map(row).collect())
    }

    /// All peers' answers, joined.
    pub(super) fn ask_peers<T: DeserializeOwned>(&self, question: &Question) -> Vec<T> {
        let answers = self.fleet().into_iter().flat_map(|(fleet, _)| fleet.ask_all::<Vec<T>>(question));
        answers.flat_map(|(_, rows)| rows).collect()
    }

    /// Changes or lifts the budget that covers a sandbox or checkpoint. Where none does, this gives it one
    /// that counts from now on and covers all its descendants too. When that is spent, they pause.
    pub fn set_cpu_budget(&self, reference: &str, limit: Option<Duration>) -> Result<()> {
        self.sandboxes.set_cpu_budget(&self.replicator.find(&self.project, reference)?.id(), reference, limit)
    }

    pub(super) fn with_owner(&self, info: SandboxInfo) -> SandboxInfo {
        self.sandboxes.ownership.annotate(info)
    }
}
