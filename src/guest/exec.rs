//! `exec`: one command in the guest, as if it ran here.

use std::time::Duration;

use anyhow::{Result, ensure};
use forkling_protocol::client::{self, Event};
use forkling_protocol::{Command, Error, FailureKind, Reply, Request};
use signal_hook::consts::{SIGINT, SIGPIPE, SIGTERM};
use signal_hook::iterator::Signals;

use super::{Connect, defused, printable, relay, unexpected};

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
        detach: options.detach,
    };
    run(connect, command, &[SIGINT, SIGTERM], |pid, signal| Request::Signal { pid, signal })
}

/// Runs `command`, turning each of `signals` that this process gets into a request about its pid.
pub(super) fn run(
    connect: &Connect,
    command: Command,
    signals: &[i32],
    on_signal: impl Fn(u32, i32) -> Request + Send,
) -> Result<u8> {
    let (detach, stdin) = (command.detach, command.stdin);
    let mut stream = connect()?;
    // Caught before the command exists, so that a signal never leaves it running unwatched.
    let signals = Signals::new(if detach { &[] } else { signals })?;
    client::send(&mut stream, Request::Spawn(command))?;
    let pid = match client::receive(&mut stream, |_| {}) {
        Ok(Reply::Attached { pid, .. }) => pid,
        Ok(_) => return Err(unexpected()),
        Err(error) => return not_started(error),
    };
    if detach {
        relay::print(Event::Stdout(format!("{pid}\n").as_bytes()))?;
        return Ok(0);
    }
    if stdin {
        relay::forward_stdin(&stream)?;
    }
    match relay::until_reply(connect, &stream, signals, move |signal| on_signal(pid, signal))? {
        Some(Reply::Exited(exit)) => exit.shell_code().ok_or_else(unexpected),
        Some(_) => Err(unexpected()),
        None => {
            relay::notify(connect, Request::Signal { pid, signal: SIGPIPE });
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

pub fn parse_timeout(text: &str) -> Result<Duration, String> {
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    time.filter(|time| !time.is_zero())
        .ok_or_else(|| "expected a time above zero, such as 90s, 5m or 1h30m".into())
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_read_as_people_type_them() {
        for (text, ms) in [("90s", 90_000), ("5m", 300_000), ("1h30m", 5_400_000), ("7", 7000), ("0.5", 500)]
        {
            assert_eq!(parse_timeout(text), Ok(Duration::from_millis(ms)));
        }
        for text in ["", "0", "-1", "nan", "soon"] {
            assert!(parse_timeout(text).is_err(), "{text}");
        }
    }

    #[test]
    fn exit_codes_follow_the_shell() {
        let killed = |signal, timed_out| {
            forkling_protocol::Exit { code: None, signal: Some(signal), timed_out }.shell_code()
        };
        assert_eq!([killed(9, false), killed(9, true), killed(200, false)], [Some(137), Some(124), None]);
    }
}
