//! Retries a guest's reads while the bucket fails. A page fault cannot report an error, and ending the guest
//! would lose its state.

use std::os::fd::BorrowedFd;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{Error, Result};

const RETRY_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// Retries reads that fail with [`Error::Unavailable`], and keeps the latest cause for other threads to see.
#[derive(Default)]
pub struct ReadRetry(Mutex<Option<String>>);

impl ReadRetry {
    /// Repeats `read` for as long as the bucket fails it, or until `end` shows one of `events`.
    pub fn run(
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
            if poll(&mut [PollFd::new(&end, events)], Some(&RETRY_INTERVAL)) == Ok(1) {
                return outcome;
            }
        }
    }

    /// Why the guest is waiting, if it is.
    pub fn cause(&self) -> Option<String> {
        self.0.lock().clone()
    }
}
