//! One context: a queue of cells, and the thread that feeds them in turn to an interpreter it keeps alive.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use forkling_protocol::frame::Kind;
use forkling_protocol::stream::write_frame;
use forkling_protocol::{ContextInfo, Error, Eval, Evaluation, Exception, FailureKind, Language, Reply};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::process::Interpreter;
use super::runner::{self, Env};
use crate::answer::{Connection, Context as _, Result, failure, has_hung_up, reply, report};
use crate::child::{Child, Children};
use crate::pool;

/// Asks for a reseed. Unless handled it is ignored, so it cannot kill. `generators.py` and `interpreter.js` agree.
const RESEED_SIGNAL: i32 = libc::SIGURG;

pub struct Context {
    pub info: ContextInfo,
    /// Never held across anything that blocks: the request `Start` takes it.
    state: Mutex<State>,
    wake: OwnedFd,
}

pub enum Job {
    Cell(Eval),
    /// Waits for an interpreter. If a context's first does not start, the context goes.
    Start {
        env: Env,
        is_first: bool,
    },
}

#[derive(Default)]
struct State {
    /// A cell stays here, where it can be withdrawn, until the interpreter is ready for it.
    queue: VecDeque<(Connection, Job)>,
    /// The interpreter, from when it is ready until it has ended or been told to.
    process: Option<Arc<Child>>,
    running: Option<Running>,
    /// Whether a thread that a cell started may be running.
    threads: bool,
    /// Whether the next cell must be preceded by a reseed.
    stale: bool,
    closed: bool,
}

struct Running {
    id: Option<u64>,
    interruptible: bool,
    interrupted: bool,
}

impl State {
    fn signal_group(&self, signal: i32) {
        if let Some(child) = self.process.as_ref().filter(|child| child.exit().is_none()) {
            let _ = child.signal_group(signal);
        }
    }

    fn deliver_interrupt(&self) {
        if self.running.as_ref().is_some_and(|running| running.interruptible && running.interrupted) {
            // To the group, as a terminal would: the cell may be waiting for a subprocess.
            self.signal_group(libc::SIGINT);
        }
    }
}

impl Context {
    pub fn open(children: &'static Children, info: ContextInfo) -> Result<Arc<Self>> {
        let wake =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).context("cannot create an event")?;
        let context = Arc::new(Self { info, state: Mutex::default(), wake });
        let served = context.clone();
        pool::run(move || served.serve(children)).map(|()| context)
    }

    pub fn queue(&self, connection: Connection, job: Job) -> Result<()> {
        let mut state = self.state.lock();
        if state.closed {
            return Err(missing(&self.info.id));
        }
        state.queue.push_back((connection, job));
        drop(state);
        self.wake();
        Ok(())
    }

    /// An idle Python is left asleep until its next cell, so that a fork touches none of it.
    pub fn reseed(&self) {
        let mut state = self.state.lock();
        state.stale = true;
        let is_active = match self.info.language {
            Language::Python => state.running.is_some() || state.threads,
            // A timer can run code at any time.
            Language::Javascript | Language::Typescript => true,
            // A trap would cut a cell's `wait` or `read` short. R has no handlers, and Java nothing to seed.
            Language::Bash | Language::R | Language::Java => false,
        };
        if let Some(child) = state.process.as_ref().filter(|child| is_active && child.exit().is_none()) {
            let _ = crate::sys::kill(child.pid.cast_signed(), RESEED_SIGNAL);
        }
    }

    /// Interrupts or withdraws a cell, and returns whether there was one.
    pub fn interrupt(&self, id: Option<u64>) -> bool {
        let is_meant = |other| id.is_none() || id == other;
        let mut state = self.state.lock();
        if let Some(running) = state.running.as_mut().filter(|running| is_meant(running.id)) {
            running.interrupted = true;
            state.deliver_interrupt();
            return true;
        }
        let place =
            state.queue.iter().position(|(_, job)| matches!(job, Job::Cell(eval) if is_meant(eval.id)));
        let Some((connection, _)) = place.and_then(|place| state.queue.remove(place)) else { return false };
        drop(state);
        let _ = reply(&connection, &withdrawn());
        true
    }

    /// One that is still starting is left to do so, as it holds nothing yet.
    pub fn stop_interpreter(&self) {
        let mut state = self.state.lock();
        state.signal_group(libc::SIGKILL);
        state.process = None;
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().closed
    }

    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        let waiting = std::mem::take(&mut state.queue);
        drop(state);
        self.stop_interpreter();
        self.wake();
        waiting.iter().for_each(|(connection, _)| report(connection, missing(&self.info.id)));
    }

    fn wake(&self) {
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    fn is_idle(&self) -> bool {
        let _ = rustix::io::read(&self.wake, &mut [0; 8]);
        let state = self.state.lock();
        state.queue.is_empty() && !state.closed
    }

    fn serve(&self, children: &'static Children) {
        // Why the last interpreter ended, if nobody has been told yet.
        let mut unreported = None;
        loop {
            while self.is_idle() {
                let _ = poll(&mut [PollFd::new(&self.wake, PollFlags::IN)], None);
            }
            let state = self.state.lock();
            let env = match state.queue.front() {
                _ if state.closed => return,
                Some((_, Job::Start { env, .. })) => env.clone(),
                Some((_, Job::Cell(eval))) => eval.lasting_env().clone(),
                None => Env::new(),
            };
            drop(state);
            match Interpreter::start(children, &self.info, env) {
                Ok(mut interpreter) => {
                    self.state.lock().process = Some(interpreter.child.clone());
                    unreported = self.feed(&mut interpreter, unreported);
                    let mut state = self.state.lock();
                    state.process = None;
                    state.threads = false;
                    drop(state);
                    interpreter.retire();
                }
                Err(error) => {
                    let first = self.state.lock().queue.pop_front();
                    let Some((connection, job)) = first else { continue };
                    if matches!(job, Job::Start { is_first: true, .. }) {
                        self.close();
                    }
                    report(&connection, error);
                }
            }
        }
    }

    /// Runs cells until the interpreter ends, and returns the reason if it died between cells.
    fn feed(&self, interpreter: &mut Interpreter, mut unreported: Option<String>) -> Option<String> {
        loop {
            while self.is_idle() && interpreter.is_alive() {
                interpreter.idle(self.wake.as_fd());
            }
            interpreter.discard_output();
            let mut state = self.state.lock();
            if state.closed || state.process.is_none() {
                state.signal_group(libc::SIGKILL);
                return None;
            }
            if !interpreter.is_alive() {
                drop(state);
                return unreported.or_else(|| Some(interpreter.end()));
            }
            match state.queue.pop_front() {
                // An `Interrupt` has a connection of its own and may come late, or after a pause never.
                // Checking under the lock means that one sent after the hang-up cannot miss the cell.
                Some((connection, Job::Cell(_))) if has_hung_up(&connection) => {}
                Some((connection, Job::Cell(eval))) => {
                    let reseed = std::mem::take(&mut state.stale);
                    let interruptible = eval.notebook.is_none();
                    state.running = Some(Running { id: eval.id, interruptible, interrupted: false });
                    drop(state);
                    self.run(interpreter, &connection, &eval, reseed, unreported.take())?;
                }
                Some((connection, Job::Start { .. })) => {
                    drop(state);
                    unreported = None;
                    let _ = reply(&connection, &Reply::Context(self.info.clone()));
                }
                None => {}
            }
        }
    }

    /// Gives nothing if the interpreter ended.
    fn run(
        &self,
        interpreter: &mut Interpreter,
        connection: &Connection,
        eval: &Eval,
        reseed: bool,
        last_death: Option<String>,
    ) -> Option<()> {
        if eval.notebook.is_some() {
            interpreter.count += 1;
            let _ = reply(connection, &Reply::Began { count: interpreter.count });
        }
        // A cell whose connection is gone runs on, unheard.
        let mut connected = true;
        let mut forward = |kind, bytes: &[u8]| {
            if kind == runner::INTERRUPTIBLE {
                let mut state = self.state.lock();
                state.running.iter_mut().for_each(|running| running.interruptible = true);
                state.deliver_interrupt();
            } else {
                connected = connected && write_frame(&mut &**connection, kind, bytes).is_ok();
            }
        };
        if let Some(reason) = last_death {
            let name = runner::name(self.info.language);
            let note =
                format!("The {name} interpreter {reason}. This is a new one, without its variables.\n");
            forward(Kind::STDERR, note.as_bytes());
        }
        let outcome = interpreter.run(eval, reseed, forward);

        let mut state = self.state.lock();
        state.running = None;
        state.threads = outcome.as_ref().is_some_and(|outcome| outcome.threads);
        let was_stopped = state.process.is_none();
        drop(state);
        let (answer, lives) = match outcome {
            Some(outcome) => (Reply::Evaluated(outcome.evaluation), Some(())),
            None if was_stopped => (raised("ContextStopped", "the context was restarted or removed"), None),
            None => {
                let text = format!("the interpreter {}; its variables are lost", interpreter.end());
                (raised("InterpreterDied", &text), None)
            }
        };
        let _ = reply(connection, &answer);
        lives
    }
}

pub fn missing(id: &str) -> Error {
    failure(FailureKind::NotFound, format!("the sandbox has no context {id:?}"))
}

/// The answer to a cell that was interrupted before its turn.
pub fn withdrawn() -> Reply {
    raised("KeyboardInterrupt", "the code had not started")
}

fn raised(name: &str, value: &str) -> Reply {
    let error = Exception { name: name.into(), value: value.into(), traceback: format!("{name}: {value}\n") };
    Reply::Evaluated(Evaluation { value: None, error: Some(error) })
}
