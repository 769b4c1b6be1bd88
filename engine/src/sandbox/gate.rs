//! Keeps guests from starting behind a shutdown's back.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::Result;

#[derive(Default)]
pub(crate) struct Gate {
    is_closed: AtomicBool,
    /// Read-locked by whatever starts a guest.
    starts: RwLock<()>,
}

impl Gate {
    /// Fails during a shutdown. Otherwise a shutdown does not finish until the result is dropped.
    pub fn enter(&self) -> Result<RwLockReadGuard<'_, ()>> {
        self.check_open()?;
        let starting = self.starts.read();
        self.check_open()?;
        Ok(starting)
    }

    /// Never waits.
    pub fn check_open(&self) -> Result<()> {
        ensure!(!self.is_closed.load(Ordering::SeqCst), conflict!("the daemon is stopping"));
        Ok(())
    }

    pub fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
    }

    pub fn reopen(&self) {
        self.is_closed.store(false, Ordering::SeqCst);
    }

    /// Waits for all who entered before the close.
    pub fn await_starts(&self) -> RwLockWriteGuard<'_, ()> {
        self.starts.write()
    }
}
