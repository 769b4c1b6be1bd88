//! Commands in a build's guest, with their output as lines of the log.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use forkling_protocol::client::{self, Event, Job};
use forkling_protocol::{Command, Exit};

use super::Builder;
use crate::Result;
use crate::runtime::{BOOT_TIME, Vm};

/// A longer line is broken.
const MAX_LINE: usize = 4096;
/// How many lines an error quotes.
const TAIL: usize = 10;

/// How a command ended, and the last that it wrote.
pub(super) struct Ending {
    pub exit: Exit,
    pub tail: VecDeque<String>,
}

impl Ending {
    pub fn check(&self, subject: &str) -> Result<()> {
        let how = match self.exit {
            Exit { code: Some(0), .. } => return Ok(()),
            Exit { timed_out: true, .. } => "was still running".to_owned(),
            Exit { code: Some(code), .. } => format!("exited with code {code}"),
            Exit { signal: Some(9), .. } => "was killed, perhaps for lack of memory".to_owned(),
            Exit { signal, .. } => format!("died of signal {}", signal.unwrap_or_default()),
        };
        let said: String = self.tail.iter().map(|line| format!("\n  {line}")).collect();
        let lead = if said.is_empty() { "" } else { "; its last output was:" };
        Err(invalid!("{subject} {how}{lead}{said}"))
    }
}

/// A stream for `command`, which gives up well after the command's own time-out.
pub(super) fn connect(guest: &Vm, command: &Command) -> Result<UnixStream> {
    guest.agent(command.timeout_ms.map(|ms| Duration::from_millis(ms).saturating_add(BOOT_TIME)))
}

impl Builder<'_> {
    pub(super) fn execute(&self, guest: &Vm, command: &Command, logged: bool) -> Result<Ending> {
        self.follow(client::spawn(&connect(guest, command)?, command.clone())?, logged)
    }

    pub(super) fn follow(&self, job: Job<&UnixStream>, logged: bool) -> Result<Ending> {
        let mut tail = VecDeque::new();
        let mut partial = [Vec::new(), Vec::new()];
        let mut end_line = |line: &mut Vec<u8>| {
            // Of a line that a progress bar drew over and over, the last drawing.
            let text = String::from_utf8_lossy(line);
            let text = text.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default().to_owned();
            line.clear();
            tail.drain(..(tail.len() + 1).saturating_sub(TAIL));
            tail.push_back(text.clone());
            if logged {
                self.say(true, text);
            }
        };
        let exit = job.wait(|event| {
            let (line, bytes) = match event {
                Event::Stdout(bytes) => (&mut partial[0], bytes),
                Event::Stderr(bytes) => (&mut partial[1], bytes),
            };
            for &byte in bytes {
                if byte == b'\n' || line.len() >= MAX_LINE {
                    end_line(line);
                }
                line.extend(Some(byte).filter(|byte| *byte != b'\n'));
            }
        });
        partial.iter_mut().filter(|line| !line.is_empty()).for_each(end_line);
        Ok(Ending { exit: exit?, tail })
    }
}
