//! `exec`: one command in the guest, as if it ran here.

use std::time::Duration;

use anyhow::{Result, ensure};
use forkling_protocol::client::{self, Event};
use forkling_protocol::{Command, Error, FailureKind, Request};
use signal_hook::consts::{SIGINT, SIGPIPE, SIGTERM};
use signal_hook::iterator::Signals;

use super::{Connect, defused, relay, unexpected};
use crate::duration::parse_timeout;
use crate::output::printable;

#[derive(clap::Args, Clone, Debug, Default)]
pub struct ExecOptions {
    /// Leave the command running and print its pid
    #[arg(short, long, conflicts_with = "interactive")]
    pub detach: bool,
    /// Pass standard input to the command
    #[arg(short, long)]
    pub interactive: bool,
    /// Kill the command after this long (90s, 5m, 1h30m) and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    pub timeout: Option<Duration>,
    /// Run as this name or uid, optionally with :GROUP [default: root]
    #[arg(short, long)]
    pub user: Option<String>,
    /// Set an environment variable; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    pub env: Vec<(String, String)>,
    /// Run in this folder [default: the user's home]
    #[arg(short, long, value_name = "FOLDER")]
    pub workdir: Option<String>,
}

pub fn exec(connect: &Connect, options: &ExecOptions, command: &[String]) -> Result<u8> {
    ensure!(!command.is_empty(), "no command was given");
    let command = Command {
        argv: command.to_vec(),
        env: options.env.iter().cloned().collect(),
        cwd: options.workdir.clone(),
        user: options.user.clone(),
        stdin: options.interactive,
        terminal: None,
        timeout_ms: options.timeout.map(|time| time.as_millis().try_into().unwrap_or(u64::MAX)),
    };
    if !options.detach {
        return run(connect, command, &[SIGINT, SIGTERM], client::signal);
    }
    match client::spawn(connect()?, command) {
        Ok(job) => relay::print(Event::Stdout(format!("{}\n", job.pid).as_bytes())).map(|_| 0),
        Err(error) => not_started(error),
    }
}

/// Runs `command`, turning each of `signals` that this process gets into a request about its pid.
pub(super) fn run(
    connect: &Connect,
    command: Command,
    signals: &[i32],
    on_signal: impl Fn(u32, i32) -> Request + Send,
) -> Result<u8> {
    let has_input = command.stdin;
    let stream = connect()?;
    // Caught before the command exists, so that a signal never leaves it running unwatched.
    let signals = Signals::new(signals)?;
    let job = match client::spawn(&stream, command) {
        Ok(job) => job,
        Err(error) => return not_started(error),
    };
    let pid = job.pid;
    if has_input {
        relay::forward_stdin(connect, pid)?;
    }
    let on_signal = move |signal| on_signal(pid, signal);
    match relay::print_output(connect, &stream, signals, on_signal, |print| job.wait(print))? {
        Some(exit) => exit.shell_code().ok_or_else(unexpected),
        None => {
            relay::notify(connect, client::signal(pid, SIGPIPE));
            Ok(relay::BROKEN_PIPE)
        }
    }
}

/// A program that cannot run is the command's failure, not Forkling's, and has a shell's code.
fn not_started(error: Error) -> Result<u8> {
    let code = match &error {
        Error::Failed(failure) if failure.kind == FailureKind::ProgramNotFound => 127,
        Error::Failed(failure) if failure.kind == FailureKind::NotExecutable => 126,
        _ => return Err(defused(error)),
    };
    relay::print(Event::Stderr(format!("forkling: {}\n", printable(&error.to_string())).as_bytes()))?;
    Ok(code)
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn exit_codes_follow_the_shell() {
        let killed = |signal, timed_out| {
            forkling_protocol::Exit { code: None, signal: Some(signal), timed_out }.shell_code()
        };
        assert_eq!([killed(9, false), killed(9, true), killed(200, false)], [Some(137), Some(124), None]);
    }
}
