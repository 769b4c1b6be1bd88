//! Any packets on four connections, which must leave a fifth alone.
#![no_main]
#![allow(dead_code)] // The modules are shared with the tests.

#[path = "../../devices/tests/devices/driver.rs"]
mod driver;
#[path = "../../agent/archive/tests/support/heap.rs"]
mod heap;
#[path = "../../devices/tests/devices/machine.rs"]
mod machine;
#[path = "../../devices/tests/devices/vsock_driver.rs"]
mod vsock_driver;

use std::io::Write;
use std::net::Shutdown;

use machine::{Machine, drain};
use vsock_driver::{DATA, Guest, Packet};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut guest = Guest::boot(Machine::new());
    let victims: Vec<_> = (0..4).map(|_| guest.open()).collect();
    let (bystander, port) = guest.open();
    heap::Heap::take().within(8 << 20, || {
        for step in input.as_chunks::<16>().0 {
            let word = |index: usize| u32::from_le_bytes(step.as_chunks().0[index]);
            let (stream, host_port) = &victims[usize::from(step[0] % 4)];
            // The stream may be closed by now.
            match step[0] / 4 % 8 {
                1 | 2 => _ = (&*stream).write(&[1; 5000]),
                3 => _ = drain(stream),
                4 => _ = stream.shutdown(Shutdown::Write),
                _ => {}
            }
            guest.send(&Packet {
                host_port: *host_port,
                op: (step[1] % 16).into(),
                flags: word(1),
                capacity: word(2),
                forwarded: word(3),
                payload: vec![7; usize::from(step[2]) * usize::from(step[3])],
            });
            assert!(guest.receive().iter().all(|reply| reply.host_port != port));
        }
    });
    guest.send(&Packet { payload: b"fine".to_vec(), ..Packet::new(port, DATA) });
    assert_eq!(drain(&bystander), (b"fine".to_vec(), false));
});
