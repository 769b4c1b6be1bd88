//! Watches the wires of guests that have not used the network, and starts a stack for each that does.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::thread;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};
use parking_lot::Mutex;

use crate::gate::{Gate, HostNetwork};
use crate::stack::Stack;
use crate::{Egress, Policy, Route, Url, Verdict};

const STOP: Token = Token(usize::MAX);

/// One daemon's network.
pub struct Network {
    outside: Arc<HostNetwork>,
    waiting: Arc<Waiting>,
    stop: Waker,
}

struct Waiting {
    registry: Registry,
    links: Mutex<HashMap<Token, Weak<Link>>>,
}

/// One guest's connection to the network. Its stack ends when the other end of the wire closes.
pub struct Link {
    waiting: Arc<Waiting>,
    wire: Arc<OwnedFd>,
    gate: Arc<Gate>,
    /// Present once the stack runs.
    waker: Mutex<Option<Arc<Waker>>>,
}

impl Network {
    /// Starts the thread that waits for guests' first frames. `daemon_port` stays closed on the host's own
    /// addresses, whatever `egress` says.
    pub fn start(egress: Egress, route: Route, daemon_port: Option<u16>) -> io::Result<Self> {
        let poll = Poll::new()?;
        let stop = Waker::new(poll.registry(), STOP)?;
        let waiting = Arc::new(Waiting { registry: poll.registry().try_clone()?, links: Mutex::default() });
        let watched = waiting.clone();
        thread::Builder::new().name("switch".into()).spawn(move || watched.watch(poll))?;
        let outside = Arc::new(HostNetwork { egress, route, daemon_port, outside: Default::default() });
        Ok(Self { outside, waiting, stop })
    }

    /// Connects a guest. `wire` carries one frame in each message, and `log` gets a line for each denial,
    /// and for each place reached if the policy says so.
    pub fn attach(
        &self,
        wire: Arc<OwnedFd>,
        policy: Policy,
        log: impl Fn(Verdict, &str) + Send + Sync + 'static,
    ) -> io::Result<Arc<Link>> {
        let gate = Arc::new(Gate::new(self.outside.clone(), policy, Box::new(log)));
        let link = Arc::new(Link { waiting: self.waiting.clone(), wire, gate, waker: Mutex::default() });
        self.waiting.links.lock().insert(link.token(), Arc::downgrade(&link));
        let wire = link.wire.as_raw_fd();
        self.waiting.registry.register(&mut SourceFd(&wire), link.token(), Interest::READABLE)?;
        Ok(link)
    }

    /// Sends a request from the daemon itself, and returns the status of its answer. It blocks for up to 15 seconds.
    /// An address that is not public must be in `private`.
    pub fn post(
        &self,
        url: &Url,
        private: &Egress,
        headers: &[(&str, &str)],
        body: Vec<u8>,
    ) -> io::Result<u16> {
        self.outside.post(url, private, headers, body)
    }

    /// Fails with `PermissionDenied` if [`Self::post`] would refuse the address as it resolves now.
    pub fn check_post(&self, url: &Url, private: &Egress) -> io::Result<()> {
        self.outside.targets(url, private).map(drop)
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = self.stop.wake();
    }
}

impl Waiting {
    fn watch(&self, mut poll: Poll) {
        let mut events = Events::with_capacity(32);
        loop {
            let _ = poll.poll(&mut events, None);
            for event in events.iter().filter(|event| !event.is_read_closed()) {
                if event.token() == STOP {
                    return;
                }
                let link = self.links.lock().get(&event.token()).and_then(Weak::upgrade);
                if let Some(link) = link {
                    link.start();
                }
            }
        }
    }
}

impl Link {
    fn token(&self) -> Token {
        Token(self.wire.as_raw_fd().cast_unsigned() as usize)
    }

    /// If this fails, the guest's next frame is another try.
    fn start(&self) {
        let mut waker = self.waker.lock();
        if waker.is_none() {
            match Stack::start(self.gate.clone(), self.wire.clone()) {
                Ok(started) => {
                    *waker = Some(started);
                    self.stop_waiting();
                }
                Err(error) => tracing::warn!("cannot start a sandbox's network: {error}"),
            }
        }
    }

    fn stop_waiting(&self) {
        self.waiting.links.lock().remove(&self.token());
        let _ = self.waiting.registry.deregister(&mut SourceFd(&self.wire.as_raw_fd()));
    }

    /// Replaces the sandbox's rules. Open connections that the new rules forbid are cut.
    pub fn set_policy(&self, policy: Policy) {
        *self.gate.policy.lock() = policy.into();
        if let Some(waker) = &*self.waker.lock() {
            let _ = waker.wake();
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.stop_waiting();
    }
}
