//! Saves running guests' memory and disk, so that a crash takes back little.
//!
//! A recovery point is the sandbox's durable checkpoint. It has no place in the tree, and the next one replaces it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkling_snapshot::LayerId;
use parking_lot::Mutex;

use crate::sandbox::{Guest, Running, Sandbox, Sandboxes, WHILE_BUSY};
use crate::util::on_threads;

const AT_ONCE: usize = 4;
/// So many of the latest keep their new layer in RAM, for a fork that may follow. Their guests have the same pages.
const KEPT_IN_RAM: usize = 8;
/// For so many looks after a save, the heap is trimmed. By the last, the new layers have been compressed.
const TRIMS: u32 = 3;

pub(super) struct RecoveryPoints {
    sandboxes: Arc<Sandboxes>,
    /// How long a guest must have been quiet.
    delay: Duration,
    /// The latest is last.
    in_ram: Mutex<VecDeque<LayerId>>,
    trims_left: Mutex<u32>,
}

impl RecoveryPoints {
    pub fn new(sandboxes: Arc<Sandboxes>, delay: Duration) -> Self {
        Self { sandboxes, delay, in_ram: Mutex::default(), trims_left: Mutex::default() }
    }

    /// The time between two looks, by which a guest is saved at most twice the delay after its last work.
    pub fn interval(&self) -> Duration {
        self.delay.min(WHILE_BUSY) / 2
    }

    /// Saves those that are due.
    pub fn look(&self, mut running: Vec<Running>) {
        running.retain(|(_, guest)| {
            guest.progress.lock().look(Instant::now(), guest.worker().cpu_time(), guest.journal.flushes());
            self.is_due(guest)
        });
        on_threads(AT_ONCE, &running, |(sandbox, guest)| self.save(sandbox, guest));
        let mut trims_left = self.trims_left.lock();
        if !running.is_empty() {
            *trims_left = TRIMS;
        } else if *trims_left > 0 {
            *trims_left -= 1;
            self.sandboxes.storage.store.trim_heap();
        }
    }

    fn is_due(&self, guest: &Guest) -> bool {
        let mut progress = guest.progress.lock();
        if guest.vm.console.is_taken() {
            progress.note_activity();
        }
        progress.is_due(Instant::now(), self.delay)
    }

    fn save(&self, sandbox: &Arc<Sandbox>, guest: &Arc<Guest>) {
        match self.sandboxes.save_recovery_point(sandbox, guest, || self.is_due(guest)) {
            Ok(saved) => {
                let mut in_ram = self.in_ram.lock();
                in_ram.extend(saved.and_then(|checkpoint| checkpoint.memory.newest_layer()));
                if in_ram.len() > KEPT_IN_RAM
                    && let Some(oldest) = in_ram.pop_front()
                {
                    self.sandboxes.storage.store.release_from_ram(oldest);
                }
            }
            Err(error) => {
                guest.progress.lock().note_failure(Instant::now());
                if !guest.worker().has_exited() {
                    let id = sandbox.record().id;
                    tracing::warn!("cannot save a recovery point of sandbox {id}: {error}");
                }
            }
        }
    }
}
