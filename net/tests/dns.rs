//! The name server over TCP. It is asked only for names that it answers without a look-up.

mod support;

use std::os::unix::net::UnixDatagram;

use forkling_net::{Egress, HOST_NAME, Narrowing, Network, Route};
use forkling_protocol::network::GATEWAY;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, Question, RCODE, TYPE};
use smoltcp::wire::TcpPacket;
use support::{ACK, open, segment};

#[test]
fn one_connection_carries_several_queries_and_the_rules_hold_for_each() {
    let network = Network::start(Egress::parse(["localhost:7007"]).unwrap(), Route::Direct, None).unwrap();
    let (guest, wire) =
        socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    let guest = UnixDatagram::from(guest);
    let _link = network.attach(wire.into(), Narrowing::default(), |_| ()).unwrap();
    let (mut sent, mut expected) = (1, open(&guest, [1, 53]));
    guest.set_read_timeout(Some(std::time::Duration::from_secs(120))).unwrap();

    let gateway = RData::A(GATEWAY.into());
    for (name, kind, code, record) in [
        (HOST_NAME, TYPE::A, RCODE::NoError, Some(&gateway)),
        (HOST_NAME, TYPE::TXT, RCODE::NoError, None),
        ("denied.test", TYPE::A, RCODE::NameError, None),
    ] {
        let mut query = Packet::new_query(7);
        query.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
        let query = query.build_bytes_vec().unwrap();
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
        let reply = Packet::parse(&message[2..]).unwrap();
        assert_eq!(
            (reply.rcode(), reply.answers.first().map(|found| &found.rdata)),
            (code, record),
            "{name}"
        );
    }
}
