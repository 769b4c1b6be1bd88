//! The name server over TCP. It is asked only for names that it answers without a look-up.

mod support;

use std::os::unix::net::UnixDatagram;

use forkling_net::{Egress, HOST_NAME, Network, Policy, Route};
use forkling_protocol::network::GATEWAY;
use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, RecordType};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use smoltcp::wire::TcpPacket;
use support::{ACK, open, segment};

#[test]
fn one_connection_carries_several_queries_and_the_rules_hold_for_each() {
    let network =
        Network::start(Egress::parse(["localhost:7007", "xn--kln-sna.test"]).unwrap(), Route::Direct, None)
            .unwrap();
    let (guest, wire) =
        socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    let guest = UnixDatagram::from(guest);
    let _link = network.attach(wire.into(), Policy::default(), |_, _| ()).unwrap();
    let (mut sent, mut expected) = (1, open(&guest, [1, 53]));
    guest.set_read_timeout(Some(std::time::Duration::from_secs(120))).unwrap();

    let gateway = RData::A(GATEWAY.into());
    for (name, kind, code, record) in [
        (HOST_NAME, RecordType::A, ResponseCode::NoError, Some(&gateway)),
        (HOST_NAME, RecordType::TXT, ResponseCode::NoError, None),
        ("Host.Forkling.INTERNAL", RecordType::A, ResponseCode::NoError, Some(&gateway)),
        ("xn--kln-sna.test", RecordType::ANY, ResponseCode::NoError, None),
        ("denied.test", RecordType::A, ResponseCode::NXDomain, None),
    ] {
        let mut query = Message::query();
        query.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
        let query = query.to_vec().unwrap();
        let len = u16::try_from(query.len()).unwrap();
        let message = [&len.to_be_bytes(), &query[..]].concat();
        guest.send(&segment([1, 53], [sent, expected], ACK, 1000, &message)).unwrap();
        sent += u32::from(len) + 2;

        let mut buffer = [0; 2048];
        let message = loop {
            let len = guest.recv(&mut buffer).unwrap();
            let tcp = TcpPacket::new_checked(&buffer[34..len]).unwrap();
            if tcp.seq_number().0.cast_unsigned() == expected && !tcp.payload().is_empty() {
                break tcp.payload().to_vec();
            }
        };
        expected = expected.wrapping_add(message.len().try_into().unwrap());
        let reply = Message::from_vec(&message[2..]).unwrap();
        assert_eq!(
            (reply.response_code, reply.answers.first().map(|found| &found.data)),
            (code, record),
            "{name}"
        );
    }
}
