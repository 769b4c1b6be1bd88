//! Random bytes from the kernel.

use std::time::Duration;

pub(crate) use forkling_snapshot::random_bytes;

/// Sixteen hexadecimal digits.
pub(crate) fn random_name() -> String {
    hex::encode(random_bytes::<8>())
}

/// A UUID of version 4.
pub(crate) fn uuid(mut bytes: [u8; 16]) -> String {
    bytes[6] = bytes[6] & 0x0f | 0x40;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-")
}

pub(crate) fn random_uuid() -> String {
    uuid(random_bytes())
}

/// A time of up to `longest`, so that those who wait do not all come back at once.
pub(crate) fn jitter(longest: Duration) -> Duration {
    longest * random_bytes::<1>()[0].into() / 255
}
