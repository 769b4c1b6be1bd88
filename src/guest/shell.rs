//! `shell`: the user's login shell, on a terminal if we have one.

use std::io::{IsTerminal, stdin};

use anyhow::{Context, Result};
use forkling_protocol::{Command, JobRequest, Request, Selector, TerminalSize, client};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH};

use super::{Connect, exec};

pub fn shell(connect: &Connect, user: Option<&str>) -> Result<u8> {
    let command = Command { user: user.map(str::to_owned), stdin: true, ..Command::default() };
    if !stdin().is_terminal() {
        return exec::run(connect, command, &[SIGINT, SIGTERM], client::signal);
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
    exec::run(&connect_raw, command, &[SIGWINCH, SIGHUP, SIGINT, SIGQUIT, SIGTERM], on_signal)
}

fn size() -> TerminalSize {
    match tcgetwinsize(stdin()) {
        Ok(size) if size.ws_row > 0 && size.ws_col > 0 => {
            TerminalSize { rows: size.ws_row, columns: size.ws_col }
        }
        _ => TerminalSize { rows: 24, columns: 80 },
    }
}

/// The terminal's settings, put back on drop.
struct Saved(Termios);

impl Drop for Saved {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
