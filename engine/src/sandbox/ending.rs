//! What becomes of a sandbox whose guest has ended by itself.
//!
//! | The guest | The sandbox |
//! |---|---|
//! | rebooted | boots its disk, and runs on |
//! | powered off | is `exited`, with its disk as its checkpoint |
//! | panicked or crashed | is `exited`, with its checkpoint and its flushed disk |
//! | lost its worker | is `interrupted`, with the same |

use forkling_vmm::End;

use super::{Event, Guest, SandboxGuard, Sandboxes, state};
use crate::Result;
use crate::model::Cause;
use crate::runtime::files_only;
use crate::storage::Durable;

impl Sandboxes {
    /// Does nothing for a sandbox whose guest runs, or that has none.
    pub(super) fn note_ending(&self, guard: &mut SandboxGuard<'_>) {
        let Some(guest) = guard.sandbox.guest().filter(|guest| guest.worker().has_exited()) else { return };
        let _cause = Cause::daemon(Some("its guest asked for a reboot"));
        let id = guard.record().id;
        let end = guest.worker().wait();
        let mut reason = guest.vm.explain(&end);
        self.charge(&id, &guest);

        let is_reboot = end == End::Reset && guest.vm.has_agent && guest.vm.last_words().is_none();
        let mut is_disk_saved = false;
        if is_reboot || end == End::PowerOff {
            match self.save_final_disk(guard, &guest) {
                Ok(()) => is_disk_saved = true,
                Err(error) => tracing::warn!("cannot save the disk of sandbox {id}: {error}"),
            }
        }
        if !is_disk_saved {
            guest.worker().flush_leftovers();
        } else if is_reboot {
            tracing::info!("sandbox {id} reboots");
            match self.gate.check_open().and_then(|()| self.restart(guard, |_| ())) {
                Ok(()) => return,
                Err(error) => reason = format!("the guest asked for a reboot; {error}"),
            }
        }

        let event = if matches!(end, End::Failed(_)) { Event::Interrupted } else { Event::Exited };
        let record =
            state::after(&guard.record(), event(reason.clone())).expect("a sandbox with a guest is running");
        tracing::info!("sandbox {id} is {}: {reason:?}", record.state.as_str());
        // The console was saved with the disk.
        let console = (!is_disk_saved).then(|| guest.vm.console.tail());
        let event = record.event(&format!("sandbox.{}", record.state.as_str()));
        // If this is lost, the catalog says running, which the next daemon takes for interrupted.
        if let Err(error) = self.storage.catalog.save_sandbox(&record, console.as_deref(), Some(&event)) {
            tracing::warn!("cannot record the end of sandbox {id}: {error}");
        }
        guard.set(record, None);
        self.storage.gc.request();
    }

    /// The guest has given up its memory, so its disk alone becomes the sandbox's checkpoint. The sandbox still counts
    /// as running, so that a shutdown waits for its lock and then pauses it.
    fn save_final_disk(&self, guard: &mut SandboxGuard<'_>, guest: &Guest) -> Result<()> {
        let storage = &self.storage;
        let checkpoint = files_only(&storage.store, guest.worker().final_disk(), guest.vm.has_agent);
        let record = state::after(&guard.record(), Event::Saved(Durable::now(&checkpoint)))?;
        storage.gc.request();
        storage.persist(&checkpoint)?;
        storage.catalog.save_last_state(&record, &checkpoint, &guest.vm.console.tail(), None)?;
        guard.pass_all_seals();
        guard.set(record, guard.sandbox.guest());
        Ok(())
    }
}
