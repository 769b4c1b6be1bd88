//! Ending a build from another thread.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::guest::Guest;
use crate::{Error, Result};

/// Any clone ends the build that was given this, and its guest.
#[derive(Clone, Default)]
pub struct Cancel(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    reason: Option<&'static str>,
    guest: Weak<Guest>,
}

impl Cancel {
    pub fn cancel(&self) {
        self.because("the build was cancelled");
    }

    fn because(&self, reason: &'static str) {
        let mut state = self.0.lock();
        state.reason.get_or_insert(reason);
        state.guest.upgrade().inspect(|guest| guest.worker.kill());
    }

    pub(super) fn check(&self) -> Result<()> {
        self.0.lock().reason.map_or(Ok(()), |reason| Err(Error::conflict(reason)))
    }

    pub(super) fn watch(&self, guest: &Arc<Guest>) -> Result<()> {
        self.0.lock().guest = Arc::downgrade(guest);
        self.check()
    }
}

/// The builds that are under way.
#[derive(Default)]
pub(crate) struct Builds(Mutex<Vec<Cancel>>);

impl Builds {
    pub(super) fn enter(&self, cancel: &Cancel) {
        self.0.lock().push(cancel.clone());
    }

    pub(super) fn leave(&self, cancel: &Cancel) {
        let mut all = self.0.lock();
        all.iter().position(|other| Arc::ptr_eq(&other.0, &cancel.0)).map(|index| all.remove(index));
    }

    pub fn stop(&self) {
        self.0.lock().iter().for_each(|cancel| cancel.because("the daemon is stopping"));
    }

    /// Runs `work` unless a build is under way, and lets none begin meanwhile.
    pub fn if_idle(&self, work: impl FnOnce()) {
        let all = self.0.lock();
        all.is_empty().then(work);
    }
}
