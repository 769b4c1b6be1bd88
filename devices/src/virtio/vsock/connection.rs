//! One vsock stream joined to a host socket: credit in both directions, and each half's end.

use std::collections::VecDeque;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags};

use super::packet::{CLOSED, Credit, Header, NO_RECEIVE, NO_SEND, Op, Ports};

/// The most that is kept of a guest's bytes while the host socket is full.
const CAPACITY: u32 = 128 * 1024;

/// Edge-triggered, so that a socket whose bytes the guest has no room for does not stay ready.
const EVENTS: EventFlags = EventFlags::IN.union(EventFlags::ET);

#[derive(PartialEq)]
enum Phase {
    /// The guest has not been asked yet.
    New,
    Requested,
    Open,
    /// The guest's end is gone; what it sent before is still delivered.
    Gone,
}

pub(super) struct Connection {
    pub ports: Ports,
    /// Whether the guest counts as idle while it is open.
    pub is_background: bool,
    stream: UnixStream,
    phase: Phase,

    // From the host to the guest.
    maybe_readable: bool,
    sent: u32,
    guest_credit: Credit,

    // From the guest to the host.
    backlog: VecDeque<u8>,
    watching_writable: bool,
    forwarded: u32,
    announced_forwarded: u32,
    credit_requested: bool,
    end_delivered: bool,

    // Shutdown flags.
    guest_shutdown: u32,
    host_shutdown: u32,
    announced_shutdown: u32,
}

impl Connection {
    pub fn new(ports: Ports, stream: UnixStream, poller: &OwnedFd) -> Result<Self, Errno> {
        epoll::add(poller, &stream, EventData::new_u64(ports.host.into()), EVENTS)?;
        Ok(Self {
            ports,
            is_background: false,
            stream,
            phase: Phase::New,
            maybe_readable: false,
            sent: 0,
            guest_credit: Credit::default(),
            backlog: VecDeque::new(),
            watching_writable: false,
            forwarded: 0,
            announced_forwarded: 0,
            credit_requested: false,
            end_delivered: false,
            guest_shutdown: 0,
            host_shutdown: 0,
            announced_shutdown: 0,
        })
    }

    /// Ends the stream even if the descriptor has duplicates, which closing alone would not.
    pub fn close(self, poller: &OwnedFd) {
        let _ = epoll::delete(poller, &self.stream);
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    /// Whether the guest may still have a socket for this connection.
    pub fn is_known_to_guest(&self) -> bool {
        matches!(self.phase, Phase::Requested | Phase::Open)
    }

    /// Whether no byte can move in either direction any more.
    pub fn is_finished(&self) -> bool {
        let to_host_done = self.guest_shutdown & NO_SEND != 0 || self.announced_shutdown & NO_RECEIVE != 0;
        let to_guest_done = self.guest_shutdown & NO_RECEIVE != 0 || self.announced_shutdown & NO_SEND != 0;
        to_host_done && to_guest_done && self.backlog.is_empty()
    }

    pub fn on_socket_event(&mut self, events: EventFlags) {
        self.maybe_readable = true;
        if events.intersects(EventFlags::HUP | EventFlags::ERR) {
            self.host_shutdown |= NO_RECEIVE;
        }
        self.flush();
    }

    /// Applies a packet from the guest. Returns false if it breaks the protocol.
    pub fn on_packet(&mut self, header: &Header, payload: &[u8]) -> bool {
        self.guest_credit = header.credit;
        match (&self.phase, header.op) {
            (_, Op::Reset) => {
                self.phase = Phase::Gone;
                self.on_guest_shutdown(CLOSED);
            }
            (Phase::Gone, _) | (Phase::Open, Op::CreditUpdate) => {}
            (Phase::Requested, Op::Response) => self.phase = Phase::Open,
            (Phase::Open, Op::CreditRequest) => self.credit_requested = true,
            (Phase::Open, Op::Shutdown) => self.on_guest_shutdown(header.flags & CLOSED),
            (Phase::Open, Op::Data)
                if self.guest_shutdown & NO_SEND == 0
                    && self.backlog.len() + payload.len() <= CAPACITY as usize =>
            {
                let taken = if self.backlog.is_empty() {
                    send(&self.stream, payload, &mut self.host_shutdown)
                } else {
                    0
                };
                self.forwarded = wrapping_add(self.forwarded, taken);
                self.backlog.extend(&payload[taken..]);
            }
            _ => return false,
        }
        true
    }

    fn on_guest_shutdown(&mut self, flags: u32) {
        self.guest_shutdown |= flags;
        if flags & NO_RECEIVE != 0 {
            let _ = self.stream.shutdown(Shutdown::Read);
        }
        self.flush();
    }

    /// Moves the backlog into the socket, and after it the end of the guest's bytes.
    fn flush(&mut self) {
        while !self.backlog.is_empty() {
            let taken = send(&self.stream, self.backlog.as_slices().0, &mut self.host_shutdown);
            if taken == 0 {
                return;
            }
            self.backlog.drain(..taken);
            self.forwarded = wrapping_add(self.forwarded, taken);
        }
        self.backlog.shrink_to_fit();
        // Shutting down wakes the socket's pollers, this one included, so it must happen only once.
        if self.guest_shutdown & NO_SEND != 0 && !std::mem::replace(&mut self.end_delivered, true) {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    /// Asks to hear of room in the socket only while there is a backlog.
    pub fn update_interest(&mut self, poller: &OwnedFd) -> Result<(), Errno> {
        let wanted = !self.backlog.is_empty();
        if std::mem::replace(&mut self.watching_writable, wanted) == wanted {
            return Ok(());
        }
        let events = if wanted { EVENTS | EventFlags::OUT } else { EVENTS };
        epoll::modify(poller, &self.stream, EventData::new_u64(self.ports.host.into()), events)
    }

    /// Whether [`next_packet`](Self::next_packet) may have something.
    pub fn wants_to_send(&self) -> bool {
        match self.phase {
            Phase::New => true,
            Phase::Open => {
                self.may_read() || self.host_shutdown != self.announced_shutdown || self.owes_credit()
            }
            Phase::Requested | Phase::Gone => false,
        }
    }

    /// Makes the next packet for the guest, with its payload at the start of `payload`.
    pub fn next_packet(&mut self, payload: &mut [u8]) -> Option<Header> {
        if self.phase == Phase::New {
            self.phase = Phase::Requested;
            return Some(self.header(Op::Request, 0, 0));
        }
        if let Some(len) = self.read(payload) {
            self.sent = self.sent.wrapping_add(len);
            return Some(self.header(Op::Data, len, 0));
        }
        if self.host_shutdown != self.announced_shutdown {
            self.announced_shutdown = self.host_shutdown;
            return Some(self.header(Op::Shutdown, 0, self.host_shutdown));
        }
        self.owes_credit().then(|| self.header(Op::CreditUpdate, 0, 0))
    }

    fn read(&mut self, payload: &mut [u8]) -> Option<u32> {
        if !self.may_read() {
            return None;
        }
        let room = payload.len().min(self.guest_room() as usize);
        match retry_on_intr(|| rustix::net::recv(&self.stream, &mut payload[..room], RecvFlags::DONTWAIT)) {
            Err(Errno::AGAIN) => self.maybe_readable = false,
            Ok((0, _)) | Err(_) => self.host_shutdown |= NO_SEND,
            Ok((len, _)) => return u32::try_from(len).ok(),
        }
        None
    }

    fn may_read(&self) -> bool {
        self.maybe_readable
            && self.host_shutdown & NO_SEND == 0
            && self.guest_shutdown & NO_RECEIVE == 0
            && self.guest_room() > 0
    }

    fn guest_room(&self) -> u32 {
        self.guest_credit.capacity.saturating_sub(self.sent.wrapping_sub(self.guest_credit.forwarded))
    }

    fn owes_credit(&self) -> bool {
        // Linux limits what it has in flight to the smaller of the two buffers.
        let window = CAPACITY.min(self.guest_credit.capacity);
        self.credit_requested || self.forwarded.wrapping_sub(self.announced_forwarded) > window / 4
    }

    fn header(&mut self, op: Op, len: u32, flags: u32) -> Header {
        self.announced_forwarded = self.forwarded;
        self.credit_requested = false;
        let credit = Credit { capacity: CAPACITY, forwarded: self.forwarded };
        Header { ports: self.ports, op, len, flags, credit }
    }
}

/// Returns how many bytes are dealt with. Once the host stops reading, all of them are discarded.
fn send(stream: &UnixStream, bytes: &[u8], host_shutdown: &mut u32) -> usize {
    match retry_on_intr(|| rustix::net::send(stream, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)) {
        Ok(len) => len,
        Err(Errno::AGAIN) => 0,
        Err(_) => {
            *host_shutdown |= NO_RECEIVE;
            bytes.len()
        }
    }
}

#[allow(clippy::cast_possible_truncation, reason = "the protocol counts modulo 2^32")]
fn wrapping_add(counter: u32, len: usize) -> u32 {
    counter.wrapping_add(len as u32)
}
