//! Resume: start a sandbox's durable checkpoint.

use std::sync::Arc;

use super::state::{self, ResumePlan};
use super::{Event, Guest, PauseCause, Resumption, Sandbox, SandboxGuard, Sandboxes, Status};
use crate::runtime::Vm;
use crate::storage::SandboxRecord;
use crate::{DurablePoint, Error, Result, SandboxInfo, Settings, State};

fn cannot_resume(record: &SandboxRecord) -> impl FnOnce(Error) -> Error {
    |error| error.during(format_args!("cannot resume sandbox {}", record.label()))
}

impl Sandboxes {
    /// Sees to it that the sandbox runs, with its settings changed.
    pub fn resume(
        &self,
        sandbox: &Arc<Sandbox>,
        asked: Resumption,
        change: impl FnOnce(&mut Settings),
    ) -> Result<SandboxInfo> {
        let _open = self.gate.enter()?;
        let mut guard = self.lock(sandbox)?;
        let Status { record, guest } = guard.status();
        let mut other_side = None;
        match state::plan_resume(record.state, asked) {
            ResumePlan::Refuse => return Err(record.refusal()),
            ResumePlan::LeaveRunning => {
                if let Some(guest) = guest {
                    guest.note_activity();
                }
                self.configure(&guard, change)?;
            }
            ResumePlan::Continue => self.restart(&mut guard, change)?,
            plan @ (ResumePlan::Recover | ResumePlan::Reboot) => {
                // It keeps its place in the quota meanwhile.
                let _admission =
                    self.admit_all(std::slice::from_ref(&record)).map_err(cannot_resume(&record))?;
                if guest.is_some() {
                    self.pause(&mut guard, PauseCause::Replaced)?;
                }
                let recovered = self.recover(&mut guard, plan == ResumePlan::Reboot, change);
                other_side = recovered.map_err(cannot_resume(&record))?.map(Box::new);
            }
        }
        Ok(self.ownership.annotate(SandboxInfo { other_side, ..guard.record().info() }))
    }

    /// Starts a sandbox if it is stranded. Returns whether that took it back to a recovery point.
    pub fn take_over(&self, sandbox: &Arc<Sandbox>) -> Result<bool> {
        let _open = self.gate.enter()?;
        let mut guard = self.lock(sandbox)?;
        let record = guard.record();
        if !state::is_stranded(&record) {
            return Ok(false);
        }
        if record.state == State::Paused {
            return self.restart(&mut guard, |_| ()).map(|()| false);
        }
        let DurablePoint { id, sealed_at } = record.info().checkpoint;
        let notice =
            format!("its daemon was lost, so it went back to its recovery point {id} of {sealed_at}");
        tracing::warn!("sandbox {}: {notice}", record.id);
        let recovered =
            self.recover(&mut guard, false, |settings| settings.lifetime.went_back = Some(notice));
        recovered.map(|_| true).map_err(cannot_resume(&record))
    }

    /// Runs `work` on the sandbox's guest. A paused sandbox is resumed if `wake` is set or it has an idle time.
    pub fn with_vm<T>(
        &self,
        sandbox: &Arc<Sandbox>,
        wake: bool,
        work: impl FnOnce(&Vm) -> Result<T>,
    ) -> Result<T> {
        let _open = self.gate.enter()?;
        let mut guard = self.lock(sandbox)?;
        let record = guard.record();
        if record.state == State::Paused && (wake || record.settings.idle_ms.is_some()) {
            self.restart(&mut guard, |_| ())?;
        }
        let guest = sandbox.guest().ok_or_else(|| guard.record().refusal())?;
        guest.note_request(&self.runtime);
        work(&guest.vm)
    }

    /// Starts the last durable checkpoint of a sandbox that has no flushed disk.
    pub(super) fn restart(
        &self,
        guard: &mut SandboxGuard<'_>,
        change: impl FnOnce(&mut Settings),
    ) -> Result<()> {
        let _operation = tracing::debug_span!("resume");
        let before = guard.record();
        let record = state::after(&before.with_settings(change)?, Event::Started(before.checkpoint))?;
        let _admission = self.admit_all(std::slice::from_ref(&record)).map_err(cannot_resume(&record))?;
        let guest = self.start_and_record(guard, &record).map_err(cannot_resume(&record))?;
        self.install(guard, record, guest);
        self.want_merge(guard.sandbox);
        Ok(())
    }

    fn start_and_record(&self, guard: &SandboxGuard<'_>, record: &SandboxRecord) -> Result<Arc<Guest>> {
        let storage = &self.storage;
        self.check_budget(record.id.as_str())?;
        let _reservation = self.reserve_starts(1)?;
        let _owned = self.ownership.acquire(&record.id, Some(record))?;
        let checkpoint = storage.store.load(record.checkpoint.id)?;
        // Nobody hears from the guest until the catalog says that it runs. Otherwise a power cut would
        // leave it paused, and silently take back what the caller had seen it do.
        let mut may_be_recorded = false;
        let vm = self.runtime.start(&checkpoint, self.team.vm_options(record)?, |vm| {
            guard.note_vm(vm);
            let event =
                (!std::mem::replace(&mut may_be_recorded, true)).then(|| record.event("sandbox.resumed"));
            storage.catalog.save_sandbox(record, None, event.as_ref())
        });
        storage.hot.used(&checkpoint);
        if let Some(error) = vm.as_ref().err().filter(|_| may_be_recorded) {
            let before = guard.record();
            let event = before.event("sandbox.paused").because(format_args!("its resume failed: {error}"));
            // If this fails too, the next daemon finds one of two states that are both whole.
            let _ = storage.catalog.save_sandbox(&before, None, Some(&event));
        }
        Ok(Guest::new(storage, record, vm?, &checkpoint, None))
    }
}
