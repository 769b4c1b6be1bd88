//! Commands. Each belongs to the agent and outlives any connection that watches it.

mod input;
pub mod jobs;
mod output;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkling_protocol::frame::Kind;
use forkling_protocol::stream::{read_frame, write_frame};
use forkling_protocol::{Command, Exit, FailureKind, Reply, TerminalSize};
use parking_lot::Mutex;

use self::input::{Input, open_terminal};
use self::output::{Next, Output, Reader};
use crate::child::Child;
use crate::failure::{Context, Result, failure};
use crate::outlet::{self, Outlets};
use crate::server::{Agent, Connection, reply};
use crate::users::{self, User};

/// How many ended commands can still be attached to.
const KEPT_ENDED: usize = 32;

struct Job {
    child: Arc<Child>,
    input: Input,
    output: Arc<Output>,
    key: u64,
    terminal: bool,
    label: Label,
}

impl Job {
    fn is_running(&self) -> bool {
        self.child.exit().is_none()
    }
}

/// What a list shows of a command.
#[derive(Clone)]
struct Label {
    tag: Option<String>,
    argv: Vec<String>,
    env: BTreeMap<String, String>,
    cwd: Option<String>,
}

impl Label {
    fn of(Command { argv, env, cwd, .. }: &Command, tag: Option<String>) -> Self {
        Self { tag, argv: argv.clone(), env: env.clone(), cwd: cwd.clone() }
    }
}

#[derive(Default)]
pub struct Commands {
    /// Ended ones are in the order in which they ended.
    jobs: Mutex<Vec<Arc<Job>>>,
}

impl Commands {
    pub fn signal(&self, pid: u32, signal: i32) -> Result<()> {
        let sent = match (self.find(pid), i32::try_from(pid)) {
            (Ok(job), _) if job.child.exit().is_none() => job.child.signal_group(signal),
            (_, Ok(pid @ 2..)) => crate::sys::kill(pid, signal),
            _ => Err(rustix::io::Errno::SRCH.into()),
        };
        sent.context(format_args!("cannot send signal {signal} to process {pid}"))
    }

    pub fn resize(&self, pid: u32, size: TerminalSize) -> Result<()> {
        self.find(pid)?
            .input
            .resize(size)
            .context(format_args!("cannot resize the terminal of process {pid}"))
    }

    fn find(&self, pid: u32) -> Result<Arc<Job>> {
        let job = self.jobs.lock().iter().rfind(|job| job.child.pid == pid).cloned();
        job.ok_or_else(|| failure(FailureKind::NotFound, format!("no command has the pid {pid}")))
    }

    fn retire(&self, job: &Arc<Job>) {
        let mut jobs = self.jobs.lock();
        jobs.retain(|other| !Arc::ptr_eq(other, job));
        // Those whose end somebody saw go first, and of either sort the oldest.
        while jobs.iter().filter(|job| !job.is_running()).count() >= KEPT_ENDED {
            let ended = jobs.iter().enumerate().filter(|(_, job)| !job.is_running());
            let Some((index, _)) = ended.min_by_key(|(_, job)| !job.output.was_seen_to_end()) else { break };
            jobs.remove(index);
        }
        jobs.push(job.clone());
    }
}

pub fn spawn(agent: &'static Agent, connection: &Connection, command: &Command) -> Result<()> {
    let user = users::find(command.user.as_deref())?;
    let attach = |output: &Arc<Output>| (!command.detach).then(|| output.attach(0));
    match launch(agent, command, &user, Label::of(command, None), attach)? {
        (job, Some(reader)) => follow(agent, connection, job, reader),
        (job, None) => reply(connection, &Reply::Attached { pid: job.child.pid, offset: 0 }),
    }
}

/// Calls `attach` before any output is read, so that none can be dropped.
fn launch<R>(
    agent: &'static Agent,
    command: &Command,
    user: &User,
    label: Label,
    attach: impl FnOnce(&Arc<Output>) -> R,
) -> Result<(Arc<Job>, R)> {
    let key = crate::sys::random().context("cannot name a command")?;
    let mut outlets = Outlets::default();
    let (input, stdio) = plumb(command, user, &mut outlets)?;
    let child = agent.children.spawn_command(command, user, stdio)?;
    let deadline = command.timeout_ms.and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms)));
    let terminal = command.terminal.is_some();
    let job = Arc::new(Job { child, input: Input::new(input), output: Arc::default(), key, terminal, label });

    let attached = attach(&job.output);
    agent.commands.jobs.lock().push(job.clone());
    let pumped = job.clone();
    agent.pool.run(move || pump(agent, pumped, outlets, deadline)).inspect_err(|_| {
        let _ = job.child.signal_group(libc::SIGKILL);
        job.output.finish(Exit { signal: Some(9), ..Exit::default() });
    })?;
    Ok((job, attached))
}

pub fn attach(agent: &'static Agent, connection: &Connection, pid: u32, offset: u64) -> Result<()> {
    let job = agent.commands.find(pid)?;
    let reader = job.output.attach(offset);
    follow(agent, connection, job, reader)
}

/// Returns our end of the input, and the command's three streams.
fn plumb(command: &Command, user: &User, outlets: &mut Outlets) -> Result<(Option<OwnedFd>, [Stdio; 3])> {
    if let Some(size) = command.terminal {
        let copy = |fd: &OwnedFd| fd.try_clone().context("cannot open a terminal");
        let (ours, theirs) = open_terminal(size, user).context("cannot open a terminal")?;
        outlets.add(Kind::STDOUT, copy(&ours)?)?;
        return Ok((Some(ours), [copy(&theirs)?.into(), copy(&theirs)?.into(), theirs.into()]));
    }
    let (input, stdin) = if command.stdin {
        let (theirs, ours) = outlet::pipe(user)?;
        rustix::io::ioctl_fionbio(&ours, true).context("cannot set up the input")?;
        (Some(ours), theirs.into())
    } else {
        (None, Stdio::null())
    };
    Ok((input, [stdin, outlets.pipe(Kind::STDOUT, user)?, outlets.pipe(Kind::STDERR, user)?]))
}

/// Moves output into the buffer until the process exits, whoever else still holds its streams.
fn pump(agent: &Agent, job: Arc<Job>, mut outlets: Outlets, mut deadline: Option<Instant>) {
    let mut timed_out = false;
    let exit = loop {
        if job.output.wait_for_room(deadline) {
            outlets.wait(&[job.child.exited.as_fd()], deadline);
            // Looked at before draining: a process that has exited has written all it ever will.
            let exit = job.child.exit();
            outlets.drain(|kind, bytes| job.output.push(kind, bytes));
            if let Some(exit) = exit {
                break exit;
            }
        }
        if deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() && job.child.exit().is_none() {
            timed_out = true;
            let _ = job.child.signal_group(libc::SIGKILL);
        }
    };
    job.output.finish(Exit { timed_out, ..exit });
    job.input.close();
    agent.commands.retire(&job);
    drop(job);
    outlets.discard_rest();
}

/// Serves one connection until the command ends or the connection does.
fn follow(agent: &'static Agent, connection: &Connection, job: Arc<Job>, reader: Reader) -> Result<()> {
    reply(connection, &Reply::Attached { pid: job.child.pid, offset: reader.start })?;
    let reader = Arc::new(reader);
    let (incoming, watched) = (connection.clone(), Arc::downgrade(&reader));
    agent.pool.run(move || {
        while let Ok(frame) = read_frame(&mut &*incoming) {
            match frame.kind {
                Kind::DATA => _ = job.input.write(&frame.payload, &job.child),
                Kind::END => job.input.end(&job.child),
                _ => {}
            }
        }
        if let Some(reader) = watched.upgrade() {
            reader.detach();
        }
    })?;
    send_output(connection, &reader)
}

fn send_output(mut connection: &File, reader: &Reader) -> Result<()> {
    loop {
        match reader.next() {
            Next::Bytes(kind, bytes) => write_frame(&mut connection, kind, &bytes)?,
            Next::Exited(exit) => return reply(connection, &Reply::Exited(exit)),
            Next::Detached => return Ok(()),
        }
    }
}
