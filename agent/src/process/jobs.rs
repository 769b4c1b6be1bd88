//! The commands that the host has started. Each belongs to the agent and outlives any connection that follows it.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkling_protocol::frame::Kind;
use forkling_protocol::{Command, Exit, FailureKind, JobInfo, Selector};
use parking_lot::Mutex;

use super::input::{Input, open_terminal};
use super::output::{Claim, Output, Reader};
use crate::answer::{Context, Result, failure};
use crate::child::{Child, Children, command_presets};
use crate::outlet::{self, Outlets};
use crate::users::{self, User};
use crate::{pool, sys};

/// How many ended commands can still be followed.
const KEPT_ENDED: usize = 32;

pub struct Job {
    pub child: Arc<Child>,
    pub input: Input,
    pub output: Arc<Output>,
    /// Random, since a pid can come round again.
    pub key: u64,
    pub terminal: bool,
    /// What a list shows of it.
    info: JobInfo,
}

impl Job {
    fn is_running(&self) -> bool {
        self.child.exit().is_none()
    }
}

pub struct Jobs {
    children: &'static Children,
    /// Ended ones are in the order in which they ended.
    jobs: Mutex<Vec<Arc<Job>>>,
}

impl Jobs {
    pub fn new(children: &'static Children) -> Self {
        Self { children, jobs: Mutex::default() }
    }

    /// Claims the output before any is read, so that none can be dropped.
    pub fn start(
        &'static self,
        asked: Command,
        mut env: BTreeMap<String, String>,
        tag: Option<String>,
    ) -> Result<(Arc<Job>, (Reader, Claim))> {
        let user = users::find_or_default(asked.user.as_deref())?;
        env.extend(asked.env.clone());
        let mut command = Command { env, ..asked.clone() };
        if let Some(cwd) = command.cwd.as_mut().filter(|cwd| cwd.starts_with('~')) {
            *cwd = user.locate(cwd).display().to_string();
        }

        let key = sys::random().context("cannot name a command")?;
        let mut outlets = Outlets::default();
        let (input, stdio) = plumb(&command, &user, &mut outlets)?;
        let child = self.children.spawn(&command, &user, stdio, command_presets())?;
        let deadline =
            command.timeout_ms.and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms)));
        let info = JobInfo { pid: child.pid, tag, argv: asked.argv, env: asked.env, cwd: asked.cwd };
        let terminal = command.terminal.is_some();
        let input = Input(Mutex::new(input.map(Arc::new)));
        let job = Arc::new(Job { child, input, output: Arc::default(), key, terminal, info });

        let claimed = job.output.claim();
        self.jobs.lock().push(job.clone());
        let pumped = job.clone();
        pool::run(move || pump(self, pumped, outlets, deadline)).inspect_err(|_| {
            let _ = job.child.signal_group(libc::SIGKILL);
            job.output.finish(Exit { signal: Some(9), ..Exit::default() });
        })?;
        Ok((job, claimed))
    }

    /// The commands that still run.
    pub fn list(&self) -> Vec<JobInfo> {
        self.jobs.lock().iter().filter(|job| job.is_running()).map(|job| job.info.clone()).collect()
    }

    pub fn select(&self, selector: &Selector) -> Result<Arc<Job>> {
        let is_meant = |job: &&Arc<Job>| match selector {
            Selector::Pid(pid) => job.child.pid == *pid,
            Selector::Tag(tag) => job.info.tag.as_ref() == Some(tag),
        };
        let job = self.jobs.lock().iter().filter(is_meant).max_by_key(|job| job.is_running()).cloned();
        job.ok_or_else(|| missing(selector))
    }

    pub fn running(&self, selector: &Selector) -> Result<Arc<Job>> {
        Some(self.select(selector)?).filter(|job| job.is_running()).ok_or_else(|| missing(selector))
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

pub fn missing(selector: &Selector) -> forkling_protocol::Error {
    let message = match selector {
        Selector::Pid(pid) => format!("no running command has the pid {pid}"),
        Selector::Tag(tag) => format!("no running command has the tag {tag:?}"),
    };
    failure(FailureKind::NotFound, message)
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
fn pump(jobs: &Jobs, job: Arc<Job>, mut outlets: Outlets, mut deadline: Option<Instant>) {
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
    jobs.retire(&job);
    drop(job);
    outlets.discard_rest();
}
