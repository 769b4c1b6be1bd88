//! The serial protocol, compiled into both the probe and its host side.
//!
//! A command is one byte and then its numbers. Every byte costs a VM exit, so numbers have variable
//! length. No byte is zero, because that is what an empty UART reads as, and so the probe never has
//! to read the line status. A ping is answered by one byte; other commands by their numbers, if any,
//! and then [`DONE`], a newline so that a line-buffered console passes it on at once.

pub const PING: u8 = b'p';
pub const PAGES: u8 = b'n';
pub const FILL: u8 = b'f';
pub const WRITE: u8 = b'w';
pub const ZERO: u8 = b'z';
pub const TOUCH: u8 = b't';
pub const CHECKSUM: u8 = b'c';
pub const SAVE: u8 = b'o';
pub const LOAD: u8 = b'l';
pub const INTERRUPTS_ON: u8 = b'i';
pub const SET_VECTOR: u8 = b's';
pub const GET_VECTOR: u8 = b'g';
pub const SHUT_DOWN: u8 = b'q';
pub const CRASH: u8 = b'x';

pub const DONE: u8 = b'\n';
/// Comes before [`DONE`] when a command is unknown or names pages outside the arena.
pub const REFUSED: u8 = b'!';

/// Marks a number's digits, which hold six bits each and start with the most significant.
const DIGIT: u8 = 0x80;
const LAST_DIGIT: u8 = 0x40;

pub fn encode(number: u64, mut put: impl FnMut(u8)) {
    for place in (0..=number.checked_ilog2().unwrap_or(0) / 6).rev() {
        put(DIGIT | if place == 0 { LAST_DIGIT } else { 0 } | (number >> (6 * place) & 0x3f) as u8);
    }
}

/// Adds a digit to `number`, and says whether it was the last.
pub fn decode(number: &mut u64, digit: u8) -> bool {
    *number = *number << 6 | u64::from(digit & 0x3f);
    digit & LAST_DIGIT != 0
}
