//! Whatever frames a guest sends, its stack goes on. Only a server of this test's on loopback is open to it.

mod support;

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixDatagram;

use forkling_net::{Egress, Network, Policy, Route};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use support::{ACK, frame, open, segment};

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
        let (guest, _link) = (UnixDatagram::from(guest), network.attach(wire.into(), Policy::default(), |_, _| ()).unwrap());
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
