//! The agent's end of a process's output: a pipe or a terminal, read without blocking.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Stdio;
use std::time::Instant;

use forkling_protocol::frame::{CHUNK, Kind};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionbio, read};
use rustix::pipe::fcntl_getpipe_size;

use crate::answer::{Context, Result};
use crate::users::User;

/// More than the kernel holds for a terminal.
const TERMINAL_CAPACITY: usize = 128 << 10;

/// The streams of one process that still have a writer.
#[derive(Default)]
pub struct Outlets {
    open: Vec<(Kind, OwnedFd)>,
    buffer: Vec<u8>,
}

impl Outlets {
    pub fn add(&mut self, kind: Kind, fd: OwnedFd) -> Result<()> {
        ioctl_fionbio(&fd, true).context("cannot set up the output")?;
        self.open.push((kind, fd));
        Ok(())
    }

    /// Adds a pipe and returns the process's end.
    pub fn pipe(&mut self, kind: Kind, user: &User) -> Result<Stdio> {
        let (ours, theirs) = pipe(user)?;
        self.add(kind, ours)?;
        Ok(theirs.into())
    }

    /// Waits for output, for one of `others` to be readable, or for the deadline.
    pub fn wait(&self, others: &[BorrowedFd<'_>], deadline: Option<Instant>) {
        let fds = self.open.iter().map(|(_, fd)| fd.as_fd()).chain(others.iter().copied());
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let timeout = deadline.and_then(|at| at.saturating_duration_since(Instant::now()).try_into().ok());
        let _ = poll(&mut fds, timeout.as_ref());
    }

    /// Hands over all that was written before the call. A writer that never stops cannot prolong
    /// it, because no more is read than the stream can hold.
    pub fn drain(&mut self, mut sink: impl FnMut(Kind, &[u8])) {
        let buffer = &mut self.buffer;
        buffer.reserve_exact(CHUNK - buffer.len());
        self.open.retain(|(kind, fd)| {
            let mut left = None;
            while left != Some(0) {
                buffer.clear();
                match read(fd, spare_capacity(buffer)) {
                    Err(Errno::INTR) => continue,
                    Err(Errno::AGAIN) => break,
                    Ok(0) | Err(_) => return false,
                    Ok(_) => sink(*kind, buffer),
                }
                let before = left.unwrap_or_else(|| fcntl_getpipe_size(fd).unwrap_or(TERMINAL_CAPACITY));
                left = Some(before.saturating_sub(buffer.len()));
            }
            true
        });
    }

    /// Reads on for whatever the process left running, which a closed or full pipe would harm.
    pub fn discard_rest(mut self) {
        while !self.open.is_empty() {
            self.wait(&[], None);
            self.drain(|_, _| {});
        }
    }
}

/// A pipe that `user` owns, so that they can reopen it as /dev/stdout or /dev/stdin.
pub fn pipe(user: &User) -> Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = std::io::pipe().context("cannot create a pipe")?;
    rustix::fs::fchown(&reader, Some(user.credentials.uid), None).context("cannot hand a pipe over")?;
    Ok((reader.into(), writer.into()))
}
