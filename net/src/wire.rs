//! Frames on their way to a guest.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use forkling_devices::{GATEWAY_MAC, GUEST_MAC, MTU};
use forkling_protocol::network::{GATEWAY, GUEST};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use smoltcp::phy::{self, Checksum, ChecksumCapabilities, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetAddress, EthernetProtocol,
    IPV4_HEADER_LEN, Icmpv4DstUnreachable, Icmpv4Message, Icmpv4Packet, IpProtocol, Ipv4Packet, Ipv4Repr,
    UDP_HEADER_LEN, UdpPacket, UdpRepr,
};

/// Beyond this, answers to a guest that sends and does not listen are dropped.
const MAX_BACKLOG: usize = 64;
pub(crate) const MAX_DATAGRAM: usize = MTU as usize - IPV4_HEADER_LEN - UDP_HEADER_LEN;

pub(crate) struct Wire {
    socket: Arc<OwnedFd>,
    backlog: VecDeque<Vec<u8>>,
}

impl Wire {
    pub fn new(socket: Arc<OwnedFd>) -> Self {
        Self { socket, backlog: VecDeque::new() }
    }

    pub fn is_full(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn flush(&mut self) {
        while let Some(frame) = self.backlog.front()
            && send(&self.socket, frame, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) != Err(Errno::AGAIN)
        {
            self.backlog.pop_front();
        }
    }

    fn send<R>(&mut self, kind: EthernetProtocol, len: usize, fill: impl FnOnce(&mut [u8]) -> R) -> R {
        let mut frame = [&GUEST_MAC[..], &GATEWAY_MAC, &u16::from(kind).to_be_bytes()].concat();
        frame.resize(ETHERNET_HEADER_LEN + len, 0);
        let result = fill(&mut frame[ETHERNET_HEADER_LEN..]);
        if self.backlog.len() < MAX_BACKLOG {
            self.backlog.push_back(frame);
        }
        self.flush();
        result
    }

    fn send_ip(&mut self, from: Ipv4Addr, next_header: IpProtocol, len: usize, fill: impl FnOnce(&mut [u8])) {
        self.send(EthernetProtocol::Ipv4, IPV4_HEADER_LEN + len, |bytes| {
            let mut packet = Ipv4Packet::new_unchecked(bytes);
            Ipv4Repr { src_addr: from, dst_addr: GUEST, next_header, payload_len: len, hop_limit: 64 }
                .emit(&mut packet, &ChecksumCapabilities::default());
            fill(packet.payload_mut());
        });
    }

    pub fn send_datagram(&mut self, from: SocketAddrV4, to_port: u16, data: &[u8]) {
        if data.len() <= MAX_DATAGRAM {
            self.send_ip(*from.ip(), IpProtocol::Udp, UDP_HEADER_LEN + data.len(), |bytes| {
                UdpRepr { src_port: from.port(), dst_port: to_port }.emit(
                    &mut UdpPacket::new_unchecked(bytes),
                    &(*from.ip()).into(),
                    &GUEST.into(),
                    data.len(),
                    |payload| payload.copy_from_slice(data),
                    &ChecksumCapabilities::default(),
                );
            });
        }
    }

    /// Tells the guest that nothing takes its `packet`, so that the program which sent it need not wait.
    pub fn refuse(&mut self, packet: &[u8]) {
        let quoted = &packet[..packet.len().min(128)];
        self.send_ip(GATEWAY, IpProtocol::Icmp, 8 + quoted.len(), |bytes| {
            bytes[8..].copy_from_slice(quoted);
            let mut message = Icmpv4Packet::new_unchecked(bytes);
            message.set_msg_type(Icmpv4Message::DstUnreachable);
            message.set_msg_code(Icmpv4DstUnreachable::PortUnreachable.into());
            message.fill_checksum();
        });
    }

    /// The gateway has one hardware address for ever, so what a restored guest remembers is never stale.
    pub fn answer_arp(&mut self, request: &[u8]) {
        if let Ok(ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr,
            source_protocol_addr,
            target_protocol_addr: GATEWAY,
            ..
        }) = ArpPacket::new_checked(request).and_then(|packet| ArpRepr::parse(&packet))
        {
            let reply = ArpRepr::EthernetIpv4 {
                operation: ArpOperation::Reply,
                source_hardware_addr: EthernetAddress(GATEWAY_MAC),
                source_protocol_addr: GATEWAY,
                target_hardware_addr: source_hardware_addr,
                target_protocol_addr: source_protocol_addr,
            };
            self.send(EthernetProtocol::Arp, reply.buffer_len(), |bytes| {
                reply.emit(&mut ArpPacket::new_unchecked(bytes))
            });
        }
    }
}

/// The wire as smoltcp sees it, with at most one packet to take in.
pub(crate) struct Port<'a>(pub &'a mut Wire, pub Option<&'a [u8]>);

pub(crate) struct Received<'a>(&'a [u8]);

impl phy::Device for Port<'_> {
    type RxToken<'a>
        = Received<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut Wire
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Received<'_>, &mut Wire)> {
        self.1.take().map(|packet| (Received(packet), &mut *self.0))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Wire> {
        Some(&mut *self.0).filter(|wire| !wire.is_full())
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU.into();
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

impl phy::RxToken for Received<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, take: F) -> R {
        take(self.0)
    }
}

impl phy::TxToken for &mut Wire {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        self.send(EthernetProtocol::Ipv4, len, fill)
    }
}
