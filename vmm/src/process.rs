//! A worker's process as the daemon sees it: calls to it, its end, and why it ended.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::OnceLock;

use forkling_snapshot::ProcessId;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::Serialize;

use crate::confine::Cgroup;
use crate::cpu_clock::CpuClock;
use crate::link::{Channel, Reply, Request};
use crate::{Doing, End, Error, MachineSpec, Result, other};

pub(crate) struct Process {
    pub pid: Pid,
    /// The same number, for calls that must never reach another process.
    pub id: ProcessId,
    pub pidfd: OwnedFd,
    pub clock: CpuClock,
    child: Mutex<Child>,
    channel: Channel,
    /// Held from a request to its reply.
    calling: Mutex<()>,
    /// The first cause to become known.
    pub end: OnceLock<End>,
    halt: Mutex<Halt>,
    cgroup: Option<Cgroup>,
}

/// A halted worker runs only while it has a call to answer.
#[derive(Default)]
struct Halt {
    is_wanted: bool,
    open_calls: usize,
}

impl Halt {
    fn is_in_effect(&self) -> bool {
        self.is_wanted && self.open_calls == 0
    }
}

impl Process {
    pub fn new(mut child: Child, control: UnixStream, spec: &MachineSpec) -> Result<Self> {
        let pid = Pid::from_child(&child);
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).doing("watch a worker");
        if pidfd.is_err() && child.kill().is_ok() {
            let _ = child.wait();
        }
        let mut process = Self {
            pid,
            id: ProcessId::new(pid),
            pidfd: pidfd?,
            clock: CpuClock::of(pid),
            child: child.into(),
            channel: Channel::new(control),
            calling: Mutex::default(),
            end: OnceLock::new(),
            halt: Mutex::default(),
            cgroup: None,
        };
        process.cgroup = Cgroup::enclose(pid.as_raw_pid(), spec)?;
        Ok(process)
    }

    pub fn kill(&self, cause: End) {
        let _ = self.end.set(cause);
        self.clock.stop();
        // This fails only if the worker is already gone.
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Stops all its threads, except during calls, or lets them run again.
    pub fn set_halted(&self, is_halted: bool) {
        self.change_halt(|halt| halt.is_wanted = is_halted);
    }

    fn change_halt(&self, change: impl FnOnce(&mut Halt)) {
        let mut halt = self.halt.lock();
        let was_in_effect = halt.is_in_effect();
        change(&mut halt);
        if halt.is_in_effect() != was_in_effect {
            // This fails only if the worker is already gone.
            let _ = pidfd_send_signal(&self.pidfd, if was_in_effect { Signal::CONT } else { Signal::STOP });
        }
    }

    /// Between calls, the only message that a worker sends is the reason for its exit.
    pub fn has_unsolicited_message(&self) -> bool {
        let mut sources = [PollFd::new(&self.channel, PollFlags::IN)];
        self.calling
            .try_lock()
            .is_some_and(|_calling| poll(&mut sources, Some(&Timespec::default())) == Ok(1))
    }

    /// Waits until the worker is gone, and says why it is.
    pub fn wait(&self) -> End {
        self.clock.stop();
        // If this fails, the number is only given up early.
        let _ = retry_on_intr(|| poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], None));
        self.id.retire();
        let status = self.child.lock().wait();
        let _calling = self.calling.lock();
        let ending = self.end.get_or_init(|| match (self.channel.receive(), status) {
            (Ok((Reply::Ended(reason), _)), _) => reason,
            (_, Ok(status)) => End::Failed(format!("the worker process ended with {status}")),
            (_, Err(error)) => End::Failed(format!("the worker process was lost: {error}")),
        });
        ending.clone()
    }

    /// Waits for a worker that cannot be talked to, and kills it unless it has closed its socket.
    fn give_up(&self, error: &std::io::Error) -> Error {
        use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        if !matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) {
            self.kill(End::Failed(format!("cannot talk to the worker: {error}")));
        }
        Error::Ended(self.wait())
    }

    /// Sends a request that has no reply, and whose loss the caller will notice in another way.
    pub fn post_unchecked(&self, request: &Request, fds: &[BorrowedFd<'_>]) {
        let _ = self.channel.send(request, fds);
    }

    /// Sends a request that has no reply.
    pub fn post(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.channel.send(request, fds).map_err(|error| self.give_up(&error))
    }

    pub fn call(&self, request: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<(Reply, Vec<OwnedFd>)> {
        self.call_with(request, fds, || ())
    }

    /// `meanwhile` runs while the worker is at it, and must not wait for the worker.
    pub fn call_with(
        &self,
        request: &impl Serialize,
        fds: &[BorrowedFd<'_>],
        meanwhile: impl FnOnce(),
    ) -> Result<(Reply, Vec<OwnedFd>)> {
        self.change_halt(|halt| halt.open_calls += 1);
        let calling = self.calling.lock();
        let answer = self.channel.send(request, fds).and_then(|()| {
            meanwhile();
            self.channel.receive()
        });
        if let Ok((Reply::Ended(reason), _)) = &answer {
            self.kill(reason.clone());
        }
        drop(calling);
        self.change_halt(|halt| halt.open_calls -= 1);
        match answer {
            Ok((Reply::Ended(_), _)) => Err(Error::Ended(self.wait())),
            answer => answer.map_err(|error| self.give_up(&error)),
        }
    }

    pub fn call_expecting_done(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<()> {
        match self.call(request, fds)? {
            (Reply::Done, _) => Ok(()),
            _ => Err(self.unexpected_reply()),
        }
    }

    pub fn unexpected_reply(&self) -> Error {
        self.give_up(&other("it gave the wrong answer"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill(End::PowerOff);
        self.id.retire();
        let _ = self.child.get_mut().wait();
    }
}
