//! One use of a tool: the parts of its answer, and its cancellation.

use forkling_server::Tunnel;
use std::net::Shutdown;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use rmcp::model::{CallToolResult, ContentBlock};

use super::scope::Scope;
use crate::session::Session;

/// The most text in one part of an answer, which has to fit a model's context.
pub const MAX_TEXT: usize = 64 << 10;

/// What one use of a tool works with.
pub struct Call {
    pub session: Session,
    pub scope: Arc<Scope>,
    pub cancellation: Arc<Cancellation>,
}

impl Call {
    /// Every sandbox or checkpoint that the model names goes through here, and is used by its id from then on.
    pub fn find(&self, reference: &str) -> Result<String> {
        let id = self.scope.find(&self.session, reference)?;
        // That may have waited for a daemon to start.
        self.cancellation.check()?;
        Ok(id)
    }

    /// The daemon cannot stop halfway through making something. After a cancellation nobody learns the ids, so it goes.
    pub fn undo_if_cancelled(&self, made: &[&str]) -> Result<()> {
        if self.cancellation.is_cancelled() {
            made.iter().try_for_each(|id| self.scope.remove(&self.session, id))?;
        }
        self.cancellation.check()
    }
}

pub fn text(text: impl Into<String>) -> ContentBlock {
    let mut text = text.into();
    if text.len() > MAX_TEXT {
        let end = text.floor_char_boundary(MAX_TEXT);
        let whole = text.len();
        text.replace_range(end.., &format!("\n[{} more bytes left out]", whole - end));
    }
    ContentBlock::text(text)
}

pub fn said(words: impl Into<String>) -> CallToolResult {
    CallToolResult::success(vec![text(words)])
}

/// For what was told to stop, before its connection is cut.
const GRACE: Duration = Duration::from_secs(30);
const UNPOISONED: &str = "nothing panics while it holds the lock";

/// Carries a client's cancellation to the thread that works on its call.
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
        stream: &Tunnel,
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
