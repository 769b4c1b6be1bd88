//! The host's side of the probe guest: a client for its commands, and a model of its answers.
//!
//! Commands address the *arena*: the guest's RAM from 32 MiB up, as 4 KiB pages numbered from zero
//! and across the hole below 4 GiB.

mod model;
#[path = "../../probe/pattern.rs"]
#[allow(missing_docs, reason = "the comment on `Touch` describes its seed, span and start together")]
mod pattern;
#[path = "../../probe/wire.rs"]
mod wire;

use std::io::ErrorKind::{Interrupted, InvalidData, InvalidInput, UnexpectedEof};
use std::io::{self, Read, Write};

pub use model::Model;
pub use pattern::Touch;

/// The number of pages in the arena of a guest with this much RAM.
pub fn arena_pages(memory_bytes: u64) -> u64 {
    memory_bytes.saturating_sub(32 << 20) / 4096
}

/// Commands a probe guest over its serial port. It keeps no state, so a new one can take over
/// between any two commands, and a command may be sent before the guest has booted.
#[derive(Debug)]
pub struct Probe<S> {
    serial: S,
}

impl<S: Read + Write> Probe<S> {
    /// A client on the host's end of the guest's serial port.
    pub fn new(serial: S) -> Self {
        Self { serial }
    }

    /// Gives the serial port back.
    pub fn into_inner(self) -> S {
        self.serial
    }

    /// Returns how many commands the guest has been given, this one included, modulo 256.
    pub fn ping(&mut self) -> io::Result<u8> {
        self.send(wire::PING, &[])?;
        let mut count = [0];
        self.serial.read_exact(&mut count)?;
        Ok(count[0])
    }

    /// Returns the size of the arena in pages, as the guest found it.
    pub fn pages(&mut self) -> io::Result<u64> {
        self.call(wire::PAGES, &[]).map(|[pages]| pages)
    }

    /// Sets 64-bit word `i` of the arena to `((i × 0x9E3779B97F4A7C15) >> 40) + 1` in these pages.
    pub fn fill(&mut self, first: u64, count: u64) -> io::Result<()> {
        self.call(wire::FILL, &[first, count]).map(|[]| ())
    }

    /// Overwrites pages with incompressible bytes that depend on `seed` and on their place.
    pub fn write(&mut self, first: u64, count: u64, seed: u64) -> io::Result<()> {
        self.call(wire::WRITE, &[first, count, seed]).map(|[]| ())
    }

    /// Overwrites `count` pages from `first` with zeros.
    pub fn zero(&mut self, first: u64, count: u64) -> io::Result<()> {
        self.call(wire::ZERO, &[first, count]).map(|[]| ())
    }

    /// Reads and writes scattered pages, and returns a checksum of what was read.
    pub fn touch(&mut self, touch: Touch) -> io::Result<u64> {
        let Touch { seed, span, start, reads, writes } = touch;
        self.call(wire::TOUCH, &[seed, span, start, reads, writes]).map(|[sum]| sum)
    }

    /// Returns a checksum of every byte of these pages.
    pub fn checksum(&mut self, first: u64, count: u64) -> io::Result<u64> {
        self.call(wire::CHECKSUM, &[first, count]).map(|[sum]| sum)
    }

    /// Writes up to 4,000 pages to the disk, from its page `on_disk` on. They must lie on one side of the hole.
    pub fn save(&mut self, first: u64, count: u64, on_disk: u64) -> io::Result<()> {
        self.call(wire::SAVE, &[first, count, on_disk]).map(|[]| ())
    }

    /// Reads pages from the disk, within the same limits as [`Self::save`].
    pub fn load(&mut self, first: u64, count: u64, on_disk: u64) -> io::Result<()> {
        self.call(wire::LOAD, &[first, count, on_disk]).map(|[]| ())
    }

    /// Has later commands run with interrupts on, which makes KVM take their page faults asynchronously.
    pub fn turn_interrupts_on(&mut self) -> io::Result<()> {
        self.call(wire::INTERRUPTS_ON, &[]).map(|[]| ())
    }

    /// Gives the guest a value to keep in a vector register and nowhere else.
    pub fn set_vector(&mut self, value: u128) -> io::Result<()> {
        let halves = [(value & 0xffff_ffff_ffff_ffff) as u64, (value >> 64) as u64];
        self.call(wire::SET_VECTOR, &halves).map(|[]| ())
    }

    /// Returns the value that [`Self::set_vector`] left in the register.
    pub fn vector(&mut self) -> io::Result<u128> {
        self.call(wire::GET_VECTOR, &[]).map(|[low, high]| u128::from(high) << 64 | u128::from(low))
    }

    /// Makes the guest reset the machine through the keyboard controller. There is no answer.
    pub fn shut_down(&mut self) -> io::Result<()> {
        self.send(wire::SHUT_DOWN, &[])
    }

    /// Makes the guest triple-fault. There is no answer.
    pub fn crash(&mut self) -> io::Result<()> {
        self.send(wire::CRASH, &[])
    }

    fn send(&mut self, command: u8, numbers: &[u64]) -> io::Result<()> {
        let mut frame = vec![command];
        for &number in numbers {
            wire::encode(number, |digit| frame.push(digit));
        }
        self.serial.write_all(&frame)?;
        self.serial.flush()
    }

    fn call<const N: usize>(&mut self, command: u8, numbers: &[u64]) -> io::Result<[u64; N]> {
        self.send(command, numbers)?;
        let mut reply = [0; 32];
        let mut len = 0;
        while !reply[..len].ends_with(&[wire::DONE]) && len < reply.len() {
            match self.serial.read(&mut reply[len..]) {
                Ok(0) => return Err(io::Error::new(UnexpectedEof, "the probe's serial port closed")),
                Ok(more) => len += more,
                Err(error) if error.kind() == Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        let failure = |kind, what| {
            io::Error::new(kind, format!("the probe {what} `{}` {numbers:?}", char::from(command)))
        };
        if reply[..len] == [wire::REFUSED, wire::DONE] {
            return Err(failure(InvalidInput, "refused"));
        }
        let mut answers = Vec::new();
        let mut number = 0;
        for &digit in &reply[..len - 1] {
            if wire::decode(&mut number, digit) {
                answers.push(std::mem::take(&mut number));
            }
        }
        answers.try_into().map_err(|_| failure(InvalidData, "garbled its answer to"))
    }
}
