//! Any descriptors, buffers and register writes. The device must become idle, restore, and work after a reset.
#![no_main]
#![allow(dead_code, unused_imports)] // The modules are shared with the tests.

#[path = "../../devices/tests/devices/block.rs"]
mod block;
#[path = "../../devices/tests/devices/driver.rs"]
mod driver;
#[path = "../../agent/archive/tests/support/heap.rs"]
mod heap;
#[path = "../../devices/tests/devices/machine.rs"]
mod machine;
#[path = "../../devices/tests/devices/restore.rs"]
mod restore;
#[path = "../../devices/tests/devices/vsock_driver.rs"]
mod vsock_driver;

use driver::{BUFFERS, Driver, QUEUE_SIZE, descriptor};
use forkling_devices::VIRTIO_SLOTS;
use machine::Machine;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((slot, steps)) = input.split_first() else { return };
    let slot = usize::from(*slot) % VIRTIO_SLOTS.len();
    let machine = Machine::new();
    let mut driver = Driver::start(&machine, slot);
    heap::Heap::take().within(4 << 20, || {
        for &[action, place, flags, next, word @ ..] in steps.as_chunks::<8>().0 {
            let (queue, word) = (usize::from(action / 8) % driver.queues(), u32::from_le_bytes(word));
            let entry = driver.base(queue) + u64::from(u16::from(place) % QUEUE_SIZE) * 16;
            let buffer = BUFFERS + u64::from(place / 16) * 16;
            match action % 8 {
                0 | 1 => machine.write(entry, &descriptor(buffer, word, flags.into(), next.into())),
                2 => machine.write(entry + u64::from(flags % 16), &word.to_le_bytes()),
                3 => machine.write(BUFFERS + u64::from(place) * 4, &word.to_le_bytes()),
                4 => machine.write(
                    driver.base(queue) + u64::from(place) * 16 + u64::from(flags),
                    &word.to_le_bytes(),
                ),
                5 => driver.set(&machine, u32::from(place) * 4, word),
                _ => driver.offer(&machine, queue, place.into()),
            }
            machine.settle();
        }
    });
    Machine::blank().devices.restore(machine.devices.save()).unwrap();
    let mut driver = Driver::start(&machine, slot);
    let (queue, request) = restore::sample_request(&machine, slot);
    driver.call(&machine, queue, &request);
});
