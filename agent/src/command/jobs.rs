//! Serves commands by pid or tag, to a host that says how much output it has passed on.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use forkling_protocol::frame::Kind;
use forkling_protocol::stream::read_frame;
use forkling_protocol::{Command, FailureKind, JobInfo, JobRequest, Joined, Receipt, Reply, Selector};
use rustix::event::{PollFd, PollFlags, poll};

use super::output::{Claim, Reader};
use super::{Commands, Job, Label, launch, send_output};
use crate::failure::{Context, Result, failure};
use crate::server::{Agent, Connection, reply, unsupported};
use crate::users;

/// So that a command is gone by the time its kill is answered, unless the kernel is holding it.
const DEATH: Duration = Duration::from_secs(2);

pub fn handle(agent: &'static Agent, connection: &Connection, request: JobRequest) -> Result<()> {
    let commands = &agent.commands;
    match request {
        JobRequest::Start { command, mut base_env, tag } => {
            let user = users::find_or_default(command.user.as_deref())?;
            let label = Label::of(&command, tag);
            base_env.extend(command.env);
            let cwd = command.cwd.map(|cwd| user.locate(&cwd).display().to_string());
            let command = Command { env: base_env, cwd, ..command };
            let (job, claimed) = launch(agent, &command, &user, label, |output| output.claim())?;
            return follow(agent, connection, &job, claimed);
        }
        JobRequest::Follow { job } => {
            let job = commands.select(&job)?;
            return follow(agent, connection, &job, job.output.claim());
        }
        JobRequest::List => {
            let jobs = commands.jobs.lock().clone();
            for job in jobs.iter().filter(|job| job.is_running()) {
                let Label { tag, argv, env, cwd } = job.label.clone();
                reply(connection, &Reply::Job(JobInfo { pid: job.child.pid, tag, argv, env, cwd }))?;
            }
        }
        JobRequest::Input { job } => return feed(connection, &*commands.running(&job)?),
        JobRequest::CloseInput { job } => {
            let job = commands.running(&job)?;
            if job.terminal {
                return Err(failure(FailureKind::Invalid, "a terminal's input stays open; send it Ctrl+D"));
            }
            job.input.close();
        }
        JobRequest::Signal { job, signal } => {
            let child = &commands.running(&job)?.child;
            child.signal_group(signal).map_err(|error| match error.raw_os_error() {
                Some(libc::ESRCH) => missing(&job),
                _ => failure(FailureKind::Invalid, format!("cannot send signal {signal}: {error}")),
            })?;
            if signal == libc::SIGKILL {
                let _ =
                    poll(&mut [PollFd::new(&child.exited, PollFlags::IN)], DEATH.try_into().ok().as_ref());
            }
        }
        JobRequest::Resize { job, size } => {
            let job = commands.running(&job)?;
            if !job.terminal {
                return Err(failure(FailureKind::Invalid, "the command has no terminal"));
            }
            job.input.resize(size).context("cannot resize the terminal")?;
        }
        JobRequest::Unknown => return Err(unsupported()),
    }
    reply(connection, &Reply::Done)
}

impl Commands {
    fn select(&self, selector: &Selector) -> Result<Arc<Job>> {
        let is_meant = |job: &&Arc<Job>| match selector {
            Selector::Pid(pid) => job.child.pid == *pid,
            Selector::Tag(tag) => job.label.tag.as_ref() == Some(tag),
        };
        let job = self.jobs.lock().iter().filter(is_meant).max_by_key(|job| job.is_running()).cloned();
        job.ok_or_else(|| missing(selector))
    }

    fn running(&self, selector: &Selector) -> Result<Arc<Job>> {
        Some(self.select(selector)?).filter(|job| job.is_running()).ok_or_else(|| missing(selector))
    }
}

fn missing(selector: &Selector) -> forkling_protocol::Error {
    let message = match selector {
        Selector::Pid(pid) => format!("no running command has the pid {pid}"),
        Selector::Tag(tag) => format!("no running command has the tag {tag:?}"),
    };
    failure(FailureKind::NotFound, message)
}

fn join(connection: &File, job: &Job, offset: u64) -> Result<()> {
    reply(
        connection,
        &Reply::Joined(Joined { pid: job.child.pid, key: job.key, terminal: job.terminal, offset }),
    )
}

fn follow(
    agent: &'static Agent,
    connection: &Connection,
    job: &Job,
    (reader, mut claim): (Reader, Claim),
) -> Result<()> {
    join(connection, job, reader.start)?;
    let reader = Arc::new(reader);
    let (incoming, watched) = (connection.clone(), Arc::downgrade(&reader));
    agent.pool.run(move || {
        while let Ok(frame) = read_frame(&mut &*incoming) {
            if let Ok(receipt) = frame.message::<Receipt>() {
                claim.settle(receipt);
            }
        }
        if let Some(reader) = watched.upgrade() {
            reader.detach();
        }
    })?;
    send_output(connection, &reader)
}

fn feed(connection: &File, job: &Job) -> Result<()> {
    join(connection, job, 0)?;
    while let Ok(frame) = read_frame(&mut &*connection) {
        if frame.kind != Kind::DATA {
            continue;
        }
        if !job.input.write(&frame.payload, &job.child) {
            let message = "the command takes no input: it was started without stdin, closed it, or has ended";
            return Err(failure(FailureKind::Invalid, message));
        }
        reply(connection, &Reply::Done)?;
    }
    Ok(())
}
