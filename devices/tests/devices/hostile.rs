//! Whatever a guest does, the devices keep their promises to the host, become idle, can be saved
//! and restored, and work again after a reset.

use std::io::Write;

use forkling_devices::VIRTIO_SLOTS;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_QUEUE_NOTIFY, VIRTIO_MMIO_STATUS};

use crate::driver::{BLOCK, BUFFERS, Driver, NEEDS_RESET, QUEUE_SIZE, descriptor};
use crate::machine::{Machine, RAM, drain};
use crate::restore::sample_request;
use crate::vsock_driver::{DATA, Guest, Packet};

fn assert_recovers(machine: &Machine, slot: usize) {
    machine.settle();
    Machine::blank().devices.restore(machine.devices.save()).unwrap();
    let mut driver = Driver::start(machine, slot);
    let (queue, request) = sample_request(machine, slot);
    driver.call(machine, queue, &request);
}

/// Mostly plausible values, since random ones are all refused by the first check.
fn word() -> impl Strategy<Value = u32> {
    prop_oneof![4 => 0..17u32, 2 => (0..64u32).prop_map(|page| page * 4096), 1 => Just(u32::MAX), 1 => any::<u32>()]
}

fn any_descriptor() -> impl Strategy<Value = Vec<u8>> {
    let address = prop_oneof![8 => (0..16u64).prop_map(|slot| BUFFERS + slot * 16), 1 => 0..RAM as u64 + 9, 1 => any::<u64>()];
    let flags = prop_oneof![4 => 0..4u16, 1 => any::<u16>()];
    (address, word(), flags, 0..=QUEUE_SIZE)
        .prop_map(|(address, len, flags, next)| descriptor(address, len, flags, next))
}

fn any_packet() -> impl Strategy<Value = Packet> {
    let len = prop_oneof![6 => 0..100usize, 1 => 60_000..70_000usize];
    (1024..1028u32, 0..9u16, 0..5u32, word(), word(), len).prop_map(
        |(host_port, op, flags, capacity, forwarded, len)| Packet {
            host_port,
            op,
            flags,
            capacity,
            forwarded,
            payload: vec![7; len],
        },
    )
}

#[test]
fn a_descriptor_loop_stops_the_device_until_it_is_reset() {
    let machine = Machine::new();
    let mut driver = Driver::start(&machine, BLOCK);
    machine.write(driver.base(0), &descriptor(BUFFERS, 16, 1, 0));
    driver.offer(&machine, 0, 0);
    machine.settle();
    assert_ne!(driver.get(&machine, VIRTIO_MMIO_STATUS) & NEEDS_RESET, 0);
    assert_recovers(&machine, BLOCK);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn hostile_queues(
        slot in 0..VIRTIO_SLOTS.len(),
        table in vec(any_descriptor(), 16),
        contents in vec(word(), 80),
        offers in vec((any::<Index>(), 0..=QUEUE_SIZE), 1..24),
    ) {
        let machine = Machine::new();
        let mut driver = Driver::start(&machine, slot);
        machine.write(BUFFERS, &contents.into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        for (queue, head) in offers {
            let queue = queue.index(driver.queues());
            machine.write(driver.base(queue), &table.concat());
            driver.offer(&machine, queue, head);
            machine.settle();
        }
        assert_recovers(&machine, slot);
    }

    #[test]
    fn hostile_registers(slot in 0..VIRTIO_SLOTS.len(), accesses in vec((0..0x44u32, word(), 0..9usize), 0..200)) {
        let machine = Machine::new();
        let driver = Driver::start(&machine, slot);
        for (register, value, width) in accesses {
            driver.set(&machine, register * 4, value);
            let address = VIRTIO_SLOTS[slot].address + u64::from(value % 0x1100);
            machine.devices.mmio_read(address, &mut [0; 8][..width]);
            machine.devices.mmio_write(address, &[1; 8][..width]);
            let port = 0x3f8 + (register % 8) as u16;
            machine.devices.port_write(port, &value.to_le_bytes());
            machine.devices.port_read(port, &mut [0; 8][..width]);
            driver.set(&machine, VIRTIO_MMIO_QUEUE_NOTIFY, 0);
            machine.settle();
        }
        assert_recovers(&machine, slot);
    }

    #[test]
    fn hostile_vsock_packets_spare_other_connections(packets in vec((any_packet(), any::<bool>()), 0..40)) {
        let mut guest = Guest::boot(Machine::new());
        let victims: Vec<_> = (0..4).map(|_| guest.open().0).collect();
        let (bystander, port) = guest.open();
        for (packet, host_writes) in packets {
            if host_writes {
                // The stream may be closed by now.
                let _ = (&victims[packet.host_port as usize % 4]).write(&[1; 5000]);
            }
            guest.send(&packet);
            prop_assert!(guest.receive().iter().all(|reply| reply.host_port != port));
        }
        guest.send(&Packet { payload: b"fine".to_vec(), ..Packet::new(port, DATA) });
        prop_assert_eq!(drain(&bystander), (b"fine".to_vec(), false));
    }

    #[test]
    fn corrupt_saved_state_is_refused_or_harmless(slot in 0..VIRTIO_SLOTS.len(), changes in vec(any::<(Index, u8)>(), 1..4)) {
        let parent = Machine::new();
        Driver::start(&parent, slot);
        let mut sections = parent.devices.save();
        let data = &mut sections[1 + slot].data;
        for (place, byte) in changes {
            *place.get_mut(data) = byte;
        }
        let child = Machine::blank();
        if child.devices.restore(sections).is_ok() {
            assert_recovers(&child, slot);
        }
    }
}
