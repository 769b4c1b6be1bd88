//! The TCP connections that the guest believes in. Their far ends do not survive a restore, and a program that
//! only waits for data would never find out, so each gets a reset.
//!
//! Linux obeys a reset only at the sequence number that it expects next. That is the last one it acknowledged, or
//! else it is about to acknowledge another, which the daemon answers with a reset of its own.

use std::collections::BTreeMap;
use std::net::SocketAddrV4;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ETHERNET_HEADER_LEN, EthernetFrame, EthernetProtocol, IPV4_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv4Repr,
    TCP_HEADER_LEN, TcpPacket, TcpSeqNumber,
};

use crate::{GATEWAY_MAC, GUEST_MAC};

/// Well above what the daemon lets a guest open.
const MAX_CONNECTIONS: usize = 4096;

/// The guest's end, then the other.
type Ends = (SocketAddrV4, SocketAddrV4);

/// A connection, and the sequence number that the guest expects on it.
pub(crate) type Stale = (Ends, i32);

#[derive(Default)]
pub(super) struct Connections {
    open: BTreeMap<Ends, Progress>,
    /// Each stays until its reset has reached the guest.
    stale: BTreeMap<Ends, i32>,
}

#[derive(Default)]
struct Progress {
    acknowledged: Option<TcpSeqNumber>,
    /// Where the other end's data ends.
    finished: Option<TcpSeqNumber>,
}

/// The source, the destination and the segment.
fn segment(frame: &[u8]) -> Option<(SocketAddrV4, SocketAddrV4, TcpPacket<&[u8]>)> {
    let frame = EthernetFrame::new_checked(frame).ok()?;
    let ip = Ipv4Packet::new_checked(frame.payload()).ok()?;
    let tcp = TcpPacket::new_checked(ip.payload()).ok()?;
    let [from, to] = [(ip.src_addr(), tcp.src_port()), (ip.dst_addr(), tcp.dst_port())]
        .map(|(address, port)| SocketAddrV4::new(address, port));
    (frame.ethertype() == EthernetProtocol::Ipv4 && ip.next_header() == IpProtocol::Tcp)
        .then_some((from, to, tcp))
}

impl Connections {
    pub fn any_is_open(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn sent(&mut self, frame: &[u8]) {
        let Some((guest, other, tcp)) = segment(frame) else { return };
        let ends = (guest, other);
        if tcp.syn() && self.open.len() + self.stale.len() < MAX_CONNECTIONS {
            self.open.insert(ends, Progress::default());
        } else if let Some(progress) = self.open.get_mut(&ends) {
            progress.acknowledged = tcp.ack().then(|| tcp.ack_number());
            // Once the guest has seen the end, it waits for nothing.
            if tcp.rst() || progress.acknowledged == progress.finished {
                self.open.remove(&ends);
            }
        }
    }

    pub fn received(&mut self, frame: &[u8]) {
        let Some((other, guest, tcp)) = segment(frame) else { return };
        let ends = (guest, other);
        if tcp.rst() {
            if self.stale.remove(&ends).is_none() {
                self.open.remove(&ends);
            }
        } else if let Some(progress) = self.open.get_mut(&ends).filter(|_| tcp.fin()) {
            progress.finished = Some(tcp.seq_number() + tcp.segment_len());
        }
    }

    /// Puts a reset into the empty `frame`, if one is due.
    pub fn next_reset(&self, frame: &mut Vec<u8>) -> bool {
        let Some((&(guest, other), &expected)) = self.stale.first_key_value() else { return false };
        let ether_type = u16::from(EthernetProtocol::Ipv4).to_be_bytes();
        frame.extend([&GUEST_MAC[..], &GATEWAY_MAC, &ether_type].concat());
        frame.resize(ETHERNET_HEADER_LEN + IPV4_HEADER_LEN + TCP_HEADER_LEN, 0);
        let src_addr = *other.ip();
        let dst_addr = *guest.ip();
        let mut ip = Ipv4Packet::new_unchecked(&mut frame[ETHERNET_HEADER_LEN..]);
        let next_header = IpProtocol::Tcp;
        let header = Ipv4Repr { src_addr, dst_addr, next_header, payload_len: TCP_HEADER_LEN, hop_limit: 64 };
        header.emit(&mut ip, &ChecksumCapabilities::default());
        let mut tcp = TcpPacket::new_unchecked(ip.payload_mut());
        tcp.set_src_port(other.port());
        tcp.set_dst_port(guest.port());
        tcp.set_seq_number(TcpSeqNumber(expected));
        tcp.set_header_len(20);
        tcp.set_rst(true);
        tcp.fill_checksum(&src_addr.into(), &dst_addr.into());
        true
    }

    /// One that is still being opened is left out, since the guest asks again.
    pub fn save(&self) -> Vec<Stale> {
        let Self { open, stale } = self;
        let open = open.iter().filter_map(|(ends, progress)| Some((*ends, progress.acknowledged?.0)));
        open.chain(stale.clone()).collect()
    }

    pub fn restore(saved: Vec<Stale>) -> Result<Self, String> {
        if saved.len() > MAX_CONNECTIONS {
            return Err(format!("it has {} connections", saved.len()));
        }
        Ok(Self { open: BTreeMap::new(), stale: saved.into_iter().collect() })
    }
}
