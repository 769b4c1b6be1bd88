//! Guests' serial consoles: one thread keeps the tail of each, unless a caller has taken it over.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, SystemTime};

use forkling_vmm::Worker;
use parking_lot::{Condvar, Mutex};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::failed_consoles::FailedConsoles;
use crate::util::rfc3339;
use crate::{Error, ErrorKind, Home, Result};

/// How much of a console is kept.
const TAIL: usize = 64 * 1024;
/// A caller who has just hung up may not have been noticed yet.
const HANDOVER: Duration = Duration::from_secs(5);
const STOP: u64 = u64::MAX;

/// The tail of two runs' output.
pub(crate) fn join_tails(mut earlier: Vec<u8>, later: &[u8]) -> Vec<u8> {
    earlier.extend(later);
    earlier.split_off(earlier.len().saturating_sub(TAIL))
}

pub(crate) struct Consoles(Arc<Watch>);

struct Watch {
    epoll: OwnedFd,
    stop: OwnedFd,
    next_key: AtomicU64,
    logs: Mutex<HashMap<u64, Weak<ConsoleLog>>>,
    failures: FailedConsoles,
}

fn failed(error: impl std::fmt::Display) -> Error {
    failed!("cannot watch a console: {error}")
}

impl Consoles {
    pub fn start(home: &Home) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        let stop = eventfd(0, EventfdFlags::CLOEXEC).map_err(failed)?;
        epoll::add(&epoll, &stop, EventData::new_u64(STOP), EventFlags::IN).map_err(failed)?;
        let failures = FailedConsoles::new(home.failed_consoles());
        let watch =
            Arc::new(Watch { epoll, stop, next_key: AtomicU64::new(0), logs: Mutex::default(), failures });
        let watching = watch.clone();
        thread::Builder::new().name("consoles".into()).spawn(move || watching.run()).map_err(failed)?;
        Ok(Self(watch))
    }

    /// Starts keeping the worker's console.
    pub fn watch(&self, worker: &Worker) -> Result<Arc<ConsoleLog>> {
        let key = self.0.next_key.fetch_add(1, Ordering::Relaxed);
        let log = Arc::new(ConsoleLog {
            watch: self.0.clone(),
            key,
            socket: worker.console().clone(),
            state: Mutex::new(LogState { tail: VecDeque::new(), taken: false }),
            returned: Condvar::new(),
        });
        self.0.logs.lock().insert(key, Arc::downgrade(&log));
        epoll::add(&self.0.epoll, &*log.socket, EventData::new_u64(key), LISTEN).map_err(failed)?;
        Ok(log)
    }
}

impl Drop for Consoles {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.0.stop, &1_u64.to_ne_bytes());
    }
}

/// One event at a time, so that a console that has closed or been taken over falls silent by itself.
const LISTEN: EventFlags = EventFlags::IN.union(EventFlags::ONESHOT);

impl Watch {
    fn run(&self) {
        let mut events = [MaybeUninit::uninit(); 32];
        loop {
            let Ok((ready, _)) = epoll::wait(&self.epoll, &mut events, None) else { continue };
            for key in ready.iter().map(|event| event.data.u64()) {
                if key == STOP {
                    return;
                }
                let log = self.logs.lock().get(&key).and_then(Weak::upgrade);
                if let Some(log) = log.filter(|log| log.drain()) {
                    log.listen(LISTEN);
                }
            }
        }
    }
}

pub(crate) struct ConsoleLog {
    watch: Arc<Watch>,
    key: u64,
    socket: Arc<UnixStream>,
    state: Mutex<LogState>,
    returned: Condvar,
}

struct LogState {
    tail: VecDeque<u8>,
    taken: bool,
}

impl LogState {
    fn add(&mut self, bytes: &[u8]) {
        self.tail.extend(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL));
    }
}

impl ConsoleLog {
    fn listen(&self, flags: EventFlags) {
        // The socket is registered for as long as `self` lives, so this cannot fail.
        let _ = epoll::modify(&self.watch.epoll, &*self.socket, EventData::new_u64(self.key), flags);
    }

    /// Reads what is waiting, up to a bound so that a flood starves nobody. Returns whether to listen on.
    fn drain(&self) -> bool {
        let mut state = self.state.lock();
        let mut buffer = [0; 16 * 1024];
        for _ in 0..32 {
            if state.taken {
                return false;
            }
            match recv(&*self.socket, &mut buffer, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                Ok((0, _)) | Err(_) => return false,
                Ok((len, _)) => state.add(&buffer[..len]),
            }
        }
        true
    }

    /// Adds a line of Forkling's own.
    pub fn note(&self, text: &str) {
        let mut state = self.state.lock();
        let break_first = if state.tail.back().is_none_or(|last| *last == b'\n') { "" } else { "\n" };
        state.add(format!("{break_first}forkling: {} {text}\n", rfc3339(SystemTime::now())).as_bytes());
    }

    /// Keeps the console in a file and adds its path to `error`, unless the request was at fault.
    pub fn keep_for(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Failed {
            return error;
        }
        self.drain();
        self.note(&error.to_string());
        match self.watch.failures.keep(&self.tail()) {
            Ok(path) => failed!("{error}; its console is in {}", path.display()),
            Err(cause) => failed!("{error}; its console could not be kept: {cause}"),
        }
    }

    pub fn is_taken(&self) -> bool {
        self.state.lock().taken
    }

    pub fn tail(&self) -> Vec<u8> {
        self.drain();
        self.state.lock().tail.iter().copied().collect()
    }

    pub fn take_over(self: &Arc<Self>) -> Result<Console> {
        let mut state = self.state.lock();
        let waited = self.returned.wait_while_for(&mut state, |state| state.taken, HANDOVER);
        ensure!(!waited.timed_out(), conflict!("the console is in use"));
        state.taken = true;
        self.listen(EventFlags::ONESHOT);
        Ok(Console(self.clone()))
    }
}

impl Drop for ConsoleLog {
    fn drop(&mut self) {
        self.watch.logs.lock().remove(&self.key);
        let _ = epoll::delete(&self.watch.epoll, &*self.socket);
    }
}

/// A guest's serial port, for one caller at a time. What is read here is left out of the sandbox's log.
/// It reaches its end when the sandbox stops running.
pub struct Console(Arc<ConsoleLog>);

impl Console {
    /// The socket itself. Do not shut it down: later callers get the same one.
    pub fn socket(&self) -> &UnixStream {
        &self.0.socket
    }
}

impl Read for Console {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket().read(buffer)
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        // The next caller expects the socket as new.
        let _ = self.socket().set_nonblocking(false).and_then(|()| self.socket().set_read_timeout(None));
        self.0.state.lock().taken = false;
        self.0.listen(LISTEN);
        self.0.returned.notify_one();
    }
}
