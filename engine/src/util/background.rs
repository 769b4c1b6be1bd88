//! A thread for work that no request should wait for.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

/// Runs its job some time after each request. Requests that come meanwhile are served by the same run.
#[derive(Default)]
pub(crate) struct BackgroundTask {
    signal: Arc<(Mutex<Schedule>, Condvar)>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Schedule {
    /// From a request to its run.
    delay: Duration,
    due: Option<Instant>,
    is_stopped: bool,
}

/// A job that keeps `owner` alive, and calls one of its methods.
pub(crate) fn calling<T>(owner: &Arc<T>, method: fn(&T)) -> impl Fn() + use<T> {
    let owner = owner.clone();
    move || method(&owner)
}

impl BackgroundTask {
    /// Starts the thread. `delay` is the time from a request to its run.
    pub fn start(&self, name: &str, delay: Duration, job: impl Fn() + Send + 'static) -> io::Result<()> {
        self.signal.0.lock().delay = delay;
        let signal = self.signal.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            let (schedule, changed) = &*signal;
            let mut schedule = schedule.lock();
            while !schedule.is_stopped {
                match schedule.due {
                    None => changed.wait(&mut schedule),
                    Some(due) if Instant::now() < due => _ = changed.wait_until(&mut schedule, due),
                    Some(_) => {
                        schedule.due = None;
                        MutexGuard::unlocked(&mut schedule, &job);
                    }
                }
            }
        });
        let thread = thread.map_err(|error| io::Error::other(format!("cannot start a thread: {error}")))?;
        *self.thread.lock() = Some(thread);
        Ok(())
    }

    pub fn request(&self) {
        let delay = self.signal.0.lock().delay;
        self.request_in(delay);
    }

    /// Asks for a run after `delay`, unless one is due sooner.
    pub fn request_in(&self, delay: Duration) {
        let due = Instant::now() + delay;
        let mut schedule = self.signal.0.lock();
        if schedule.due.is_none_or(|sooner| due < sooner) {
            schedule.due = Some(due);
            self.signal.1.notify_one();
        }
    }

    /// Waits for a run that has begun, and starts no other.
    pub fn stop(&self) {
        self.signal.0.lock().is_stopped = true;
        self.signal.1.notify_one();
        if let Some(thread) = self.thread.lock().take() {
            // A panic in the job has been printed already.
            let _ = thread.join();
        }
    }
}
