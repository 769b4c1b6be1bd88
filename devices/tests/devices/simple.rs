//! The devices with little to them: rng, balloon and the power controls.

use forkling_devices::PortEffect;

use crate::driver::Buffer::In;
use crate::driver::{BALLOON, BUFFERS, Driver, RNG};
use crate::machine::{Machine, RAM};

#[test]
fn the_rng_gives_fresh_bytes_and_only_so_many() {
    let machine = Machine::new();
    let mut driver = Driver::start(&machine, RNG);
    assert_eq!(driver.call(&machine, 0, &[In(BUFFERS, 64)]), 64);
    let first = machine.read(BUFFERS, 64);
    assert_eq!(driver.call(&machine, 0, &[In(BUFFERS, 1 << 20)]), 256);
    assert_ne!(machine.read(BUFFERS, 64), first);
}

#[test]
fn only_reported_pages_inside_ram_are_released() {
    let machine = Machine::new();
    let mut driver = Driver::start(&machine, BALLOON);
    let last_page = RAM as u64 - 4096;
    driver.call(&machine, 0, &[In(BUFFERS, 4096)]);
    driver.call(
        &machine,
        2,
        &[
            In(BUFFERS, 2 << 20),
            In(BUFFERS + 1, 4096),
            In(last_page, 8192),
            In(!0xfff, 8192),
            In(last_page, 4096),
        ],
    );
    assert_eq!(*machine.host.released.lock(), [(BUFFERS, 2 << 20), (last_page, 4096)]);
}

#[test]
fn reset_and_power_off_both_shut_down() {
    let devices = Machine::new().devices;
    assert_eq!(devices.port_write(0x64, &[0xfe]), PortEffect::Reset);
    assert_eq!(devices.port_write(0x600, &[5 << 2 | 1 << 5]), PortEffect::PowerOff);
    assert_eq!(devices.port_write(0x64, &[0x20]), PortEffect::None);
    assert_eq!(devices.port_write(0x600, &[5 << 2]), PortEffect::None);
}
