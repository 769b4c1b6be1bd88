//! The thread that serves one guest's network, from its first frame until its worker is gone.

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use forkling_devices::MAX_FRAME;
use forkling_protocol::network::{GATEWAY, GUEST};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, TcpPacket, UdpPacket};

use crate::gate::Gate;
use crate::wire::Wire;
use crate::{dns, resolver, tcp, udp};

const FRAMES_PER_TURN: usize = 32;
/// Each has a thread. A query beyond them is dropped, and the guest asks again.
const MAX_LOOK_UPS: usize = 32;
pub(crate) const NAME_SERVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY, resolver::PORT);
const ECHO_REQUEST: u8 = 8;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Ends {
    pub guest_port: u16,
    pub other: SocketAddrV4,
}

/// No socket has these tokens, since their address is 0.0.0.0.
const WIRE: Token = Token(0);
const WAKER: Token = Token(1);

impl Ends {
    /// A TCP and a UDP socket may share it, and each bears a needless wake-up.
    pub fn token(self) -> Token {
        let [address, ports] =
            [self.other.ip().to_bits(), u32::from(self.other.port()) << 16 | u32::from(self.guest_port)];
        Token((address as usize) << 32 | ports as usize)
    }

    fn of(Token(token): Token) -> Self {
        let [a, b, c, d, e, f, g, h] = token.to_be_bytes();
        let other = SocketAddrV4::new([a, b, c, d].into(), u16::from_be_bytes([e, f]));
        Self { guest_port: u16::from_be_bytes([g, h]), other }
    }
}

/// The guest's port, and the answer if there is one.
type Answer = (u16, Option<Vec<u8>>);

pub(crate) struct Stack {
    gate: Arc<Gate>,
    socket: Arc<OwnedFd>,
    poll: Poll,
    waker: Arc<Waker>,
    wire: Wire,
    connections: tcp::Connections,
    flows: udp::Flows,
    look_ups: usize,
    answers: (mpsc::Sender<Answer>, mpsc::Receiver<Answer>),
}

impl Stack {
    /// Returns what makes the stack look at the gate's rules again.
    pub fn start(gate: Arc<Gate>, socket: Arc<OwnedFd>) -> io::Result<Arc<Waker>> {
        let poll = Poll::new()?;
        let waker = Arc::new(Waker::new(poll.registry(), WAKER)?);
        poll.registry().register(
            &mut SourceFd(&socket.as_raw_fd()),
            WIRE,
            Interest::READABLE | Interest::WRITABLE,
        )?;
        let mut wire = Wire::new(socket.clone());
        let (connections, flows) = (tcp::Connections::new(&mut wire), udp::Flows::default());
        let answers = mpsc::channel();
        let mut stack =
            Self { gate, socket, poll, waker: waker.clone(), wire, connections, flows, look_ups: 0, answers };
        let serve = move || {
            stack.serve().unwrap_or_else(|error| tracing::warn!("a sandbox's network failed: {error}"))
        };
        thread::Builder::new().name("network".into()).spawn(serve).map(|_| waker)
    }

    fn serve(&mut self) -> io::Result<()> {
        let (mut events, mut buffer) = (Events::with_capacity(128), vec![0; MAX_FRAME]);
        loop {
            let mut is_drained = false;
            for _ in 0..FRAMES_PER_TURN {
                match recv(&self.socket, &mut buffer[..], RecvFlags::DONTWAIT) {
                    Err(Errno::AGAIN) => {
                        is_drained = true;
                        break;
                    }
                    Ok((0, _)) | Err(_) => return Ok(()),
                    Ok((len, _)) => _ = self.receive(&buffer[..len]),
                }
            }
            self.wire.flush();
            let delays = [
                self.connections.work(&mut self.wire),
                self.flows.work(&mut buffer, &mut self.wire),
                (!is_drained).then_some(Duration::ZERO),
            ];
            match self.poll.poll(&mut events, delays.into_iter().flatten().min()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                other => other?,
            }
            events.iter().for_each(|event| self.wake(event.token()));
        }
    }

    fn wake(&mut self, token: Token) {
        match token {
            WIRE => {}
            WAKER => {
                self.connections.cut_forbidden(&self.gate);
                self.flows.cut_forbidden(&self.gate);
                for (port, answer) in self.answers.1.try_iter() {
                    self.look_ups -= 1;
                    answer.inspect(|answer| self.wire.send_datagram(NAME_SERVER, port, answer));
                }
            }
            _ => {
                self.connections.wake(Ends::of(token), &mut self.wire);
                self.flows.wake(Ends::of(token));
            }
        }
    }

    /// What makes no sense is dropped.
    fn receive(&mut self, frame: &[u8]) -> Option<()> {
        let frame = EthernetFrame::new_checked(frame).ok()?;
        let (kind, packet) = (frame.ethertype(), frame.payload());
        if kind == EthernetProtocol::Arp {
            self.wire.answer_arp(packet);
        }
        let ip = Ipv4Packet::new_checked(packet).ok().filter(|_| kind == EthernetProtocol::Ipv4)?;
        let to = ip.dst_addr();
        let is_unicast = !(to.is_unspecified() || to.is_multicast() || to.is_broadcast());
        if ip.src_addr() != GUEST || !is_unicast || ip.more_frags() || ip.frag_offset() != 0 {
            return None;
        }
        let ends = |guest_port, port| Ends { guest_port, other: SocketAddrV4::new(to, port) };
        let outside = (&self.gate, self.poll.registry(), &mut self.wire);
        match ip.next_header() {
            IpProtocol::Tcp => {
                let tcp = TcpPacket::new_checked(ip.payload()).ok()?;
                let is_first = tcp.syn() && !tcp.ack() && !tcp.rst();
                self.connections.receive(ends(tcp.src_port(), tcp.dst_port()), is_first, packet, outside);
            }
            IpProtocol::Udp => {
                let udp = UdpPacket::new_checked(ip.payload()).ok()?;
                match ends(udp.src_port(), udp.dst_port()) {
                    Ends { guest_port, other: NAME_SERVER } => self.look_up(guest_port, udp.payload()),
                    ends => self.flows.receive(ends, udp.payload(), packet, outside),
                }
            }
            // An ICMP error is never answered with another.
            IpProtocol::Icmp if ip.payload().first() != Some(&ECHO_REQUEST) => {}
            other => {
                self.wire.refuse(packet);
                return self.gate.deny(format_args!("{other} to {to}"), "only TCP and UDP leave a sandbox");
            }
        }
        Some(())
    }

    fn look_up(&mut self, port: u16, query: &[u8]) {
        if self.look_ups < MAX_LOOK_UPS && query.len() <= dns::MAX_QUERY {
            let (gate, query, answers, waker) =
                (self.gate.clone(), query.to_vec(), self.answers.0.clone(), self.waker.clone());
            let work = move || {
                drop(
                    answers
                        .send((port, dns::answer(&gate, &query, dns::Transport::Udp)))
                        .map(|()| waker.wake()),
                )
            };
            self.look_ups += usize::from(thread::Builder::new().name("look-up".into()).spawn(work).is_ok());
        }
    }
}
