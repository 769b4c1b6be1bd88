//! `exec`, `shell` and `eval`: a command, a login shell or Python code in the guest, as if it ran here.

use std::hash::{BuildHasher, RandomState};
use std::io::{IsTerminal, stdin};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use forkling_protocol::client::{self, Event};
use forkling_protocol::{
    Command, Error, Eval, FailureKind, JobRequest, Reply, Request, Selector, TerminalSize,
};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use signal_hook::consts::{SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;

use super::{Connect, defused, relay, unexpected};
use crate::duration::parse_timeout;
use crate::output::printable;
use crate::variables::Variables;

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
    #[command(flatten)]
    pub variables: Variables,
    /// Run in this folder [default: the user's home]
    #[arg(short, long, value_name = "FOLDER")]
    pub workdir: Option<String>,
}

pub fn exec(connect: &Connect, options: &ExecOptions, command: &[String]) -> Result<u8> {
    ensure!(!command.is_empty(), "no command was given");
    let command = Command {
        argv: command.to_vec(),
        env: options.variables.read()?,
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
fn run(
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
    let Some(exit) = relay::print_output(connect, &stream, signals, on_signal, |print| job.wait(print))?
    else {
        return relay::give_up(connect, client::signal(pid, SIGPIPE));
    };
    exit.shell_code().ok_or_else(unexpected)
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

/// The user's login shell, on a terminal if we have one.
pub fn shell(connect: &Connect, user: Option<&str>) -> Result<u8> {
    let command = Command { user: user.map(str::to_owned), stdin: true, ..Command::default() };
    if !stdin().is_terminal() {
        return run(connect, command, &[SIGINT, SIGTERM], client::signal);
    }
    let saved = Saved(tcgetattr(stdin()).context("cannot read the terminal's settings")?);
    // Raw only once connected, so that Ctrl-C and progress messages work while the sandbox resumes.
    let connect_raw = || {
        let stream = connect()?;
        let mut raw = saved.0.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).context("cannot set the terminal up")?;
        Ok(stream)
    };
    let command = Command { terminal: Some(size()), ..command };
    let on_signal = |pid, signal| match signal {
        SIGWINCH => Request::Job(JobRequest::Resize { job: Selector::Pid(pid), size: size() }),
        // An interactive shell ignores the others.
        _ => client::signal(pid, SIGHUP),
    };
    run(&connect_raw, command, &[SIGWINCH, SIGHUP, SIGINT, SIGQUIT, SIGTERM], on_signal)
}

fn size() -> TerminalSize {
    let known = tcgetwinsize(stdin()).ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
    let (rows, columns) = known.map_or((24, 80), |size| (size.ws_row, size.ws_col));
    TerminalSize { rows, columns }
}

/// The terminal's settings, put back on drop.
struct Saved(Termios);

impl Drop for Saved {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

/// Runs Python in the guest's lasting interpreter.
pub fn eval(connect: &Connect, code: &str) -> Result<u8> {
    // With an id, Ctrl-C cannot hit someone else's code that ours is queued behind.
    let id = Some(RandomState::new().hash_one(code));
    let interrupt = move || Request::Interrupt { context: None, id };
    let mut stream = connect()?;
    let signals = Signals::new([SIGINT, SIGTERM])?;
    client::send(&mut stream, Request::Eval(Eval { code: code.to_owned(), id, ..Eval::default() }))?;
    let follow = |print: &mut dyn FnMut(Event<'_>)| client::receive(&mut &stream, print);
    let evaluation = match relay::print_output(connect, &stream, signals, move |_| interrupt(), follow)? {
        Some(Reply::Evaluated(evaluation)) => evaluation,
        Some(_) => return Err(unexpected()),
        None => return relay::give_up(connect, interrupt()),
    };
    if let Some(value) = evaluation.value {
        relay::print(Event::Stdout((value + "\n").as_bytes()))?;
    }
    if let Some(error) = &evaluation.error {
        relay::print(Event::Stderr(error.traceback.as_bytes()))?;
    }
    Ok(evaluation.error.is_some().into())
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
