//! Frames as a guest sends them to its gateway.

use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use forkling_protocol::network::{GATEWAY, GUEST};
use smoltcp::wire::{Ipv4Packet, TcpPacket};

const SYN: u8 = 2;
pub const ACK: u8 = 16;

pub fn frame(protocol: u8, payload: &[u8]) -> Vec<u8> {
    let len = u16::try_from(20 + payload.len()).unwrap().to_be_bytes();
    let mut packet = [
        &[0x45, 0][..],
        &len,
        &[0, 0, 0, 0, 64, protocol, 0, 0],
        &GUEST.octets(),
        &GATEWAY.octets(),
        payload,
    ]
    .concat();
    Ipv4Packet::new_unchecked(&mut packet).fill_checksum();
    [&[0; 12][..], &[8, 0], &packet].concat()
}

pub fn segment(ports: [u16; 2], numbers: [u32; 2], flags: u8, window: u16, rest: &[u8]) -> Vec<u8> {
    let (ports, numbers) = (ports.map(u16::to_be_bytes).concat(), numbers.map(u32::to_be_bytes).concat());
    frame(6, &[&ports[..], &numbers, &[5 << 4, flags], &window.to_be_bytes(), &[0; 4], rest].concat())
}

/// Opens a connection, and returns the sequence number that the guest expects next.
pub fn open(guest: &UnixDatagram, ports: [u16; 2]) -> u32 {
    let mut buffer = vec![0; 1 << 16];
    guest.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
    for _ in 0..600 {
        guest.send(&segment(ports, [0, 0], SYN, 1000, &[])).unwrap();
        while let Ok(len) = guest.recv(&mut buffer) {
            let tcp = buffer[..len].get(34..).and_then(|bytes| TcpPacket::new_checked(bytes).ok());
            if let Some(tcp) = tcp.filter(|tcp| tcp.syn() && tcp.dst_port() == ports[0]) {
                return tcp.seq_number().0.cast_unsigned().wrapping_add(1);
            }
        }
    }
    panic!("the stack has stopped answering");
}
