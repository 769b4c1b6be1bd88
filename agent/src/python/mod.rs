//! Lasting Python interpreters. Each context has one, and one thread that feeds it cells in turn.

mod interpreter;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use forkling_protocol::frame::Kind;
use forkling_protocol::stream::write_frame;
use forkling_protocol::{Eval, Evaluation, Exception, Reply};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use self::interpreter::{Cell, Interpreter};
use crate::child::Child;
use crate::failure::{Context as _, Result};
use crate::server::{Agent, Connection, reply, report};

const DEFAULT_CONTEXT: &str = "default";

/// Asks for a reseed. Unless handled it is ignored, so it cannot kill. `interpreter.py` agrees.
const RESEED_SIGNAL: i32 = libc::SIGURG;

#[derive(Default)]
pub struct Contexts {
    by_name: Mutex<BTreeMap<String, Arc<Context>>>,
}

struct Context {
    /// Never held across anything that blocks: `Start` takes it.
    state: Mutex<State>,
    wake: OwnedFd,
}

#[derive(Default)]
struct State {
    /// A cell stays here, where it can be withdrawn, until the interpreter is ready for it.
    queue: VecDeque<(Connection, Eval)>,
    /// The id of the cell that runs, if one does.
    running: Option<Option<u64>>,
    /// The interpreter, while a cell or a thread that one started may be running in it.
    active: Option<Arc<Child>>,
    /// Whether the next cell must be preceded by a reseed.
    stale: bool,
}

impl Contexts {
    /// An idle interpreter is left asleep until its next cell, so that a fork touches none of it.
    pub fn reseed(&self) {
        for context in self.by_name.lock().values() {
            let mut state = context.state.lock();
            state.stale = true;
            if let Some(child) = state.active.as_ref().filter(|child| child.exit().is_none()) {
                let _ = crate::sys::kill(child.pid.cast_signed(), RESEED_SIGNAL);
            }
        }
    }

    pub fn interrupt(&self, context: Option<&str>, id: Option<u64>) {
        let Some(context) = self.by_name.lock().get(context.unwrap_or(DEFAULT_CONTEXT)).cloned() else {
            return;
        };
        let mut state = context.state.lock();
        if let (Some(running), Some(child)) = (state.running, &state.active)
            && (id.is_none() || id == running)
        {
            // To the group, as a terminal would: the cell may be waiting for a subprocess.
            let _ = child.signal_group(libc::SIGINT);
        } else if let Some(place) = state.queue.iter().position(|(_, eval)| id.is_none() || id == eval.id)
            && let Some((connection, _)) = state.queue.remove(place)
        {
            drop(state);
            let _ = reply(
                &connection,
                &Reply::Evaluated(raised("KeyboardInterrupt", "the code had not started")),
            );
        }
    }
}

/// Queues a cell without blocking. Its context's thread answers the connection.
pub fn submit(agent: &'static Agent, connection: Connection, eval: Eval) -> Result<()> {
    let name = eval.context.as_deref().unwrap_or(DEFAULT_CONTEXT);
    let mut contexts = agent.python.by_name.lock();
    let context = match contexts.get(name) {
        Some(context) => context.clone(),
        None => {
            let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                .context("cannot create an event")?;
            let context = Arc::new(Context { state: Mutex::default(), wake });
            let served = context.clone();
            agent.pool.run(move || served.serve(agent))?;
            contexts.insert(name.to_owned(), context.clone());
            context
        }
    };
    drop(contexts);
    context.state.lock().queue.push_back((connection, eval));
    rustix::io::write(&context.wake, &1u64.to_ne_bytes()).map(drop).context("cannot wake the interpreter")
}

impl Context {
    fn serve(&self, agent: &'static Agent) -> ! {
        // Why the last interpreter ended, if nobody has been told yet.
        let mut unreported = None;
        loop {
            while self.is_idle() {
                let _ = poll(&mut [PollFd::new(&self.wake, PollFlags::IN)], None);
            }
            match Interpreter::start(agent) {
                Ok(mut interpreter) => {
                    unreported = self.feed(&mut interpreter, unreported);
                    interpreter.retire(agent);
                }
                Err(error) => {
                    let first = self.state.lock().queue.pop_front();
                    if let Some((connection, _)) = first {
                        report(&connection, error);
                    }
                }
            }
        }
    }

    fn is_idle(&self) -> bool {
        let _ = rustix::io::read(&self.wake, &mut [0; 8]);
        self.state.lock().queue.is_empty()
    }

    /// Runs cells until the interpreter dies, and returns the reason if that was between cells.
    fn feed(&self, interpreter: &mut Interpreter, mut unreported: Option<String>) -> Option<String> {
        loop {
            while self.is_idle() && interpreter.is_alive() {
                interpreter.idle(self.wake.as_fd());
            }
            if !interpreter.is_alive() {
                return unreported.or_else(|| Some(interpreter.end()));
            }
            interpreter.discard_output();
            let mut state = self.state.lock();
            let Some((connection, eval)) = state.queue.pop_front() else { continue };
            let cell = Cell { code: &eval.code, reseed: std::mem::take(&mut state.stale) };
            state.running = Some(eval.id);
            state.active = Some(interpreter.child.clone());
            drop(state);

            // A cell whose connection is gone runs on, unheard.
            let mut connected = true;
            let mut forward = |kind, bytes: &[u8]| {
                connected = connected && write_frame(&mut &*connection, kind, bytes).is_ok();
            };
            if let Some(reason) = unreported.take() {
                let note =
                    format!("The Python interpreter {reason}. This is a new one, without its variables.\n");
                forward(Kind::STDERR, note.as_bytes());
            }
            let outcome = interpreter.run(&cell, forward);

            let mut state = self.state.lock();
            state.running = None;
            state.active.take_if(|_| outcome.as_ref().is_none_or(|outcome| !outcome.threads));
            drop(state);
            let Some(outcome) = outcome else {
                let text = format!("the interpreter {}; its variables are lost", interpreter.end());
                let _ = reply(&connection, &Reply::Evaluated(raised("InterpreterDied", &text)));
                return None;
            };
            let _ = reply(&connection, &Reply::Evaluated(outcome.evaluation));
        }
    }
}

fn raised(name: &str, value: &str) -> Evaluation {
    let error = Exception { name: name.into(), value: value.into(), traceback: format!("{name}: {value}\n") };
    Evaluation { value: None, error: Some(error) }
}
