//! The serial port.

use std::io::Write;
use std::net::Shutdown;

use forkling_devices::SERIAL_LINE;

use crate::machine::{Machine, drain, pattern};

const DATA: u16 = 0x3f8;
const INTERRUPT_ENABLE: u16 = 0x3f9;
const LINE_STATUS: u16 = 0x3fd;

fn read_fifo(machine: &Machine) -> Vec<u8> {
    let read = |port| {
        let mut byte = [0];
        machine.devices.port_read(port, &mut byte);
        byte[0]
    };
    std::iter::from_fn(|| (read(LINE_STATUS) & 1 != 0).then(|| read(DATA))).collect()
}

#[test]
fn a_line_goes_out_at_its_end_and_a_prompt_soon_after() {
    let machine = Machine::new();
    machine.devices.port_write(DATA, b"hello");
    assert_eq!(drain(&machine.console).0, b"");
    machine.devices.port_write(DATA, b"\n");
    assert_eq!(drain(&machine.console).0, b"hello\n");
    machine.devices.port_write(DATA, b"$ ");
    assert!(machine.has_work(60));
    machine.settle();
    assert_eq!(drain(&machine.console).0, b"$ ");
}

#[test]
fn an_echo_goes_out_at_once() {
    let machine = Machine::new();
    (&machine.console).write_all(b"k").unwrap();
    machine.settle();
    machine.devices.port_write(DATA, &read_fifo(&machine));
    assert_eq!(drain(&machine.console).0, b"k");
}

#[test]
fn input_far_beyond_the_fifo_arrives_whole() {
    let machine = Machine::new();
    machine.devices.port_write(INTERRUPT_ENABLE, &[1]);
    (&machine.console).write_all(&pattern(1000)).unwrap();
    machine.console.shutdown(Shutdown::Write).unwrap();
    let mut received = Vec::new();
    while received.len() < 1000 {
        machine.settle();
        assert_eq!(machine.take_pulses(), [SERIAL_LINE]);
        received.extend(read_fifo(&machine));
    }
    machine.settle();
    assert_eq!(received, pattern(1000));
}

#[test]
fn output_that_nobody_reads_is_dropped() {
    let machine = Machine::new();
    for _ in 0..20_000 {
        machine.devices.port_write(DATA, &[b'\n'; 1000]);
    }
    assert!(drain(&machine.console).0.len() < 20_000_000);
    machine.devices.port_write(DATA, b"later\n");
    assert_eq!(drain(&machine.console).0, b"later\n");
}

#[test]
fn a_copy_inherits_unread_input_but_not_earlier_output() {
    let parent = Machine::new();
    parent.devices.port_write(INTERRUPT_ENABLE, &[1]);
    (&parent.console).write_all(b"typed").unwrap();
    parent.settle();
    parent.devices.port_write(DATA, b"$ ");
    let child = parent.fork();
    child.devices.port_write(DATA, b"\n");
    assert_eq!(child.take_pulses(), [0; 0]);
    assert_eq!((read_fifo(&parent), read_fifo(&child)), (b"typed".to_vec(), b"typed".to_vec()));
    assert_eq!((drain(&parent.console).0, drain(&child.console).0), (b"$ ".to_vec(), b"\n".to_vec()));
}
