//! Ending a long job, such as a build, from another thread.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::vm::Vm;
use crate::{Error, Result};

/// Any clone ends the job that was given this.
#[derive(Clone, Default)]
pub struct Cancel(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    reason: Option<&'static str>,
    vm: Weak<Vm>,
}

impl Cancel {
    /// Ends the work that was given this.
    pub fn cancel(&self) {
        self.because("it was cancelled");
    }

    fn because(&self, reason: &'static str) {
        let mut state = self.0.lock();
        state.reason.get_or_insert(reason);
        if let Some(vm) = state.vm.upgrade() {
            vm.worker.kill();
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.0.lock().reason.map_or(Ok(()), |reason| Err(Error::conflict(reason)))
    }

    /// Has a cancellation end `vm` too.
    pub(crate) fn watch(&self, vm: &Arc<Vm>) -> Result<()> {
        self.0.lock().vm = Arc::downgrade(vm);
        self.check()
    }
}

/// The jobs that are under way.
#[derive(Default)]
pub(crate) struct Jobs(Mutex<Vec<Cancel>>);

/// Its job counts as under way until this is dropped.
pub(crate) struct JobGuard<'a>(&'a Jobs, Cancel);

impl Drop for JobGuard<'_> {
    fn drop(&mut self) {
        let mut all = self.0.0.lock();
        if let Some(index) = all.iter().position(|other| Arc::ptr_eq(&other.0, &self.1.0)) {
            all.remove(index);
        }
    }
}

impl Jobs {
    pub fn enter(&self, cancel: &Cancel) -> JobGuard<'_> {
        self.0.lock().push(cancel.clone());
        JobGuard(self, cancel.clone())
    }

    pub fn stop(&self) {
        self.0.lock().iter().for_each(|cancel| cancel.because("the daemon is stopping"));
    }

    /// Runs `work` unless a job is under way, and lets none begin meanwhile.
    pub fn if_idle(&self, work: impl FnOnce()) {
        let all = self.0.lock();
        if all.is_empty() {
            work();
        }
    }
}
