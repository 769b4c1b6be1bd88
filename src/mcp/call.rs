//! One use of a tool: the parts of its answer, and its cancellation.

use std::net::Shutdown;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use forkling_protocol::client::{Event, Output};
use forkling_server::Tunnel;
use rmcp::model::{CallToolResult, ContentBlock};

use super::scope::Scope;
use super::texts::{Part, Texts};
use crate::session::Session;

/// What one use of a tool works with.
pub struct Call {
    pub session: Session,
    pub scope: Arc<Scope>,
    pub cancellation: Arc<Cancellation>,
    pub texts: Arc<Texts>,
    /// The last line of output, for reports of progress.
    pub last_line: Arc<Mutex<String>>,
}

impl Call {
    /// A text of any length.
    pub fn text(&self, text: String) -> ContentBlock {
        ContentBlock::text(self.texts.cut(text, Part::Start))
    }

    pub fn said(&self, text: String) -> CallToolResult {
        CallToolResult::success(vec![self.text(text)])
    }

    pub fn collect(&self, output: &mut Output, event: Event<'_>) {
        let (Event::Stdout(bytes) | Event::Stderr(bytes)) = event;
        let end = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(200)..]);
        if let Some(line) = end.rsplit(['\n', '\r']).find(|line| !line.trim().is_empty()) {
            line.clone_into(&mut self.last_line.lock().expect(UNPOISONED));
        }
        output.add(event);
    }

    /// The end of each stream, and then `more`.
    pub fn outcome(&self, output: Output, more: Vec<ContentBlock>, has_failed: bool) -> CallToolResult {
        let [stdout, stderr] = output.text().map(|stream| self.texts.cut(stream, Part::End));
        let streams =
            [stdout, if stderr.is_empty() { stderr } else { format!("[standard error]\n{stderr}") }];
        let content = streams
            .into_iter()
            .filter(|stream| !stream.is_empty())
            .map(ContentBlock::text)
            .chain(more)
            .collect();
        if has_failed { CallToolResult::error(content) } else { CallToolResult::success(content) }
    }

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

/// For a text that is known to be short.
pub fn said(words: impl Into<String>) -> CallToolResult {
    CallToolResult::success(vec![ContentBlock::text(words.into())])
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
