//! Whatever frames a guest sends, its stack goes on. Only a server of this test's on loopback is open to it.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use forkling_net::{Egress, Narrowing, Network, Route};
use forkling_protocol::network::{GATEWAY, GUEST};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use smoltcp::wire::{Ipv4Packet, TcpPacket};

const SYN: u8 = 2;
const ACK: u8 = 16;

fn frame(protocol: u8, payload: &[u8]) -> Vec<u8> {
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

fn segment(ports: [u16; 2], numbers: [u32; 2], flags: u8, window: u16, rest: &[u8]) -> Vec<u8> {
    let (ports, numbers) = (ports.map(u16::to_be_bytes).concat(), numbers.map(u32::to_be_bytes).concat());
    frame(6, &[&ports[..], &numbers, &[5 << 4, flags], &window.to_be_bytes(), &[0; 4], rest].concat())
}

/// Opens a connection, and returns the sequence number that the guest expects next.
fn open(guest: &UnixDatagram, ports: [u16; 2]) -> u32 {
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

fn offset() -> impl Strategy<Value = u32> {
    prop_oneof![4 => Just(0), 3 => 0..300u32, 1 => Just(u32::MAX), 1 => Just(1 << 31), 1 => any::<u32>()]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_connection_can_be_opened_after_any_frames(
        frames in vec((0..8u8, offset(), offset(), 0..32u8, any::<u16>(), vec(any::<u8>(), 0..200)), 0..60),
    ) {
        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = server.local_addr().unwrap().port();
        let network = Network::start(Egress::parse([format!("localhost:{port}")]).unwrap(), Route::Direct, None).unwrap();
        let (guest, wire) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
        let (guest, _link) = (UnixDatagram::from(guest), network.attach(wire.into(), Narrowing::default(), |_| ()).unwrap());
        let expected = open(&guest, [1, port]);
        std::io::Write::write_all(&mut server.accept().unwrap().0, &[7; 500]).unwrap();
        for (kind, sequence, acknowledged, flags, window, bytes) in frames {
            let numbers = [sequence.wrapping_add(1), expected.wrapping_add(acknowledged)];
            let query = [&[0, 9, 0, 53, 0, u8::try_from(20 + bytes.len()).unwrap(), 0, 0, 0, 0, 1, 0, 0, 1], &[0; 6][..], &bytes];
            guest.send(&match kind {
                0 => [&[0; 12][..], &[8, flags & 6], &bytes].concat(),
                1 => frame([1, 6, 17, 47][usize::from(flags % 4)], &bytes),
                2 => frame(17, &query.concat()),
                3 => segment([2, port], numbers, flags, window, &bytes),
                _ => segment([1, port], numbers, flags & 9 | ACK, window, &bytes),
            }).unwrap();
        }
        open(&guest, [3, port]);
    }
}
