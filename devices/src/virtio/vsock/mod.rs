//! The socket device (virtio 1.2, section 5.10), for streams that the host opens.
//!
//! Connections do not survive a restore. The transport-reset event would tell the guest so, but it
//! travels in its own queue and can overtake, and so kill, a connection made after the restore.
//! Each old connection gets an RST instead, ahead of all other packets, and ports are not reused.

mod connection;
mod packet;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{Timespec, epoll};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use virtio_queue::Reader;

use self::connection::Connection;
use self::packet::{GUEST_CID, HEADER_LEN, Header, MAX_PAYLOAD, Op, Ports};
use super::{Broken, Budget, Device, QueueResult, Ring};
use crate::{Error, GuestMemory, Result};

const MAX_CONNECTIONS: usize = 4096;
/// With this many RSTs undelivered, nothing that could cause another is taken on. Connections that
/// are already open can still add theirs.
const MAX_RESETS: usize = 2 * MAX_CONNECTIONS;
const FIRST_PORT: u32 = 1024;
const EVENTS_PER_ROUND: usize = 64;

pub(crate) struct Vsock {
    poller: OwnedFd,
    /// Streams that have no host port yet, with their guest ports and whether they are in the background.
    waiting: VecDeque<(u32, UnixStream, bool)>,
    /// By host port.
    connections: BTreeMap<u32, Connection>,
    /// Host ports that may have a packet for the guest, served in turn from `next_turn`.
    senders: BTreeSet<u32>,
    next_turn: u32,
    resets: VecDeque<Ports>,
    next_port: u32,
    payload: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Saved {
    /// Every connection that the guest may still believe in.
    stale: Vec<Ports>,
    next_port: u32,
}

impl Vsock {
    pub fn has_connections(&self) -> bool {
        !self.waiting.is_empty() || self.connections.values().any(|connection| !connection.is_background)
    }

    pub fn new() -> Result<Self> {
        Ok(Self {
            poller: epoll::create(epoll::CreateFlags::CLOEXEC)
                .map_err(Error::system("create the vsock epoll set"))?,
            waiting: VecDeque::new(),
            connections: BTreeMap::new(),
            senders: BTreeSet::new(),
            next_turn: 0,
            resets: VecDeque::new(),
            next_port: FIRST_PORT,
            payload: Vec::new(),
        })
    }

    pub fn connect(&mut self, guest_port: u32, stream: UnixStream, is_background: bool) {
        if self.waiting.len() + self.connections.len() < MAX_CONNECTIONS {
            self.waiting.push_back((guest_port, stream, is_background));
        }
    }

    /// Closes every stream without telling the guest, which a restore does.
    pub fn disconnect(&mut self) {
        self.waiting.clear();
        self.reset();
    }

    fn admit_waiting(&mut self) {
        while self.resets.len() < MAX_RESETS
            && let Some((guest, stream, is_background)) = self.waiting.pop_front()
        {
            let host = self.allocate_port();
            if let Ok(mut connection) = Connection::new(Ports { host, guest }, stream, &self.poller) {
                connection.is_background = is_background;
                self.connections.insert(host, connection);
                self.senders.insert(host);
            }
        }
    }

    /// A port comes round again only after four billion others. `u32::MAX` means "any port".
    fn allocate_port(&mut self) -> u32 {
        loop {
            let port = self.next_port;
            self.next_port = if port < u32::MAX - 1 { port + 1 } else { FIRST_PORT };
            if !self.connections.contains_key(&port) {
                return port;
            }
        }
    }

    fn poll_streams(&mut self) {
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_ROUND];
        // After an interruption the events are still there for the next round.
        let Ok((events, _)) = epoll::wait(&self.poller, &mut events, Some(&Timespec::default())) else {
            return;
        };
        for &mut epoll::Event { flags, data, .. } in events {
            if let Ok(port) = u32::try_from(data.u64())
                && let Some(connection) = self.connections.get_mut(&port)
            {
                connection.on_socket_event(flags);
                self.update_connection(port, true);
            }
        }
    }

    /// Queues a changed connection for sending, or closes it if it is finished or not `healthy`.
    fn update_connection(&mut self, port: u32, healthy: bool) {
        let Some(connection) = self.connections.get_mut(&port) else { return };
        let stays_open =
            healthy && !connection.is_finished() && connection.update_interest(&self.poller).is_ok();
        if stays_open && connection.wants_to_send() {
            self.senders.insert(port);
        } else {
            self.senders.remove(&port);
        }
        if !stays_open && let Some(connection) = self.connections.remove(&port) {
            if connection.is_known_to_guest() {
                self.resets.push_back(connection.ports);
            }
            connection.close(&self.poller);
        }
    }

    fn take_from_guest(&mut self, memory: &GuestMemory, ring: &mut Ring, budget: &mut Budget) -> QueueResult {
        while !budget.is_spent()
            && self.resets.len() < MAX_RESETS
            && let Some(chain) = ring.pop(memory)?
        {
            let head = chain.head_index();
            let mut packet = chain.reader(memory)?;
            if let Ok(Some(header)) = Header::read(&mut packet) {
                self.dispatch(&header, &mut packet);
            }
            budget.charge(packet.bytes_read() as u64);
            ring.complete(memory, head, 0)?;
        }
        Ok(())
    }

    fn dispatch(&mut self, header: &Header, packet: &mut Reader) {
        let port = header.ports.host;
        match self.connections.get_mut(&port).filter(|connection| connection.ports == header.ports) {
            Some(connection) => {
                let len = header.len as usize;
                let healthy = len <= MAX_PAYLOAD && {
                    let payload = prefix(&mut self.payload, len);
                    packet.read_exact(payload).is_ok() && connection.on_packet(header, payload)
                };
                self.update_connection(port, healthy);
            }
            // Answering an RST with an RST would never end.
            None if header.op == Op::Reset => {}
            None => self.resets.push_back(header.ports),
        }
    }

    fn give_to_guest(&mut self, memory: &GuestMemory, ring: &mut Ring, budget: &mut Budget) -> QueueResult {
        while !budget.is_spent()
            && (!self.resets.is_empty() || !self.senders.is_empty())
            && let Some(chain) = ring.pop(memory)?
        {
            let head = chain.head_index();
            let mut packet = chain.writer(memory)?;
            let room =
                packet.available_bytes().checked_sub(HEADER_LEN).filter(|room| *room > 0).ok_or(Broken)?;
            if let Some(header) = self.next_packet(room.min(MAX_PAYLOAD)) {
                header.write(&mut packet)?;
                packet.write_all(&self.payload[..header.len as usize])?;
                ring.complete(memory, head, packet.bytes_written())?;
            } else {
                ring.unpop();
            }
            budget.charge(packet.bytes_written() as u64);
        }
        Ok(())
    }

    fn next_packet(&mut self, room: usize) -> Option<Header> {
        if let Some(ports) = self.resets.pop_front() {
            return Some(Header::reset(ports));
        }
        let port = *self.senders.range(self.next_turn..).next().or(self.senders.first())?;
        self.next_turn = port.wrapping_add(1);
        let header = self.connections.get_mut(&port)?.next_packet(prefix(&mut self.payload, room));
        self.update_connection(port, true);
        header
    }
}

/// The first `len` bytes of a buffer that grows on demand.
fn prefix(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    buffer.resize(buffer.len().max(len), 0);
    &mut buffer[..len]
}

/// Readable when a host socket has news.
impl AsFd for Vsock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Device for Vsock {
    const NAME: &str = "vsock";
    const VERSION: u32 = 1;
    const ID: u32 = VIRTIO_ID_VSOCK;
    const FEATURES: u64 = 0;
    const QUEUES: usize = 3;

    type Saved = Saved;

    fn config(&self) -> Vec<u8> {
        GUEST_CID.to_le_bytes().to_vec()
    }

    fn process(&mut self, memory: &GuestMemory, rings: &mut [Ring], budget: &mut Budget) -> QueueResult {
        let [to_guest, from_guest, _events] = rings else { return Err(Broken) };
        self.admit_waiting();
        self.poll_streams();
        // Each direction has its own budget, so that a flood one way cannot starve the other.
        let mut inbound = Budget::new();
        self.take_from_guest(memory, from_guest, &mut inbound)?;
        let held_back = self.resets.len() >= MAX_RESETS || !self.waiting.is_empty();
        self.give_to_guest(memory, to_guest, budget)?;
        // No doorbell will announce work that was put off, so another round has to be asked for.
        if inbound.is_spent() || (held_back && self.resets.len() < MAX_RESETS) {
            budget.spend_all();
        }
        Ok(())
    }

    /// Waiting streams stay, for the next driver.
    fn reset(&mut self) {
        for connection in std::mem::take(&mut self.connections).into_values() {
            connection.close(&self.poller);
        }
        self.senders.clear();
        self.resets.clear();
    }

    fn save(&self) -> Saved {
        let Self {
            poller: _,
            waiting: _,
            connections,
            senders: _,
            next_turn: _,
            resets,
            next_port,
            payload: _,
        } = self;
        let open = connections.values().filter(|connection| connection.is_known_to_guest());
        Saved {
            stale: resets.iter().copied().chain(open.map(|connection| connection.ports)).collect(),
            next_port: *next_port,
        }
    }

    fn restore(&mut self, Saved { stale, next_port }: Saved) -> Result<(), String> {
        if stale.len() > MAX_RESETS + MAX_CONNECTIONS {
            return Err(format!("it lists {} connections", stale.len()));
        }
        if !(FIRST_PORT..u32::MAX).contains(&next_port) {
            return Err(format!("{next_port} is not a host port"));
        }
        self.resets = stale.into();
        self.next_port = next_port;
        Ok(())
    }
}
