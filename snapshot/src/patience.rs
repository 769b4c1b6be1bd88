//! Has a guest wait out a bucket that fails. Ending it would lose its state, and it cannot be told "later".

use std::os::fd::BorrowedFd;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{Error, Result};

const PAUSE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

#[derive(Default)]
pub struct Patience(Mutex<Option<String>>);

impl Patience {
    /// Repeats `read` for as long as the bucket fails it, or until `end` shows one of `events`.
    pub fn outlast(
        &self,
        end: BorrowedFd<'_>,
        events: PollFlags,
        mut read: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        loop {
            let outcome = read();
            let Err(Error::Unavailable(cause)) = &outcome else {
                *self.0.lock() = None;
                return outcome;
            };
            if self.0.lock().replace(cause.clone()).is_none() {
                tracing::warn!("a guest waits for a page: {cause}");
            }
            if poll(&mut [PollFd::new(&end, events)], Some(&PAUSE)) == Ok(1) {
                return outcome;
            }
        }
    }

    /// Why the guest is waiting, if it is.
    pub fn cause(&self) -> Option<String> {
        self.0.lock().clone()
    }
}
