//! Vsock streams: opening, flow control, closing, and what a restore does to them.

use std::io::Write;
use std::net::Shutdown;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::machine::{Machine, drain, pattern, socket_pair};
use crate::vsock_driver::*;

fn data(port: u32, payload: &[u8]) -> Packet {
    Packet { payload: payload.to_vec(), ..Packet::new(port, DATA) }
}

fn payloads(packets: Vec<Packet>) -> Vec<u8> {
    packets.into_iter().flat_map(|packet| packet.payload).collect()
}

/// Sends until the host's credit is used up, and returns how much that was.
fn exhaust_credit(guest: &mut Guest, port: u32, bytes: &[u8]) -> usize {
    let (mut sent, mut limit) = (0, 65_536);
    while sent < limit {
        let end = limit.min(sent + 65_536);
        guest.send(&data(port, &bytes[sent..end]));
        sent = end;
        for packet in guest.receive() {
            assert_eq!(packet.op, CREDIT_UPDATE);
            limit = (packet.forwarded + packet.capacity) as usize;
        }
    }
    sent
}

#[test]
fn a_stream_opened_before_boot_carries_its_early_bytes() {
    let machine = Machine::new();
    let (mut stream, theirs) = socket_pair();
    machine.devices.connect(GUEST_PORT, theirs, false);
    stream.write_all(b"question").unwrap();
    machine.settle();
    let mut guest = Guest::boot(machine);
    let port = guest.answer(RESPONSE);
    assert_eq!(payloads(guest.receive()), b"question");
    guest.send(&data(port, b"answer"));
    assert_eq!(drain(&stream), (b"answer".to_vec(), false));
}

#[test]
fn either_side_can_refuse() {
    let mut guest = Guest::boot(Machine::new());
    let stream = guest.dial();
    guest.answer(RESET);
    assert_eq!(drain(&stream), (Vec::new(), true));
    guest.send(&Packet::new(80, REQUEST));
    assert_eq!(guest.receive_ops(), [(80, RESET)]);
}

#[test]
fn the_host_sends_no_more_than_the_guest_has_room_for() {
    let mut guest = Guest::boot(Machine::new());
    let (mut stream, port) = guest.open();
    stream.write_all(&pattern(25_000)).unwrap();
    drop(stream);
    let mut received = Vec::new();
    for forwarded in [10_000, 20_000] {
        received.extend(payloads(guest.receive()));
        assert_eq!(received.len(), forwarded as usize);
        guest.send(&Packet { forwarded, ..Packet::new(port, CREDIT_UPDATE) });
    }
    let rest = guest.receive();
    assert_eq!(rest.last().unwrap().op, RESET);
    received.extend(payloads(rest));
    assert!(received == pattern(25_000));
}

#[test]
fn a_slow_host_gets_every_byte_even_after_the_guest_is_gone() {
    let mut guest = Guest::boot(Machine::new());
    let (stream, port) = guest.open();
    let bytes = pattern(16 << 20);
    let sent = exhaust_credit(&mut guest, port, &bytes);
    guest.send(&Packet::new(port, RESET));
    let (mut received, mut ended) = (Vec::new(), false);
    while !ended {
        let more;
        (more, ended) = drain(&stream);
        assert!(ended || !more.is_empty());
        received.extend(more);
        guest.machine.settle();
    }
    assert!(received == bytes[..sent]);
    assert_eq!(guest.receive(), []);
}

#[test]
fn a_guest_that_ignores_its_credit_is_cut_off() {
    let mut guest = Guest::boot(Machine::new());
    let (_stream, port) = guest.open();
    exhaust_credit(&mut guest, port, &pattern(16 << 20));
    guest.send(&data(port, &[0; 65_536]));
    assert_eq!(guest.receive_ops(), [(port, RESET)]);
}

#[test]
fn the_guest_can_answer_after_the_host_has_finished_sending() {
    let mut guest = Guest::boot(Machine::new());
    let (stream, port) = guest.open();
    stream.shutdown(Shutdown::Write).unwrap();
    let [Packet { op: SHUTDOWN, flags: 2, .. }] = guest.receive()[..] else {
        panic!("expected a half-close")
    };
    guest.send(&data(port, b"answer"));
    guest.send(&Packet { flags: 3, ..Packet::new(port, SHUTDOWN) });
    assert_eq!(drain(&stream), (b"answer".to_vec(), true));
    assert_eq!(guest.receive_ops(), [(port, RESET)]);
}

#[test]
fn the_host_can_send_after_the_guest_has_finished_sending() {
    let mut guest = Guest::boot(Machine::new());
    let (mut stream, port) = guest.open();
    guest.send(&Packet { flags: 2, ..Packet::new(port, SHUTDOWN) });
    assert_eq!(drain(&stream), (Vec::new(), true));
    stream.write_all(b"more").unwrap();
    assert_eq!(payloads(guest.receive()), b"more");
}

#[test]
fn old_connections_are_reset_first_however_often_the_machine_is_saved() {
    let mut parent = Guest::boot(Machine::new());
    let (stream, first) = parent.open();
    let (_other, second) = parent.open();
    let mut grandchild = parent.fork().fork();

    let _new = grandchild.dial();
    assert_eq!(grandchild.receive_ops(), [(first, RESET), (second, RESET), (second + 1, REQUEST)]);
    assert_eq!(grandchild.fork().receive_ops(), [(second + 1, RESET)]);
    parent.send(&data(first, b"undisturbed"));
    assert_eq!(drain(&stream), (b"undisturbed".to_vec(), false));
}

#[test]
fn connections_beyond_the_limit_are_closed() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let mut guest = Guest::boot(Machine::new());
    let streams: Vec<_> = (0..4097).map(|_| guest.dial()).collect();
    assert_eq!(guest.receive().len(), 4096);
    assert_eq!((drain(&streams[4095]).1, drain(&streams[4096]).1), (false, true));
}

#[test]
fn a_guest_that_takes_no_replies_is_made_to_wait() {
    let mut guest = Guest::boot(Machine::new());
    let request = Packet::new(80, REQUEST).place(&guest.machine);
    let accepted = (0..20_000).take_while(|_| {
        guest.driver.add(&guest.machine, 1, &request);
        guest.machine.settle();
        guest.driver.take(&guest.machine, 1).is_some()
    });
    let accepted = accepted.count();
    assert!(accepted < 20_000);
    assert_eq!(guest.receive().len(), accepted + 1);
}
