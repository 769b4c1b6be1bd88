//! Random bytes from the kernel.

use rustix::rand::{GetRandomFlags, getrandom};

pub(crate) fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // Requests of up to 256 bytes are never cut short or interrupted.
    getrandom(&mut bytes, GetRandomFlags::empty()).expect("the kernel has getrandom");
    bytes
}

/// Sixteen hexadecimal digits.
pub(crate) fn random_name() -> String {
    hex::encode(random_bytes::<8>())
}
