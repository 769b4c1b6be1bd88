//! A thread for work that no request should wait for.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::{Error, Result};

/// Runs its job some time after each request. Requests that come meanwhile are served by the same run.
#[derive(Default)]
pub(crate) struct Chore {
    signal: Arc<(Mutex<Wanted>, Condvar)>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Wanted {
    #[default]
    Nothing,
    Run,
    Exit,
}

impl Chore {
    pub fn start(&self, name: &str, delay: Duration, job: impl Fn() + Send + 'static) -> Result<()> {
        let signal = self.signal.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            let (wanted, changed) = &*signal;
            loop {
                let mut wanted = wanted.lock();
                changed.wait_while(&mut wanted, |wanted| *wanted == Wanted::Nothing);
                changed.wait_while_for(&mut wanted, |wanted| *wanted == Wanted::Run, delay);
                if *wanted == Wanted::Exit {
                    return;
                }
                *wanted = Wanted::Nothing;
                drop(wanted);
                job();
            }
        });
        *self.thread.lock() =
            Some(thread.map_err(|error| Error::failed(format!("cannot start a thread: {error}")))?);
        Ok(())
    }

    pub fn request(&self) {
        let mut wanted = self.signal.0.lock();
        if *wanted == Wanted::Nothing {
            *wanted = Wanted::Run;
            self.signal.1.notify_one();
        }
    }

    /// Waits for a run that has begun, and starts no other.
    pub fn stop(&self) {
        *self.signal.0.lock() = Wanted::Exit;
        self.signal.1.notify_one();
        if let Some(thread) = self.thread.lock().take() {
            // A panic in the job has been printed already.
            let _ = thread.join();
        }
    }
}
