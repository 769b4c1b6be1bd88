//! Random bytes from the kernel.

pub(crate) use forkling_snapshot::random_bytes;

/// Sixteen hexadecimal digits.
pub(crate) fn random_name() -> String {
    hex::encode(random_bytes::<8>())
}
