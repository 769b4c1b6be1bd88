//! The network card, and the resets that it sends after a restore.

use std::os::unix::net::UnixDatagram;

use smoltcp::wire::{Ipv4Packet, TcpPacket};

use crate::driver::Buffer::{In, Out};
use crate::driver::{BUFFERS, Driver, NET};
use crate::machine::{Machine, pattern};

const INBOX: u64 = BUFFERS + (1 << 20);
const FIN: u8 = 1;
const SYN: u8 = 2;
const RST: u8 = 4;
const ACK: u8 = 16;

/// On the connection from the guest's `port`.
fn segment(from_guest: bool, port: u16, numbers: [u32; 2], flags: u8) -> Vec<u8> {
    let (mut addresses, mut ports) = ([[192, 0, 0, 2], [203, 0, 113, 7]], [port, 80].map(u16::to_be_bytes));
    if !from_guest {
        addresses.reverse();
        ports.reverse();
    }
    let ip = [8, 0, 0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6, 0, 0];
    let numbers = numbers.map(u32::to_be_bytes).concat();
    [&[0; 12][..], &ip, &addresses.concat(), &ports.concat(), &numbers, &[5 << 4, flags], &[0; 6]].concat()
}

fn offer(machine: &Machine, driver: &mut Driver, frame: &[u8]) {
    machine.write(BUFFERS + 12, frame);
    driver.add(machine, 1, &[Out(BUFFERS, 12), Out(BUFFERS + 12, frame.len().try_into().unwrap())]);
    machine.settle();
}

fn take(machine: &Machine, driver: &mut Driver) -> Option<Vec<u8>> {
    driver.add(machine, 0, &[In(INBOX, 1 << 16)]);
    machine.settle();
    driver.take(machine, 0).map(|(_, len)| machine.read(INBOX + 12, len as usize - 12))
}

fn next(wire: &UnixDatagram) -> Option<Vec<u8>> {
    let mut frame = vec![0; 1 << 16];
    wire.recv(&mut frame).ok().map(|len| frame[..len].to_vec())
}

#[test]
fn frames_wait_for_room_on_either_side() {
    let (machine, frame) = (Machine::new(), pattern(32_000));
    let mut driver = Driver::start(&machine, NET);
    machine.network.send(&frame).unwrap();
    machine.settle();
    assert_eq!(take(&machine, &mut driver), Some(frame.clone()));

    let is_taken = |_: &usize| (offer(&machine, &mut driver, &frame), driver.take(&machine, 1)).1.is_some();
    let sent = (0..1000).take_while(is_taken).count();
    assert!(
        (0..sent).all(|_| next(&machine.network).as_ref() == Some(&frame))
            && next(&machine.network).is_none()
    );
    machine.settle();
    assert_eq!(next(&machine.network), Some(frame));
}

#[test]
fn a_copy_resets_just_the_connections_that_the_guest_still_waits_on() {
    let parent = Machine::new();
    let mut driver = Driver::start(&parent, NET);
    // One stays open, one ends, one is reset, and one has not been answered.
    for (port, last) in [(1, ACK), (2, FIN), (3, RST)] {
        offer(&parent, &mut driver, &segment(true, port, [0, 0], SYN));
        offer(&parent, &mut driver, &segment(true, port, [1, 500], ACK));
        parent.network.send(&segment(false, port, [500, 1], last)).unwrap();
        take(&parent, &mut driver).unwrap();
        offer(&parent, &mut driver, &segment(true, port, [1, 501], ACK));
    }
    offer(&parent, &mut driver, &segment(true, 4, [0, 0], SYN));

    let child = parent.fork();
    child.settle();
    // Its guest has had no buffer to take the reset in, so a grandchild needs it too.
    for machine in [child.fork(), child] {
        let mut driver = driver.clone();
        let frame = take(&machine, &mut driver).unwrap();
        let ip = Ipv4Packet::new_checked(&frame[14..]).unwrap();
        let tcp = TcpPacket::new_checked(ip.payload()).unwrap();
        assert!(ip.verify_checksum() && tcp.verify_checksum(&ip.src_addr().into(), &ip.dst_addr().into()));
        assert_eq!((tcp.rst(), tcp.dst_port(), tcp.seq_number().0), (true, 1, 501));
        assert_eq!(take(&machine, &mut driver), None);
    }
    assert_eq!(take(&parent, &mut driver), None);
}
