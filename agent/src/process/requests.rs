//! Serves commands by pid or tag, to a host that says how much output it has passed on.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use forkling_protocol::frame::Kind;
use forkling_protocol::stream::{read_frame, write_frame};
use forkling_protocol::{FailureKind, JobRequest, Joined, Receipt, Reply};
use rustix::event::{PollFd, PollFlags, poll};

use super::jobs::{Job, Jobs, missing};
use super::output::{Claim, Next, Reader};
use crate::answer::{Connection, Context, Result, failure, reply, unsupported};
use crate::pool;

/// So that a command is gone by the time its kill is answered, unless the kernel is holding it.
const DEATH: Duration = Duration::from_secs(2);

pub fn handle(jobs: &'static Jobs, connection: &Connection, request: JobRequest) -> Result<()> {
    match request {
        JobRequest::Start { command, base_env, tag } => {
            let (job, claimed) = jobs.start(command, base_env, tag)?;
            return follow(connection, &job, claimed);
        }
        JobRequest::Follow { job } => {
            let job = jobs.select(&job)?;
            return follow(connection, &job, job.output.claim());
        }
        JobRequest::List => {
            jobs.list().into_iter().try_for_each(|info| reply(connection, &Reply::Job(info)))?
        }
        JobRequest::Input { job } => return feed(connection, &*jobs.running(&job)?),
        JobRequest::CloseInput { job } => {
            let job = jobs.running(&job)?;
            ensure!(!job.terminal, Invalid, "a terminal's input stays open; send it Ctrl+D");
            job.input.close();
        }
        JobRequest::Signal { job, signal } => {
            let child = &jobs.running(&job)?.child;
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
            let job = jobs.running(&job)?;
            ensure!(job.terminal, Invalid, "the command has no terminal");
            job.input.resize(size).context("cannot resize the terminal")?;
        }
        JobRequest::Unknown => return Err(unsupported()),
    }
    reply(connection, &Reply::Done)
}

fn join(connection: &File, job: &Job, offset: u64) -> Result<()> {
    let joined = Joined { pid: job.child.pid, key: job.key, terminal: job.terminal, offset };
    reply(connection, &Reply::Joined(joined))
}

fn follow(connection: &Connection, job: &Job, (reader, mut claim): (Reader, Claim)) -> Result<()> {
    join(connection, job, reader.start)?;
    let reader = Arc::new(reader);
    let incoming = connection.clone();
    let watched = Arc::downgrade(&reader);
    pool::run(move || {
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

fn send_output(mut connection: &File, reader: &Reader) -> Result<()> {
    loop {
        match reader.next() {
            Next::Bytes(kind, bytes) => write_frame(&mut connection, kind, &bytes)?,
            Next::Exited(exit) => return reply(connection, &Reply::Exited(exit)),
            Next::Detached => return Ok(()),
        }
    }
}

fn feed(connection: &File, job: &Job) -> Result<()> {
    join(connection, job, 0)?;
    while let Ok(frame) = read_frame(&mut &*connection) {
        if frame.kind == Kind::DATA {
            let reasons = "it was started without stdin, closed it, or has ended";
            let is_taken = job.input.write(&frame.payload, &job.child);
            ensure!(is_taken, Invalid, "the command takes no input: {reasons}");
            reply(connection, &Reply::Done)?;
        }
    }
    Ok(())
}
