//! Ending a long job, such as a build, from another thread.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::guest::Guest;
use crate::{Error, Result};

/// Any clone ends the job that was given this.
#[derive(Clone, Default)]
pub struct Cancel(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    reason: Option<&'static str>,
    guest: Weak<Guest>,
}

impl Cancel {
    pub fn cancel(&self) {
        self.because("it was cancelled");
    }

    fn because(&self, reason: &'static str) {
        let mut state = self.0.lock();
        state.reason.get_or_insert(reason);
        state.guest.upgrade().inspect(|guest| guest.worker.kill());
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.0.lock().reason.map_or(Ok(()), |reason| Err(Error::conflict(reason)))
    }

    /// The guest is ended too.
    pub(crate) fn watch(&self, guest: &Arc<Guest>) -> Result<()> {
        self.0.lock().guest = Arc::downgrade(guest);
        self.check()
    }
}

/// The jobs that are under way.
#[derive(Default)]
pub(crate) struct Jobs(Mutex<Vec<Cancel>>);

/// Its job counts as under way until this is dropped.
pub(crate) struct Entered<'a>(&'a Jobs, Cancel);

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        let mut all = self.0.0.lock();
        all.iter().position(|other| Arc::ptr_eq(&other.0, &self.1.0)).map(|index| all.remove(index));
    }
}

impl Jobs {
    pub fn enter(&self, cancel: &Cancel) -> Entered<'_> {
        self.0.lock().push(cancel.clone());
        Entered(self, cancel.clone())
    }

    pub fn stop(&self) {
        self.0.lock().iter().for_each(|cancel| cancel.because("the daemon is stopping"));
    }

    /// Runs `work` unless a job is under way, and lets none begin meanwhile.
    pub fn if_idle(&self, work: impl FnOnce()) {
        let all = self.0.lock();
        all.is_empty().then(work);
    }
}
