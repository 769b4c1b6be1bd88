//! The thread that serves one guest's network, from its first frame until its worker is gone.

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use forkling_devices::MAX_FRAME;
use forkling_protocol::network::GUEST;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, TcpPacket, UdpPacket};

use crate::endpoints::{Context, Endpoints, NAME_SERVER};
use crate::gate::Gate;
use crate::wire::Wire;
use crate::{dns, tcp, udp};

const FRAMES_PER_ROUND: usize = 32;
/// Each has a thread. A query beyond them is dropped, and the guest asks again.
const MAX_LOOK_UPS: usize = 32;
const ECHO_REQUEST: u8 = 8;

/// No socket has these tokens, since their address is 0.0.0.0.
const WIRE: Token = Token(0);
const WAKER: Token = Token(1);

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
        let interest = Interest::READABLE | Interest::WRITABLE;
        poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), WIRE, interest)?;
        let mut wire = Wire::new(socket.clone());
        let connections = tcp::Connections::new(&mut wire);
        let flows = udp::Flows::default();
        let answers = mpsc::channel();
        let mut stack =
            Self { gate, socket, poll, waker: waker.clone(), wire, connections, flows, look_ups: 0, answers };
        let serve = move || {
            if let Err(error) = stack.serve() {
                tracing::warn!("a sandbox's network failed: {error}");
            }
        };
        thread::Builder::new().name("network".into()).spawn(serve)?;
        Ok(waker)
    }

    fn serve(&mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(128);
        let mut buffer = vec![0; MAX_FRAME];
        loop {
            let mut is_drained = false;
            for _ in 0..FRAMES_PER_ROUND {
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
                self.connections.close_forbidden(&self.gate);
                self.flows.close_forbidden(&self.gate);
                for (port, answer) in self.answers.1.try_iter() {
                    self.look_ups -= 1;
                    if let Some(answer) = answer {
                        self.wire.send_datagram(NAME_SERVER, port, &answer);
                    }
                }
            }
            _ => {
                self.connections.wake(Endpoints::of(token), &mut self.wire);
                self.flows.wake(Endpoints::of(token));
            }
        }
    }

    /// What makes no sense is dropped.
    fn receive(&mut self, frame: &[u8]) -> Option<()> {
        let frame = EthernetFrame::new_checked(frame).ok()?;
        let kind = frame.ethertype();
        let packet = frame.payload();
        if kind == EthernetProtocol::Arp {
            self.wire.answer_arp(packet);
        }
        let ip = Ipv4Packet::new_checked(packet).ok().filter(|_| kind == EthernetProtocol::Ipv4)?;
        let to = ip.dst_addr();
        let is_unicast = !(to.is_unspecified() || to.is_multicast() || to.is_broadcast());
        if ip.src_addr() != GUEST || !is_unicast || ip.more_frags() || ip.frag_offset() != 0 {
            return None;
        }
        let ends = |guest_port, port| Endpoints { guest_port, other: SocketAddrV4::new(to, port) };
        let context = Context { gate: &self.gate, registry: self.poll.registry(), wire: &mut self.wire };
        match ip.next_header() {
            IpProtocol::Tcp => {
                let tcp = TcpPacket::new_checked(ip.payload()).ok()?;
                let is_first = tcp.syn() && !tcp.ack() && !tcp.rst();
                self.connections.receive(ends(tcp.src_port(), tcp.dst_port()), is_first, packet, context);
            }
            IpProtocol::Udp => {
                let udp = UdpPacket::new_checked(ip.payload()).ok()?;
                match ends(udp.src_port(), udp.dst_port()) {
                    Endpoints { guest_port, other: NAME_SERVER } => self.look_up(guest_port, udp.payload()),
                    ends => self.flows.receive(ends, udp.payload(), packet, context),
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
        if self.look_ups >= MAX_LOOK_UPS || query.len() > dns::MAX_QUERY {
            return;
        }
        let query = query.to_vec();
        let gate = self.gate.clone();
        let answers = self.answers.0.clone();
        let waker = self.waker.clone();
        let work = move || {
            if answers.send((port, dns::answer(&gate, &query, dns::Transport::Udp))).is_ok() {
                let _ = waker.wake();
            }
        };
        if thread::Builder::new().name("look-up".into()).spawn(work).is_ok() {
            self.look_ups += 1;
        }
    }
}
