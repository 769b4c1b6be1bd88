//! A driver for the virtio block device, with one request at a time and no interrupts.

use crate::machine::{self, DEVICE_PAGE, read_u32, write_u32, write_u64};

// The registers of virtio-mmio version 2 (virtio 1.2, section 4.2.2).
const DRIVER_FEATURES: u64 = 0x20;
const DRIVER_FEATURES_SELECT: u64 = 0x24;
const QUEUE_SIZE: u64 = 0x38;
const QUEUE_READY: u64 = 0x44;
const QUEUE_NOTIFY: u64 = 0x50;
const STATUS: u64 = 0x70;
const QUEUE_DESCRIPTORS: u64 = 0x80;
const QUEUE_AVAILABLE: u64 = 0x90;
const QUEUE_USED: u64 = 0xa0;

/// Acknowledged, has a driver, and features accepted.
const FEATURES_OK: u32 = 0b1011;
const DRIVER_OK: u32 = 0b1111;

// All that the device reads and writes lies in one page below the arena. It starts as zeros, so every entry of
// the available ring names the first descriptor.
const DESCRIPTORS: u32 = 31 << 20;
const AVAILABLE: u32 = DESCRIPTORS + 0x100;
const USED: u32 = DESCRIPTORS + 0x200;
const HEADER: u32 = DESCRIPTORS + 0x300;
const OUTCOME: u32 = DESCRIPTORS + 0x400;

const HAS_NEXT: u32 = 1;
const DEVICE_WRITES: u32 = 2;

fn set_up() {
    machine::map_devices();
    if read_u32(DEVICE_PAGE + STATUS) == DRIVER_OK {
        return;
    }
    // Bit 0 of the upper half is the one feature that it takes: version 1.
    for (register, value) in [
        (DRIVER_FEATURES_SELECT, 1),
        (DRIVER_FEATURES, 1),
        (STATUS, FEATURES_OK),
        (QUEUE_SIZE, 4),
        (QUEUE_DESCRIPTORS, DESCRIPTORS),
        (QUEUE_AVAILABLE, AVAILABLE),
        (QUEUE_USED, USED),
        (QUEUE_READY, 1),
        (STATUS, DRIVER_OK),
    ] {
        write_u32(DEVICE_PAGE + register, value);
    }
}

fn describe(index: u32, address: u64, len: u32, flags: u32) {
    let descriptor = u64::from(DESCRIPTORS + 16 * index);
    write_u64(descriptor, address);
    write_u32(descriptor + 8, len);
    write_u32(descriptor + 12, flags | (index + 1) << 16);
}

/// Moves `len` bytes between memory at `address` and the disk from `page` on. Gives nothing if the device refuses.
pub fn transfer(to_disk: bool, address: u64, len: u32, page: u64) -> Option<()> {
    set_up();
    write_u64(HEADER.into(), to_disk.into());
    write_u64((HEADER + 8).into(), page.checked_mul(8)?);
    describe(0, HEADER.into(), 16, HAS_NEXT);
    describe(1, address, len, if to_disk { HAS_NEXT } else { HAS_NEXT | DEVICE_WRITES });
    describe(2, OUTCOME.into(), 1, DEVICE_WRITES);
    // Each ring starts with 16 bits of flags, and then its count.
    let count = read_u32(AVAILABLE.into()).wrapping_add(1 << 16);
    write_u32(AVAILABLE.into(), count);
    write_u32(DEVICE_PAGE + QUEUE_NOTIFY, 0);
    while read_u32(USED.into()) >> 16 != count >> 16 {
        core::hint::spin_loop();
    }
    (read_u32(OUTCOME.into()) == 0).then_some(())
}
