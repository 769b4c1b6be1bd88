//! A guest's TCP connections. Each is accepted only once the same one has been made outside, so the guest
//! learns of a refusal from `connect`.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use forkling_protocol::network::{GATEWAY, PREFIX_LEN};
use mio::Interest;
use mio::net::TcpStream;
use mio::unix::SourceFd;
use rustix::net::{SendFlags, Shutdown, sockopt};
use rustix::rand::{GetRandomFlags, getrandom};
use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};

use crate::endpoints::{Context, Endpoints, NAME_SERVER};
use crate::gate::{Gate, Plan};
use crate::proxy::{self, Inspected};
use crate::rules::Target;
use crate::wire::{Port, Wire};
use crate::{dns, outside};

const MAX_CONNECTIONS: usize = 1024;
/// Each has a thread.
const MAX_TO_NAME_SERVER: usize = 32;
/// Each way, for the first connections and for the rest: 152 MiB at most for one guest.
const BUFFERS: [usize; 2] = [256 << 10, 64 << 10];
const LARGE_BUFFERS: usize = 64;
/// A guest forgets a closed connection without a word if the other end stays open.
const PROBE_HALF_CLOSED: Duration = Duration::from_secs(75);

pub(crate) struct Connections {
    interface: Interface,
    sockets: SocketSet<'static>,
    all: HashMap<Endpoints, Connection>,
    begun: std::time::Instant,
    /// Each thread that serves DNS holds a clone, since it may outlast its connection.
    dns_threads: Arc<()>,
}

struct Connection {
    peer: Peer,
    /// A stream socket that does not block.
    outside: OwnedFd,
    stage: Stage,
    /// Whether a call on `outside` may do something.
    readable: bool,
    writable: bool,
    /// Once the guest has closed its side: what it sent that has yet to go out.
    unsent: Option<Vec<u8>>,
    is_delivered: bool,
}

/// What is at the other end of a connection's socket.
enum Peer {
    /// It judges each query itself.
    NameServer,
    Server(Target),
    Proxy(Inspected),
}

enum Stage {
    /// With the guest's first packet.
    Connecting(Vec<u8>),
    Open(SocketHandle),
}

impl Connections {
    pub fn new(wire: &mut Wire) -> Self {
        let mut config = Config::new(HardwareAddress::Ip);
        let mut seed = [0; 8];
        getrandom(&mut seed, GetRandomFlags::empty()).expect("the kernel has getrandom");
        config.random_seed = u64::from_ne_bytes(seed);
        let mut interface = Interface::new(config, &mut Port(wire, None), Instant::ZERO);
        interface.update_ip_addrs(|own| own.extend([IpCidr::new(GATEWAY.into(), PREFIX_LEN)]));
        interface.set_any_ip(true);
        Self {
            interface,
            sockets: SocketSet::new(Vec::new()),
            all: HashMap::new(),
            begun: std::time::Instant::now(),
            dns_threads: Arc::default(),
        }
    }

    fn now(&self) -> Instant {
        Instant::ZERO + self.begun.elapsed().into()
    }

    /// A packet that no socket takes is answered with a reset.
    fn feed(&mut self, ends: Endpoints, packet: &[u8], wire: &mut Wire) {
        self.interface.poll_ingress_single(self.now(), &mut Port(wire, Some(packet)), &mut self.sockets);
        // After a failed handshake a socket listens again, and would take the next connection for its own.
        if let Some(Connection { stage: Stage::Open(handle), .. }) = self.all.get(&ends)
            && self.sockets.get::<Socket>(*handle).is_listening()
        {
            self.sockets.remove(*handle);
            self.all.remove(&ends);
        }
    }

    pub fn receive(&mut self, ends: Endpoints, is_first: bool, packet: &[u8], context: Context<'_>) {
        let is_connecting = |connection: &Connection| matches!(connection.stage, Stage::Connecting(_));
        match self.all.get(&ends).map(is_connecting) {
            Some(true) => {}
            None if is_first && self.connect(ends, packet, &context).is_some() => {}
            _ => self.feed(ends, packet, context.wire),
        }
    }

    fn connect(&mut self, ends: Endpoints, packet: &[u8], context: &Context<'_>) -> Option<()> {
        let Context { gate, registry, .. } = context;
        if self.all.len() >= MAX_CONNECTIONS {
            return gate.deny("TCP", format_args!("a sandbox may have {MAX_CONNECTIONS} connections open"));
        }
        let (peer, outside) = if ends.other == NAME_SERVER {
            (Peer::NameServer, self.start_name_server(gate)?)
        } else {
            match gate.open_tcp(ends.other)? {
                Plan::Direct(permit) => (Peer::Server(permit.target), dial(permit.address).ok()?.into()),
                Plan::Inspect(target) => {
                    proxy::start(gate, target).map(|(held, end)| (Peer::Proxy(held), end)).ok()?
                }
            }
        };
        let interest = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut SourceFd(&outside.as_raw_fd()), ends.token(), interest).ok()?;
        let stage = Stage::Connecting(packet.to_vec());
        let connection = Connection {
            peer,
            outside,
            stage,
            readable: true,
            writable: true,
            unsent: None,
            is_delivered: false,
        };
        self.all.insert(ends, connection);
        Some(())
    }

    /// Returns a socket at whose other end a thread answers DNS queries.
    fn start_name_server(&self, gate: &Arc<Gate>) -> Option<OwnedFd> {
        if Arc::strong_count(&self.dns_threads) > MAX_TO_NAME_SERVER {
            let why = format_args!("a sandbox may have {MAX_TO_NAME_SERVER} connections to its name server");
            return gate.deny("DNS over TCP", why);
        }
        let (ours, theirs) = UnixStream::pair().ok()?;
        ours.set_nonblocking(true).ok()?;
        let gate = gate.clone();
        let counted = self.dns_threads.clone();
        let serve = move || {
            let _counted = counted;
            let _ = dns::serve(&gate, theirs);
        };
        thread::Builder::new().name("look-up".into()).spawn(serve).ok()?;
        Some(ours.into())
    }

    /// Handles an event on the host's socket of a connection.
    pub fn wake(&mut self, ends: Endpoints, wire: &mut Wire) {
        let size = BUFFERS[usize::from(self.all.len() > LARGE_BUFFERS)];
        let Some(connection) = self.all.get_mut(&ends) else { return };
        connection.readable = true;
        connection.writable = true;
        let Stage::Connecting(first) = &mut connection.stage else { return };
        let Some(is_connected) = connection.peer.has_accepted(&connection.outside) else { return };
        let first = std::mem::take(first);
        let [incoming, outgoing] = [(); 2].map(|()| SocketBuffer::new(vec![0; size]));
        let mut socket = Socket::new(incoming, outgoing);
        if is_connected && socket.listen(ends.other).is_ok() {
            socket.set_nagle_enabled(false);
            socket.set_ack_delay(None);
            connection.stage = Stage::Open(self.sockets.add(socket));
        } else {
            self.all.remove(&ends);
        }
        self.feed(ends, &first, wire);
    }

    pub fn close_forbidden(&mut self, gate: &Gate) {
        self.all.retain(|_, connection| match connection.stage {
            _ if connection.peer.is_still_allowed(gate) => true,
            // The guest asks again, and is refused.
            Stage::Connecting(_) => false,
            Stage::Open(handle) => {
                connection.abort(self.sockets.get_mut(handle));
                true
            }
        });
    }

    /// Moves what can be moved, and says how soon to be called again without any news.
    pub fn work(&mut self, wire: &mut Wire) -> Option<Duration> {
        for connection in self.all.values_mut() {
            let Stage::Open(handle) = connection.stage else { continue };
            let socket = self.sockets.get_mut(handle);
            if connection.forward_to_host(socket).and_then(|()| connection.forward_to_guest(socket)).is_err()
            {
                connection.abort(socket);
            }
        }
        let now = self.now();
        while self.interface.poll_egress(now, &mut Port(wire, None), &mut self.sockets) != PollResult::None {}
        if wire.is_full() {
            return None;
        }
        self.all.retain(|_, connection| {
            let Stage::Open(handle) = connection.stage else { return true };
            let is_over = !self.sockets.get::<Socket>(handle).is_open()
                && (connection.is_delivered || connection.unsent.is_none());
            if is_over {
                self.sockets.remove(handle);
            }
            !is_over
        });
        self.interface.poll_delay(now, &self.sockets).map(Into::into)
    }
}

/// Begins a connection to the outside.
fn dial(address: SocketAddrV4) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address.into())?;
    outside::set_up(&stream).map(|()| stream)
}

impl Peer {
    /// Gives nothing while that is open.
    fn has_accepted(&self, socket: &OwnedFd) -> Option<bool> {
        if let Self::Proxy(_) = self {
            let read = rustix::io::read(socket, &mut [0]);
            return (read != Err(rustix::io::Errno::AGAIN)).then_some(read == Ok(1));
        }
        let is_connected = rustix::net::getpeername(socket).is_ok();
        (is_connected || !matches!(sockopt::socket_error(socket), Ok(Ok(())))).then_some(is_connected)
    }

    fn is_still_allowed(&self, gate: &Gate) -> bool {
        match self {
            Self::NameServer => true,
            Self::Server(target) => gate.still_allows(target),
            Self::Proxy(inspected) => {
                inspected.allowed.lock().as_ref().is_none_or(|target| gate.still_allows(target))
            }
        }
    }
}

fn send(socket: &OwnedFd, data: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(socket, data, SendFlags::NOSIGNAL)?)
}

/// `None` if the call would have blocked.
fn attempt(ready: &mut bool, result: io::Result<usize>) -> io::Result<Option<usize>> {
    *ready = !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    if *ready { result.map(Some) } else { Ok(None) }
}

impl Connection {
    fn abort(&mut self, socket: &mut Socket<'_>) {
        socket.abort();
        self.unsent = None;
    }

    /// From the guest to the outside.
    fn forward_to_host(&mut self, socket: &mut Socket<'_>) -> io::Result<()> {
        // smoltcp drops what is unread soon after both sides have closed, however slow the reader is.
        let has_ended = matches!(socket.state(), State::CloseWait | State::Closing | State::TimeWait);
        if has_ended && self.unsent.is_none() {
            let mut rest = vec![0; socket.recv_queue()];
            let _ = socket.recv_slice(&mut rest);
            self.unsent = Some(rest);
            socket.set_keep_alive(Some(PROBE_HALF_CLOSED.into()));
        }
        while self.writable && socket.can_recv() {
            let written = socket.recv(|data| {
                let written = send(&self.outside, data);
                (*written.as_ref().unwrap_or(&0), written)
            });
            attempt(&mut self.writable, written.map_err(io::Error::other)?)?;
        }
        while let Some(rest) = self.unsent.as_mut().filter(|_| self.writable && !self.is_delivered) {
            if rest.is_empty() {
                self.is_delivered = true;
                // If the other end is gone, reading says so, after the data that it sent first.
                let _ = rustix::net::shutdown(&self.outside, Shutdown::Write);
            } else {
                rest.drain(..attempt(&mut self.writable, send(&self.outside, rest))?.unwrap_or(0));
            }
        }
        Ok(())
    }

    /// From the outside to the guest.
    fn forward_to_guest(&mut self, socket: &mut Socket<'_>) -> io::Result<()> {
        while self.readable && socket.can_send() {
            let read = socket.send(|room| {
                let read = rustix::io::read(&self.outside, room).map_err(io::Error::from);
                (*read.as_ref().unwrap_or(&0), read)
            });
            if attempt(&mut self.readable, read.map_err(io::Error::other)?)? == Some(0) {
                if matches!(&self.peer, Peer::Proxy(inspected) if *inspected.is_cut.borrow()) {
                    return Err(ErrorKind::ConnectionReset.into());
                }
                socket.close();
            }
        }
        Ok(())
    }
}

impl Drop for Connection {
    /// Data that was cut short must not look complete.
    fn drop(&mut self) {
        match &self.peer {
            _ if self.is_delivered => {}
            Peer::Proxy(inspected) => _ = inspected.is_cut.send_replace(true),
            _ => _ = sockopt::set_socket_linger(&self.outside, Some(Duration::ZERO)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;

    #[test]
    fn an_idle_connection_is_probed_before_a_nat_forgets_it() {
        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let stream =
            dial(SocketAddrV4::new(Ipv4Addr::LOCALHOST, server.local_addr().unwrap().port())).unwrap();
        assert!(sockopt::socket_keepalive(&stream).unwrap());
        let [idle, interval] =
            [sockopt::tcp_keepidle(&stream), sockopt::tcp_keepintvl(&stream)].map(Result::unwrap);
        let given_up = idle + interval * sockopt::tcp_keepcnt(&stream).unwrap();
        assert_eq!([idle.as_secs(), given_up.as_secs()], [60, 180]);
    }
}
