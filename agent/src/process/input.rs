//! The agent's end of a command's input: a pipe or a terminal.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use forkling_protocol::TerminalSize;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

use crate::child::Child;
use crate::users::User;

/// The descriptor does not block, and is gone once closed.
pub struct Input(pub Mutex<Option<Arc<OwnedFd>>>);

impl Input {
    /// Waits for the command to take the bytes. Returns false, and drops them, if it never can.
    pub fn write(&self, mut bytes: &[u8], child: &Child) -> bool {
        let Some(fd) = self.0.lock().clone() else { return false };
        while !bytes.is_empty() && child.exit().is_none() {
            match rustix::io::write(&fd, bytes) {
                Ok(written) => bytes = &bytes[written..],
                Err(Errno::AGAIN | Errno::INTR) => {
                    let mut fds =
                        [PollFd::new(&fd, PollFlags::OUT), PollFd::new(&child.exited, PollFlags::IN)];
                    let _ = poll(&mut fds, None);
                    if fds[0].revents().contains(PollFlags::HUP) {
                        break;
                    }
                }
                Err(_) => break,
            }
        }
        bytes.is_empty()
    }

    pub fn close(&self) {
        *self.0.lock() = None;
    }

    pub fn resize(&self, size: TerminalSize) -> io::Result<()> {
        resize(self.0.lock().as_ref().ok_or(Errno::NOTTY)?, size)
    }
}

/// Returns the agent's side of a new terminal, then the command's.
pub fn open_terminal(size: TerminalSize, user: &User) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    resize(&ours, size)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    rustix::fs::fchown(&theirs, Some(user.credentials.uid), None)?;
    let mut settings = tcgetattr(&theirs)?;
    settings.input_modes |= InputModes::IUTF8;
    tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    Ok((ours, theirs))
}

fn resize(fd: &OwnedFd, size: TerminalSize) -> io::Result<()> {
    Ok(tcsetwinsize(fd, Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 })?)
}
