//! The block device.

use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_CONFIG, VIRTIO_MMIO_QUEUE_NOTIFY};

use crate::driver::Buffer::{self, In, Out};
use crate::driver::{BLOCK, BUFFERS, Driver};
use crate::machine::{BAD_PAGE, DISK, Machine, pattern};

const STATUS: u64 = BUFFERS + 16;
pub const DATA: u64 = BUFFERS + 4096;

pub fn request(machine: &Machine, kind: u32, sector: u64, data: &[Buffer]) -> Vec<Buffer> {
    machine.write(BUFFERS, &[&u64::from(kind).to_le_bytes()[..], &sector.to_le_bytes(), &[0xff]].concat());
    [&[Out(BUFFERS, 16)], data, &[In(STATUS, 1)]].concat()
}

fn status(machine: &Machine, driver: &mut Driver, kind: u32, sector: u64, data: &[Buffer]) -> u32 {
    driver.call(machine, 0, &request(machine, kind, sector, data));
    machine.read(STATUS, 1)[0].into()
}

#[test]
fn a_large_write_in_odd_pieces_reads_back() {
    let machine = Machine::new();
    let mut driver = Driver::start(&machine, BLOCK);
    assert_eq!(driver.get(&machine, VIRTIO_MMIO_CONFIG) as usize, DISK / 512);
    assert_eq!(driver.get(&machine, VIRTIO_MMIO_CONFIG + 20), 4096);
    let data = pattern(300 * 1024);
    machine.write(DATA, &data);
    let pieces = [Out(DATA, 513), Out(DATA + 513, 300 * 1024 - 513)];
    assert_eq!(status(&machine, &mut driver, VIRTIO_BLK_T_OUT, 8, &pieces), VIRTIO_BLK_S_OK);
    assert!(machine.host.disk.lock()[4096..][..data.len()] == data);

    let read = request(&machine, VIRTIO_BLK_T_IN, 8, &[In(2 * DATA, 300 * 1024)]);
    assert_eq!(driver.call(&machine, 0, &read), 300 * 1024 + 1);
    assert!(machine.read(2 * DATA, data.len()) == data);
    assert_eq!(machine.take_pulses(), [5, 5]);
}

#[test]
fn discard_and_write_zeroes_clear_exactly_their_range() {
    for kind in [VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_WRITE_ZEROES] {
        let machine = Machine::new();
        let mut driver = Driver::start(&machine, BLOCK);
        machine.host.disk.lock().fill(7);
        machine.write(DATA, &[8u64.to_le_bytes(), 16u64.to_le_bytes()].concat());
        assert_eq!(status(&machine, &mut driver, kind, 0, &[Out(DATA, 16)]), VIRTIO_BLK_S_OK);
        assert!(
            machine.host.disk.lock()[..4 * 4096] == [[7; 4096], [0; 4096], [0; 4096], [7; 4096]].concat()
        );
    }
}

#[test]
fn a_write_is_durable_at_the_next_flush_or_for_a_driver_without_flushes_at_once() {
    for (refused, flushes) in [(0, 0), (1 << VIRTIO_BLK_F_FLUSH, 1)] {
        let machine = Machine::new();
        let mut driver = Driver::start_without(&machine, BLOCK, refused);
        machine.write(DATA, &[7; 4096]);
        assert_eq!(status(&machine, &mut driver, VIRTIO_BLK_T_OUT, 0, &[Out(DATA, 4096)]), VIRTIO_BLK_S_OK);
        assert_eq!(machine.host.flushed.lock().len(), flushes);
        assert_eq!(status(&machine, &mut driver, VIRTIO_BLK_T_FLUSH, 0, &[]), VIRTIO_BLK_S_OK);
        assert_eq!(machine.host.flushed.lock()[0][..4096], [7; 4096]);
    }
}

#[test]
fn a_flush_that_the_host_cannot_do_yet_is_neither_failed_nor_finished() {
    let machine = Machine::new();
    let mut driver = Driver::start(&machine, BLOCK);
    *machine.host.is_full.lock() = true;
    driver.add(&machine, 0, &request(&machine, VIRTIO_BLK_T_FLUSH, 0, &[]));
    for _ in 0..3 {
        machine.devices.process().unwrap();
        assert_eq!(driver.take(&machine, 0), None);
    }
    *machine.host.is_full.lock() = false;
    machine.settle();
    assert!(driver.take(&machine, 0).is_some() && machine.read(STATUS, 1) == [0]);
}

#[test]
fn bad_requests_fail_and_the_device_carries_on() {
    let machine = Machine::new();
    let mut driver = Driver::start(&machine, BLOCK);
    for (sector, len) in
        [(1, 4096), (0, 512), (DISK as u64 / 512, 4096), (1 << 55, 4096), (BAD_PAGE / 512, 4096)]
    {
        assert_eq!(
            status(&machine, &mut driver, VIRTIO_BLK_T_IN, sector, &[In(DATA, len)]),
            VIRTIO_BLK_S_IOERR
        );
    }
    assert_eq!(status(&machine, &mut driver, 99, 0, &[]), VIRTIO_BLK_S_UNSUPP);
    assert_eq!(status(&machine, &mut driver, VIRTIO_BLK_T_IN, 0, &[In(DATA, 4096)]), VIRTIO_BLK_S_OK);
}

#[test]
fn a_deep_queue_is_served_over_several_rounds() {
    let machine = Machine::new();
    let mut driver = Driver::start(&machine, BLOCK);
    for _ in 0..16 {
        driver.add(&machine, 0, &request(&machine, VIRTIO_BLK_T_IN, 0, &[In(DATA, 512 * 1024)]));
    }
    machine.devices.process().unwrap();
    let first_round = std::iter::from_fn(|| driver.take(&machine, 0)).count();
    assert!((1..16).contains(&first_round));
    machine.settle();
    assert_eq!(std::iter::from_fn(|| driver.take(&machine, 0)).count(), 16 - first_round);
}

#[test]
fn writing_the_notify_register_rings_the_doorbell() {
    let machine = Machine::new();
    let driver = Driver::start(&machine, BLOCK);
    driver.set(&machine, VIRTIO_MMIO_QUEUE_NOTIFY, 0);
    assert!(machine.has_work(0));
}
