//! Growing: pause, give the checkpoint more memory and disk, and run on.
//!
//! The new room reads as zeros. Each start tells the agent what the machine has, and it takes up what it lacks. So a
//! sandbox has grown as soon as that checkpoint is durable, wherever and however often it is then started.

use std::sync::Arc;

use forkling_snapshot::Checkpoint;

use super::{Event, PauseCause, Sandbox, SandboxGuard, Sandboxes, Status, state};
use crate::runtime::{Saved, VmOptions};
use crate::storage::{Durable, SandboxRecord, Survives};
use crate::{GrowOptions, Result, SandboxInfo, Shape, State};

impl Sandboxes {
    /// A running sandbox runs on, and a paused one stays paused. If it is refused, nothing has changed.
    pub fn grow(&self, sandbox: &Arc<Sandbox>, options: GrowOptions) -> Result<SandboxInfo> {
        let _open = self.gate.enter()?;
        let mut guard = self.lock(sandbox)?;
        let Status { record, guest } = guard.status();
        ensure!(guest.is_some() || record.state == State::Paused, record.refusal());
        let mut grow = || {
            let shape = options.applied_to(record.shape)?;
            if shape == record.shape {
                return Ok(());
            }
            let gains_memory = shape.memory_bytes > record.shape.memory_bytes;
            let Some(guest) = &guest else {
                self.check_paused_can_grow(&record, gains_memory)?;
                return self.store_grown(&guard, shape);
            };
            guest.vm.check_growth(gains_memory)?;
            // What would refuse the start must do so before the pause.
            self.check_budget(record.id.as_str())?;
            let _admission = self.admit_guests(&record.project, vec![(record.id.clone(), shape)])?;
            let _reservation = self.reserve_starts(1)?;
            self.pause(&mut guard, PauseCause::Replaced)?;
            let stored = self.store_grown(&guard, shape);
            self.restart(&mut guard, |_| ()).and(stored)?;
            sandbox.guest().map_or(Ok(()), |guest| guest.vm.check_growth(false))
        };
        grow().map_err(|error| error.during(format_args!("cannot grow sandbox {}", record.label())))?;
        Ok(guard.record().info())
    }

    /// Asks a hidden copy. A sandbox that has only files will boot, in any shape.
    fn check_paused_can_grow(&self, record: &SandboxRecord, gains_memory: bool) -> Result<()> {
        let checkpoint = self.storage.store.load(record.checkpoint.id)?;
        if checkpoint.memory.size() == 0 {
            return Ok(());
        }
        let _reservation = self.reserve_starts(1)?;
        self.runtime
            .start(&checkpoint, VmOptions::hidden(record.shape), |_| Ok(()))?
            .check_growth(gains_memory)
    }

    fn store_grown(&self, guard: &SandboxGuard<'_>, shape: Shape) -> Result<()> {
        let storage = &self.storage;
        let before = guard.record();
        let Checkpoint { memory, disk, state, .. } = &*storage.store.load(before.checkpoint.id)?;
        let (saved, machine) = Saved::decode(state)?;
        let memory = if machine.is_some() { memory.grown(shape.memory_bytes) } else { memory.clone() };
        let machine = machine.map(|machine| machine.with_memory(shape.memory_bytes)).transpose()?;
        let grown = storage.store.checkpoint(memory, disk.grown(shape.disk_bytes), saved.encode(machine));
        let record = state::after(&before, Event::Saved(Durable { id: grown.id(), ..before.checkpoint }))?;
        let record = SandboxRecord { shape, ..record };

        let _owned = self.ownership.acquire(&record.id, Some(&record))?;
        storage.gc.request();
        storage.persist(&grown)?;
        let recorded = storage.catalog.write(Survives::PowerCut, |change| {
            change.add_checkpoint(&grown, record.checkpoint.sealed_at)?;
            change.update_sandbox(&record, None)?;
            change.log(&record.event("sandbox.updated").because(format_args!("it has grown to {shape}")))
        });
        recorded.inspect_err(|_| storage.catalog.undo(&before))?;
        storage.hot.used(&grown);
        self.runtime.workers.drop_kept(&record.id);
        self.publish(guard, record, None);
        Ok(())
    }
}
