//! One sandbox in RAM, and the lock that its operations take.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use forkling_snapshot::Merge;
use parking_lot::{Mutex, MutexGuard};

use super::Guest;
use crate::runtime::Vm;
use crate::storage::SandboxRecord;
use crate::{Error, Result};

pub(crate) struct Sandbox {
    /// Held for a whole operation, so that operations never interleave.
    operation: Mutex<Guarded>,
    /// Held only for an instant, so that listings never wait. Changed only through a [`SandboxGuard`].
    status: Mutex<Status>,
    /// Set before the guest has answered, so that a removal need not wait for one that never does.
    latest_vm: Mutex<Weak<Vm>>,
    pub(super) merge: Mutex<NextMerge>,
}

#[derive(Default)]
struct Guarded {
    is_removed: bool,
    /// Counts the sandbox's seals.
    seals: u64,
    /// Seals up to this count are behind the checkpoint that the sandbox falls back to.
    superseded: u64,
}

#[derive(Clone)]
pub(crate) struct Status {
    pub record: SandboxRecord,
    /// Present exactly while the state is `Running`.
    pub guest: Option<Arc<Guest>>,
}

/// How far a sandbox's next merge has come.
#[derive(Default)]
pub(super) enum NextMerge {
    #[default]
    Unneeded,
    /// Its last pause, at this time, found one worthwhile.
    Needed(Instant),
    /// It has been resumed since.
    Wanted,
    Written(Merge),
}

/// The right to change a sandbox.
pub(crate) struct SandboxGuard<'a> {
    pub sandbox: &'a Arc<Sandbox>,
    guarded: MutexGuard<'a, Guarded>,
}

impl Sandbox {
    pub(super) fn new(record: SandboxRecord) -> Arc<Self> {
        Arc::new(Self {
            operation: Mutex::default(),
            status: Status { record, guest: None }.into(),
            latest_vm: Mutex::default(),
            merge: Mutex::default(),
        })
    }

    pub fn status(&self) -> Status {
        self.status.lock().clone()
    }

    pub fn record(&self) -> SandboxRecord {
        self.status.lock().record.clone()
    }

    pub fn guest(&self) -> Option<Arc<Guest>> {
        self.status.lock().guest.clone()
    }

    pub fn is_running(&self) -> bool {
        self.status.lock().guest.is_some()
    }

    /// Whether `guest` is still the sandbox's.
    pub fn runs(&self, guest: &Arc<Guest>) -> bool {
        self.guest().is_some_and(|own| Arc::ptr_eq(&own, guest))
    }

    /// Fails once the sandbox has been removed.
    pub(super) fn lock(self: &Arc<Self>) -> Result<SandboxGuard<'_>> {
        self.guard(self.operation.lock())
    }

    /// Gives nothing if another operation holds the lock for all of `timeout`.
    pub fn lock_within(self: &Arc<Self>, timeout: Duration) -> Option<Result<SandboxGuard<'_>>> {
        self.operation.try_lock_for(timeout).map(|guarded| self.guard(guarded))
    }

    fn guard<'a>(self: &'a Arc<Self>, guarded: MutexGuard<'a, Guarded>) -> Result<SandboxGuard<'a>> {
        if guarded.is_removed {
            return Err(Error::not_found(format!("sandbox {} was removed", self.record().label())));
        }
        Ok(SandboxGuard { sandbox: self, guarded })
    }

    /// Ends the guest that runs or is starting, and with it any operation that is stuck on it.
    pub(super) fn kill_latest_vm(&self) {
        if let Some(vm) = self.latest_vm.lock().upgrade() {
            vm.worker.kill();
        }
    }
}

impl SandboxGuard<'_> {
    pub fn status(&self) -> Status {
        self.sandbox.status()
    }

    pub fn record(&self) -> SandboxRecord {
        self.sandbox.record()
    }

    pub(super) fn set(&self, record: SandboxRecord, guest: Option<Arc<Guest>>) {
        *self.sandbox.status.lock() = Status { record, guest };
    }

    pub(super) fn note_vm(&self, vm: &Arc<Vm>) {
        *self.sandbox.latest_vm.lock() = Arc::downgrade(vm);
    }

    /// The number of a new seal.
    pub(super) fn count_seal(&mut self) -> u64 {
        self.guarded.seals += 1;
        self.guarded.seals
    }

    /// Whether the sandbox already falls back to that seal or to a later state.
    pub(super) fn has_passed(&self, seal: u64) -> bool {
        seal <= self.guarded.superseded
    }

    pub(super) fn pass(&mut self, seal: u64) {
        self.guarded.superseded = seal;
    }

    /// Notes that the sandbox now stands at its durable checkpoint, whatever seals are still being saved.
    pub(super) fn pass_all_seals(&mut self) {
        self.pass(self.guarded.seals);
    }

    pub(super) fn mark_removed(&mut self) {
        self.guarded.is_removed = true;
        self.sandbox.status.lock().guest = None;
    }
}
