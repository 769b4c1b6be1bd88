//! A virtio-mmio driver that, like Linux, uses indirect descriptors and event indices.

use forkling_devices::VIRTIO_SLOTS;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};

use crate::machine::Machine;

pub const BLOCK: usize = 0;
pub const VSOCK: usize = 1;
pub const RNG: usize = 2;
pub const BALLOON: usize = 3;
pub const NET: usize = 4;

pub const QUEUE_SIZE: u16 = 16;
/// RAM from here up is free for buffers.
pub const BUFFERS: u64 = 1 << 20;
pub const NEEDS_RESET: u32 = 64;

const AVAILABLE: u64 = 0x400;
const USED: u64 = 0x800;
const INDIRECT: u64 = 0x1000;

/// An address and a length, which the device reads (`Out`) or writes (`In`).
#[derive(Clone, Copy, Debug)]
pub enum Buffer {
    Out(u64, u32),
    In(u64, u32),
}

#[derive(Clone)]
pub struct Driver {
    pub slot: usize,
    /// For each queue, how many requests were added and how many taken back.
    counts: Vec<(u16, u16)>,
}

impl Driver {
    /// Accepts every feature and sets up every queue.
    pub fn start(machine: &Machine, slot: usize) -> Self {
        Self::start_without(machine, slot, 0)
    }

    /// `refused` are features of the lower half.
    pub fn start_without(machine: &Machine, slot: usize, refused: u32) -> Self {
        let mut driver = Self { slot, counts: Vec::new() };
        assert_eq!(driver.get(machine, VIRTIO_MMIO_MAGIC_VALUE).to_le_bytes(), *b"virt");
        driver.set(machine, VIRTIO_MMIO_STATUS, 0);
        driver.set(machine, VIRTIO_MMIO_STATUS, 3);
        for half in 0..2 {
            driver.set(machine, VIRTIO_MMIO_DEVICE_FEATURES_SEL, half);
            driver.set(machine, VIRTIO_MMIO_DRIVER_FEATURES_SEL, half);
            driver.set(
                machine,
                VIRTIO_MMIO_DRIVER_FEATURES,
                driver.get(machine, VIRTIO_MMIO_DEVICE_FEATURES) & !if half == 0 { refused } else { 0 },
            );
        }
        driver.set(machine, VIRTIO_MMIO_STATUS, 11);
        for queue in 0u16.. {
            driver.set(machine, VIRTIO_MMIO_QUEUE_SEL, queue.into());
            if driver.get(machine, VIRTIO_MMIO_QUEUE_NUM_MAX) == 0 {
                break;
            }
            let base = driver.base(queue.into());
            machine.write(base, &[0; 0x1000]);
            driver.set(machine, VIRTIO_MMIO_QUEUE_NUM, QUEUE_SIZE.into());
            for (register, offset) in [
                (VIRTIO_MMIO_QUEUE_DESC_LOW, 0),
                (VIRTIO_MMIO_QUEUE_AVAIL_LOW, AVAILABLE),
                (VIRTIO_MMIO_QUEUE_USED_LOW, USED),
            ] {
                driver.set(machine, register, (base + offset).try_into().unwrap());
            }
            driver.set(machine, VIRTIO_MMIO_QUEUE_READY, 1);
            driver.counts.push((0, 0));
        }
        driver.set(machine, VIRTIO_MMIO_STATUS, 15);
        assert_eq!(driver.get(machine, VIRTIO_MMIO_STATUS), 15);
        machine.settle();
        driver
    }

    pub fn get(&self, machine: &Machine, register: u32) -> u32 {
        let mut value = [0; 4];
        machine.devices.mmio_read(VIRTIO_SLOTS[self.slot].address + u64::from(register), &mut value);
        u32::from_le_bytes(value)
    }

    pub fn set(&self, machine: &Machine, register: u32, value: u32) {
        machine
            .devices
            .mmio_write(VIRTIO_SLOTS[self.slot].address + u64::from(register), &value.to_le_bytes());
    }

    pub fn queues(&self) -> usize {
        self.counts.len()
    }

    /// The address of a queue's descriptor table, which its rings follow.
    pub fn base(&self, queue: usize) -> u64 {
        (1 + self.slot * 3 + queue) as u64 * 0x4000
    }

    /// Adds a request, and rings if the device asked for that. Heads are used in turn.
    pub fn add(&mut self, machine: &Machine, queue: usize, buffers: &[Buffer]) {
        let head = self.counts[queue].0 % QUEUE_SIZE;
        let table = self.base(queue) + INDIRECT + u64::from(head) * 0x100;
        for (next, buffer) in (1u16..).zip(buffers) {
            let (address, len, flags) = match *buffer {
                Buffer::Out(address, len) => (address, len, 0),
                Buffer::In(address, len) => (address, len, 2),
            };
            let more = u16::from(usize::from(next) < buffers.len());
            machine.write(table + u64::from(next - 1) * 16, &descriptor(address, len, flags | more, next));
        }
        let indirect = descriptor(table, (buffers.len() * 16).try_into().unwrap(), 4, 0);
        machine.write(self.base(queue) + u64::from(head) * 16, &indirect);
        self.offer(machine, queue, head);
    }

    pub fn offer(&mut self, machine: &Machine, queue: usize, head: u16) {
        let (base, added) = (self.base(queue), self.counts[queue].0);
        machine.write(base + AVAILABLE + 4 + u64::from(added % QUEUE_SIZE) * 2, &head.to_le_bytes());
        self.counts[queue].0 = added.wrapping_add(1);
        machine.write(base + AVAILABLE + 2, &self.counts[queue].0.to_le_bytes());
        if machine.read(base + USED + 4 + u64::from(QUEUE_SIZE) * 8, 2) == added.to_le_bytes() {
            machine.devices.doorbells()[self.slot].1.write(1).unwrap();
        }
    }

    /// Takes back a finished request: its head, and how much the device wrote.
    pub fn take(&mut self, machine: &Machine, queue: usize) -> Option<(u32, u32)> {
        let (base, taken) = (self.base(queue), self.counts[queue].1);
        if machine.read(base + USED + 2, 2) == taken.to_le_bytes() {
            return None;
        }
        let entry = GuestAddress(base + USED + 4 + u64::from(taken % QUEUE_SIZE) * 8);
        let [head, len]: [u32; 2] = machine.memory.read_obj(entry).unwrap();
        self.counts[queue].1 = taken.wrapping_add(1);
        machine.write(base + AVAILABLE + 4 + u64::from(QUEUE_SIZE) * 2, &self.counts[queue].1.to_le_bytes());
        Some((head, len))
    }

    /// Has one request served, and returns how much the device wrote.
    pub fn call(&mut self, machine: &Machine, queue: usize, buffers: &[Buffer]) -> u32 {
        self.add(machine, queue, buffers);
        machine.settle();
        self.take(machine, queue).expect("the request was served").1
    }
}

pub fn descriptor(address: u64, len: u32, flags: u16, next: u16) -> Vec<u8> {
    [&address.to_le_bytes()[..], &len.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()].concat()
}
