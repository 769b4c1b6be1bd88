//! The tools that run commands: to their end, in the background, or to apply a patch.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use forkling_protocol::client::{self, Event, Output};
use forkling_protocol::stream::{read_frame, write_message};
use forkling_protocol::{Command, Error, Exit, JobRequest, Receipt, Reply, Request, Selector};
use rmcp::model::{CallToolResult, ContentBlock};

use super::arguments::{ApplyPatch, Kill, Run, Wait};
use super::call::{Call, said};
use super::texts::MAX_OUTPUT;
use crate::guest::notify;

pub const TIMEOUT_SECONDS: u32 = 300;
const WAIT_SECONDS: u32 = 30;
/// How soon a wait notices that its time is up, or that it was cancelled.
const POLL: Duration = Duration::from_millis(100);

fn shell(command: String, cwd: Option<String>) -> Command {
    Command { argv: vec!["/bin/sh".into(), "-c".into(), command], cwd, ..Command::default() }
}

fn ended(call: &Call, output: Output, exit: Exit, limit: Option<u32>) -> Result<CallToolResult> {
    let code = exit.shell_code().ok_or(Error::Unexpected)?;
    let ending = match limit.filter(|_| exit.timed_out) {
        Some(seconds) => format!("[killed after {seconds} s]"),
        None => format!("[exit code {code}]"),
    };
    Ok(call.outcome(output, vec![ContentBlock::text(ending)], code != 0))
}

fn run_to_end(
    call: &Call,
    sandbox: &str,
    command: Command,
    input: &[u8],
    seconds: u32,
) -> Result<CallToolResult> {
    let command =
        Command { timeout_ms: Some(u64::from(seconds) * 1000), stdin: !input.is_empty(), ..command };
    let mut output = Output::new(MAX_OUTPUT);
    let exit = call.session.with_agent(sandbox, |connect| {
        let stream = connect()?;
        call.cancellation.check()?;
        let job = client::spawn(&stream, command)?;
        if !input.is_empty() {
            // A command that has ended takes no input, and its output says why.
            let _ = client::feed(connect()?, job.pid, input);
            notify(connect, Request::Job(JobRequest::CloseInput { job: Selector::Pid(job.pid) }));
        }
        let kill = client::signal(job.pid, libc::SIGKILL);
        let follow = || job.wait(|event| call.collect(&mut output, event));
        // The agent keeps the time-out, which counts only while the guest runs.
        Ok(call.cancellation.supervise(&stream, Duration::MAX, || notify(connect, kill), follow)?)
    })?;
    ended(call, output, exit, Some(seconds))
}

pub fn run(
    call: &Call,
    Run { sandbox, command, workdir, timeout_seconds, background }: Run,
) -> Result<CallToolResult> {
    let (sandbox, mut command) = (call.find(&sandbox)?, shell(command, workdir));
    if !background {
        return run_to_end(call, &sandbox, command, &[], timeout_seconds.unwrap_or(TIMEOUT_SECONDS));
    }
    command.timeout_ms = timeout_seconds.map(|seconds| u64::from(seconds) * 1000);
    let pid = call.session.with_agent(&sandbox, |connect| Ok(client::spawn(connect()?, command)?.pid))?;
    Ok(said(format!("started with pid {pid}; `wait` gives its output, and `kill` ends it")))
}

pub fn wait(call: &Call, Wait { sandbox, pid, seconds }: Wait) -> Result<CallToolResult> {
    let mut output = Output::new(MAX_OUTPUT);
    let id = call.find(&sandbox)?;
    let exit = call.session.with_agent(&id, |connect| {
        let mut stream = connect()?;
        client::send(&mut stream, Request::Job(JobRequest::Follow { job: Selector::Pid(pid) }))?;
        let Reply::Joined(joined) = client::receive(&mut stream, |_| {})? else {
            return Err(Error::Unexpected.into());
        };
        // Even the shortest wait gives what has been written already.
        let time = Duration::from_secs(seconds.unwrap_or(WAIT_SECONDS).max(1).into());
        let (deadline, mut offset) = (Instant::now() + time, joined.offset);
        let lost = offset.saturating_sub(call.texts.note_heard((id.clone(), joined.key), offset));
        if lost > 0 {
            let note =
                format!("[{lost} bytes are not shown: only the last 256 KiB are kept between waits]\n");
            output.add(Event::Stdout(note.as_bytes()));
        }
        let _ = write_message(&mut stream, &Receipt { offset, last: true });
        stream.set_read_timeout(Some(POLL))?;
        let mut patient = Until {
            stream: &stream,
            is_over: &|| Instant::now() >= deadline || call.cancellation.is_cancelled(),
        };
        while !(patient.is_over)() {
            let frame = match read_frame(&mut patient) {
                Err(Error::Io(error)) if error.kind() == ErrorKind::TimedOut => break,
                frame => frame?,
            };
            let mut take = |event: Event<'_>| {
                call.collect(&mut output, event);
                offset += frame.payload.len() as u64;
                call.texts.note_heard((id.clone(), joined.key), offset);
                let _ = write_message(&mut &stream, &Receipt { offset, last: true });
            };
            if let Some(Reply::Exited(exit)) = client::understand(&frame, &mut take)? {
                return Ok(Some(exit));
            }
        }
        Ok(None)
    })?;
    match exit {
        Some(exit) => ended(call, output, exit, None),
        None => Ok(call.outcome(output, vec![ContentBlock::text("[still running]")], false)),
    }
}

/// Reads until a condition holds. A frame that this cuts short has no receipt, and so is sent again.
struct Until<'a> {
    stream: &'a forkling_server::Tunnel,
    is_over: &'a dyn Fn() -> bool,
}

impl std::io::Read for Until<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        loop {
            match self.stream.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && (self.is_over)() => {
                    return Err(ErrorKind::TimedOut.into());
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                other => return other,
            }
        }
    }
}

pub fn kill(call: &Call, Kill { sandbox, pid }: Kill) -> Result<CallToolResult> {
    let kill = client::signal(pid, libc::SIGKILL);
    call.session.with_agent(&call.find(&sandbox)?, |connect| Ok(client::perform(connect()?, kill)?))?;
    Ok(said("killed"))
}

pub fn apply_patch(
    call: &Call,
    ApplyPatch { sandbox, folder, mut patch }: ApplyPatch,
) -> Result<CallToolResult> {
    ensure!(folder.starts_with('/'), "the folder must be an absolute path");
    if !patch.ends_with('\n') {
        patch.push('\n');
    }
    let command = shell(include_str!("apply_patch.sh").into(), Some(folder));
    run_to_end(call, &call.find(&sandbox)?, command, patch.as_bytes(), TIMEOUT_SECONDS)
}
