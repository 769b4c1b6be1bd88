//! Saving and restoring, the same way for every device.

use forkling_devices::{Section, VIRTIO_SLOTS};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;

use crate::block;
use crate::driver::Buffer::{self, In, Out};
use crate::driver::{BALLOON, BLOCK, BUFFERS, Driver, NET, RNG, VSOCK};
use crate::machine::{Machine, RAM};
use crate::vsock_driver::{Packet, RESET};

/// A queue of the device, and a request that it serves.
pub fn sample_request(machine: &Machine, slot: usize) -> (usize, Vec<Buffer>) {
    match slot {
        BLOCK => (0, block::request(machine, VIRTIO_BLK_T_IN, 0, &[In(block::DATA, 4096)])),
        VSOCK => (1, Packet::new(80, RESET).place(machine)),
        RNG => (0, vec![In(BUFFERS, 16)]),
        BALLOON => (2, vec![In(BUFFERS, 4096)]),
        NET => (1, vec![Out(BUFFERS, 12)]),
        _ => panic!("slot {slot} has no sample request"),
    }
}

#[test]
fn a_request_waiting_at_the_save_is_served_once_by_both_copies() {
    for (slot, place) in VIRTIO_SLOTS.iter().enumerate() {
        let parent = Machine::new();
        let mut driver = Driver::start(&parent, slot);
        let (queue, request) = sample_request(&parent, slot);
        let written = driver.call(&parent, queue, &request);
        driver.add(&parent, queue, &request);
        parent.take_pulses();

        let child = parent.fork();
        assert_eq!(child.devices.save(), parent.devices.save());
        for register in (0..0x140).step_by(4) {
            assert_eq!(driver.get(&child, register), driver.get(&parent, register), "register {register:#x}");
        }
        for machine in [parent, child] {
            let mut driver = driver.clone();
            machine.settle();
            assert_eq!(
                (driver.take(&machine, queue), driver.take(&machine, queue)),
                (Some((1, written)), None)
            );
            assert_eq!(machine.take_pulses(), [place.line]);
            assert_eq!(driver.call(&machine, queue, &request), written);
        }
    }
}

#[test]
fn idle_devices_stay_quiet_after_a_restore() {
    let parent = Machine::new();
    for slot in 0..VIRTIO_SLOTS.len() {
        Driver::start(&parent, slot);
    }
    let child = parent.fork();
    child.settle();
    assert_eq!(child.take_pulses(), [0; 0]);
    assert!(child.read(0, RAM) == parent.read(0, RAM));
}

#[test]
fn a_damaged_section_is_refused_by_name() {
    let saved = Machine::new().devices.save();
    let damages: [fn(&mut Vec<Section>, usize); 5] = [
        |sections, index| drop(sections.remove(index)),
        |sections, index| sections.push(sections[index].clone()),
        |sections, index| sections[index].version += 1,
        |sections, index| sections[index].data.push(0),
        |sections, index| sections[index].data.truncate(3),
    ];
    for (index, section) in saved.iter().enumerate() {
        for damage in damages {
            let mut sections = saved.clone();
            damage(&mut sections, index);
            let error = Machine::blank().devices.restore(sections).unwrap_err().to_string();
            assert!(error.contains(&format!("`{}`", section.name)), "{error}");
        }
    }
    let extended = [saved, vec![Section::encode("gpu", 1, &0)]].concat();
    assert!(Machine::blank().devices.restore(extended).unwrap_err().to_string().contains("`gpu`"));
}
