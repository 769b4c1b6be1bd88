//! Carries a client's cancellation to the thread that works on its call.

use std::net::{Shutdown, TcpStream};
use std::sync::{Condvar, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

/// For what was told to stop, before its connection is cut.
const GRACE: Duration = Duration::from_secs(30);
const UNPOISONED: &str = "nothing panics while it holds the lock";

/// Belongs to one call.
#[derive(Default)]
pub struct Cancellation {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Clone, Copy, Default)]
struct State {
    is_cancelled: bool,
    is_finished: bool,
}

impl Cancellation {
    pub fn cancel(&self) {
        self.update(|state| state.is_cancelled = true);
    }

    pub fn is_cancelled(&self) -> bool {
        self.state.lock().expect(UNPOISONED).is_cancelled
    }

    pub fn check(&self) -> Result<()> {
        ensure!(!self.is_cancelled(), "the call was cancelled");
        Ok(())
    }

    /// Runs `work`, which waits on `stream`. Calls `stop` if the call is cancelled or `limit` passes first.
    pub fn supervise<T>(
        &self,
        stream: &TcpStream,
        limit: Duration,
        stop: impl FnOnce() + Send,
        work: impl FnOnce() -> T,
    ) -> T {
        thread::scope(|scope| {
            scope.spawn(|| {
                if self.wait(limit, |state| state.is_finished || state.is_cancelled).is_finished {
                    return;
                }
                stop();
                if !self.wait(GRACE, |state| state.is_finished).is_finished {
                    let _ = stream.shutdown(Shutdown::Both);
                }
            });
            let outcome = work();
            self.update(|state| state.is_finished = true);
            outcome
        })
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock().expect(UNPOISONED));
        self.changed.notify_all();
    }

    fn wait(&self, limit: Duration, until: impl Fn(&State) -> bool) -> State {
        let state = self.state.lock().expect(UNPOISONED);
        *self.changed.wait_timeout_while(state, limit, |state| !until(state)).expect(UNPOISONED).0
    }
}
