//! One process that runs a context's cells, and the frames exchanged with it.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkling_protocol::frame::{self, CHUNK, Kind};
use forkling_protocol::{Command, ContextInfo, Eval, Evaluation, Exit, FailureKind, Language};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use serde::Deserialize;

use super::runner::{self, Cell, Env};
use crate::answer::{Context, Result, failure};
use crate::child::{Child, Children, PRESETS};
use crate::outlet::Outlets;
use crate::{pool, users};

/// Sent once at start-up, and after each cell.
#[derive(Deserialize)]
pub struct Outcome {
    pub evaluation: Evaluation,
    /// Whether Python code may run on between cells.
    #[serde(default)]
    pub threads: bool,
}

pub struct Interpreter {
    pub child: Arc<Child>,
    /// How many notebook cells it has been given.
    pub count: u64,
    language: Language,
    /// Whether a cell has seeded Bash's or R's generator. The other runners keep track of theirs.
    is_seeded: bool,
    /// The sandbox's variables that it has been given.
    env: Env,
    control: UnixStream,
    received: Vec<u8>,
    outlets: Outlets,
}

impl Interpreter {
    /// Returns once it is ready for a cell.
    pub fn start(children: &Children, info: &ContextInfo, env: Env) -> Result<Self> {
        let language = info.language;
        let argv = runner::install(language, &env)?;
        let root = users::find(None)?;
        let mut outlets = Outlets::default();
        let (control, theirs) = UnixStream::pair().context("cannot create a socket")?;
        let stdout = outlets.pipe(Kind::STDOUT, &root)?;
        let stdio = [OwnedFd::from(theirs).into(), stdout, outlets.pipe(Kind::STDERR, &root)?];
        let command = Command { argv, env: env.clone(), cwd: Some(info.cwd.clone()), ..Command::default() };
        let child = children.spawn(&command, &root, stdio, PRESETS)?;

        let mut interpreter =
            Self { child, count: 0, language, is_seeded: false, env, control, received: Vec::new(), outlets };
        let mut said = Vec::new();
        let keep = |_, bytes: &[u8]| said.extend(bytes.iter().take(4096 - said.len()));
        if interpreter.receive(keep).is_none() {
            let name = runner::name(language);
            let message =
                format!("{name} {} as it started. {}", interpreter.end(), String::from_utf8_lossy(&said));
            return Err(failure(FailureKind::Other, message.trim_end()));
        }
        Ok(interpreter)
    }

    pub fn is_alive(&self) -> bool {
        self.child.exit().is_none()
    }

    /// Sleeps until `wake` is readable, the process ends, or something in the background prints.
    pub fn idle(&mut self, wake: BorrowedFd<'_>) {
        self.outlets.wait(&[wake, self.child.exited.as_fd()], None);
        self.discard_output();
    }

    pub fn discard_output(&mut self) {
        self.outlets.drain(|_, _| {});
    }

    /// `sink` gets the output and the runner's frames. Gives nothing if the interpreter is of no more use.
    pub fn run(&mut self, eval: &Eval, reseed: bool, sink: impl FnMut(Kind, &[u8])) -> Option<Outcome> {
        let mut lasting_env = Env::new();
        for (name, value) in eval.lasting_env() {
            if self.env.insert(name.clone(), value.clone()).as_ref() != Some(value) {
                lasting_env.insert(name.clone(), value.clone());
            }
        }
        let env = eval.notebook.as_ref().map(|notebook| &notebook.env);
        let cell = Cell { code: &eval.code, reseed: reseed && !self.is_seeded, lasting_env, env };
        self.is_seeded |= runner::seeds(self.language, &eval.code);
        self.control.write_all(&cell.encode(self.language).ok()?).ok()?;
        self.receive(sink)
    }

    fn receive(&mut self, mut sink: impl FnMut(Kind, &[u8])) -> Option<Outcome> {
        loop {
            self.outlets.wait(&[self.control.as_fd(), self.child.exited.as_fd()], None);
            let alive = self.is_alive();
            self.received.reserve(CHUNK);
            let read = recv(&self.control, spare_capacity(&mut self.received), RecvFlags::DONTWAIT);
            // Drained after the read: a cell's output is all written before its outcome is.
            self.outlets.drain(&mut sink);
            while let Some((frame, length)) = frame::decode(&self.received).ok()? {
                if frame.kind == Kind::MESSAGE {
                    self.received.clear();
                    return frame.message().ok();
                }
                self.received.drain(..length);
                sink(frame.kind, &frame.payload);
            }
            match read {
                Ok((1.., _)) => {}
                Err(Errno::AGAIN | Errno::INTR) if alive => {}
                _ => return None,
            }
        }
    }

    /// Makes sure that the process is gone, and says how it went.
    pub fn end(&mut self) -> String {
        // One that is exiting closes its socket first; killing it now would hide its exit code.
        let grace = Instant::now() + Duration::from_secs(2);
        let exit = loop {
            if let Some(exit) = self.child.exit() {
                break exit;
            }
            let deadline = Some(grace).filter(|grace| *grace > Instant::now());
            if deadline.is_none() {
                let _ = crate::sys::kill(self.child.pid.cast_signed(), libc::SIGKILL);
            }
            self.outlets.wait(&[self.child.exited.as_fd()], deadline);
            self.discard_output();
        };
        match exit {
            Exit { signal: Some(9), .. } => "was killed by signal 9, perhaps for lack of memory".into(),
            Exit { signal: Some(signal), .. } => format!("was killed by signal {signal}"),
            Exit { code, .. } => format!("exited with code {}", code.unwrap_or(0)),
        }
    }

    /// Lets the processes that it started live on.
    pub fn retire(self) {
        let _ = pool::run(move || self.outlets.discard_rest());
    }
}
