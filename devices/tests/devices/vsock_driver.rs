//! The guest's side of vsock, a packet at a time.

use std::os::unix::net::UnixStream;

use crate::driver::Buffer::{self, In, Out};
use crate::driver::{BUFFERS, Driver, QUEUE_SIZE, VSOCK};
use crate::machine::{Machine, socket_pair};

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;

pub const GUEST_PORT: u32 = 52;
pub const GUEST_CAPACITY: u32 = 10_000;

const OUTBOX: u64 = 3 * BUFFERS;
const INBOXES: u64 = 4 * BUFFERS;

#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub host_port: u32,
    pub op: u16,
    pub flags: u32,
    pub capacity: u32,
    pub forwarded: u32,
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn new(host_port: u32, op: u16) -> Self {
        Self { host_port, op, flags: 0, capacity: GUEST_CAPACITY, forwarded: 0, payload: Vec::new() }
    }

    /// Puts the packet in RAM, with its payload split in two as newer kernels may.
    pub fn place(&self, machine: &Machine) -> Vec<Buffer> {
        let len = u32::try_from(self.payload.len()).unwrap();
        let words = [
            3,
            0,
            2,
            0,
            GUEST_PORT,
            self.host_port,
            len,
            1 | u32::from(self.op) << 16,
            self.flags,
            self.capacity,
            self.forwarded,
        ];
        machine.write(OUTBOX, words.map(u32::to_le_bytes).as_flattened());
        machine.write(OUTBOX + 44, &self.payload);
        vec![Out(OUTBOX, 44), Out(OUTBOX + 44, len / 2), Out(OUTBOX + 44 + u64::from(len / 2), len - len / 2)]
    }
}

pub struct Guest {
    pub machine: Machine,
    pub driver: Driver,
}

impl Guest {
    pub fn boot(machine: Machine) -> Self {
        let mut driver = Driver::start(&machine, VSOCK);
        for head in 0..QUEUE_SIZE {
            driver.add(&machine, 0, &[In(inbox(head.into()), 4096)]);
        }
        Self { machine, driver }
    }

    pub fn fork(&self) -> Self {
        Self { machine: self.machine.fork(), driver: self.driver.clone() }
    }

    pub fn send(&mut self, packet: &Packet) {
        self.driver.call(&self.machine, 1, &packet.place(&self.machine));
    }

    /// Every packet that the device has for the guest now.
    pub fn receive(&mut self) -> Vec<Packet> {
        let Self { machine, driver } = self;
        std::iter::from_fn(|| {
            machine.settle();
            let (head, len) = driver.take(machine, 0)?;
            let bytes = machine.read(inbox(head), len as usize);
            driver.add(machine, 0, &[In(inbox(head), 4096)]);
            let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
            assert_eq!(
                [word(0), word(2), word(5), word(6), word(7) & 0xffff],
                [2, 3, GUEST_PORT, len - 44, 1]
            );
            Some(Packet {
                host_port: word(4),
                op: (word(7) >> 16) as u16,
                flags: word(8),
                capacity: word(9),
                forwarded: word(10),
                payload: bytes[44..].to_vec(),
            })
        })
        .collect()
    }

    /// The same, as host ports and operations.
    pub fn receive_ops(&mut self) -> Vec<(u32, u16)> {
        self.receive().iter().map(|packet| (packet.host_port, packet.op)).collect()
    }

    pub fn dial(&self) -> UnixStream {
        let (ours, theirs) = socket_pair();
        self.machine.devices.connect(GUEST_PORT, theirs, false);
        ours
    }

    /// Takes the one pending request, and returns its host port.
    pub fn answer(&mut self, op: u16) -> u32 {
        let [(port, REQUEST)] = self.receive_ops()[..] else { panic!("expected one request") };
        self.send(&Packet::new(port, op));
        port
    }

    pub fn open(&mut self) -> (UnixStream, u32) {
        (self.dial(), self.answer(RESPONSE))
    }
}

fn inbox(head: u32) -> u64 {
    INBOXES + u64::from(head) * 4096
}
