//! What becomes of a sandbox whose guest has ended by itself.
//!
//! | The guest | The sandbox |
//! |---|---|
//! | rebooted | boots its disk, and runs on |
//! | powered off | is `exited`, with its disk as its checkpoint |
//! | panicked or crashed | is `exited`, with its checkpoint and its flushed disk |
//! | lost its worker | is `interrupted`, with the same |

use std::time::SystemTime;

use forkling_vmm::End;

use crate::catalog::{Durable, Record, Survives};
use crate::engine::Core;
use crate::guest::{Guest, files_only};
use crate::sandbox::{Status, Turn};
use crate::{Result, State};

/// Does nothing for a sandbox whose guest runs, or that has none.
pub(crate) fn note_ending(core: &Core, turn: &mut Turn<'_>) {
    let Status { mut record, guest: Some(guest) } = turn.status() else { return };
    if !guest.worker.has_exited() {
        return;
    }
    let end = guest.worker.wait();
    let (state, mut reason) = guest.explain(&end);
    core.charge(&record.id, &guest);
    let mut console = guest.console.tail();
    let is_reboot = end == End::Reset && guest.has_agent && guest.last_words().is_none();

    if is_reboot || end == End::PowerOff {
        match keep_final_disk(core, &record, &guest, &console) {
            Ok(with_disk) => {
                record = with_disk;
                console.clear();
                turn.supersede_checkpoints();
                // It still counts as running, so that a shutdown waits for the turn and then pauses it.
                turn.set(record.clone(), Some(guest.clone()));
                if is_reboot {
                    tracing::info!("sandbox {} reboots", record.id);
                    match core.check_open().and_then(|()| core.restart(turn, |_| ())) {
                        Ok(()) => return,
                        Err(error) => reason = format!("the guest asked for a reboot; {error}"),
                    }
                }
            }
            Err(error) => {
                tracing::warn!("cannot save the disk of sandbox {}: {error}", record.id);
                guest.worker.flush_leftovers();
            }
        }
    } else {
        guest.worker.flush_leftovers();
    }

    tracing::info!("sandbox {} is {}: {reason:?}", record.id, state.as_str());
    let record = Record { state, reason: Some(reason), ..record };
    // If this is lost, the catalog says running, which the next daemon takes for interrupted.
    if let Err(error) = core.record(&record, Some(&console)) {
        tracing::warn!("cannot record the end of sandbox {}: {error}", record.id);
    }
    turn.set(record, None);
    core.collect.request();
}

/// The guest has given up its memory, so its disk alone becomes the sandbox's checkpoint.
fn keep_final_disk(core: &Core, record: &Record, guest: &Guest, console: &[u8]) -> Result<Record> {
    let checkpoint = files_only(&core.store, guest.worker.final_disk(), guest.has_agent);
    let durable = Durable { id: checkpoint.id(), sealed_at: SystemTime::now() };
    let record = Record { state: State::Running, checkpoint: durable, ..record.clone() };
    core.collect.request();
    core.persist(&checkpoint)?;
    core.catalog.write(Survives::PowerCut, |change| {
        change.add_checkpoint(&checkpoint, durable.sealed_at)?;
        change.remove_flushed_disk(&record.id)?;
        change.update_sandbox(&record, Some(console))
    })?;
    Ok(record)
}
