//! Ending a long job, such as a build, from another thread.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Vm;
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

/// The jobs that are under way, and some that have ended.
#[derive(Default)]
pub(crate) struct Jobs(Mutex<Vec<Weak<Cancel>>>);

impl Jobs {
    /// The job counts as under way until the result is dropped.
    pub fn enter(&self, cancel: &Cancel) -> Arc<Cancel> {
        let job = Arc::new(cancel.clone());
        let mut all = self.0.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&job));
        job
    }

    pub fn stop(&self) {
        self.0.lock().iter().filter_map(Weak::upgrade).for_each(|job| job.because("the daemon is stopping"));
    }

    /// Runs `work` unless a job is under way, and lets none begin meanwhile.
    pub fn if_idle(&self, work: impl FnOnce()) {
        let all = self.0.lock();
        if all.iter().all(|job| job.strong_count() == 0) {
            work();
        }
    }
}
