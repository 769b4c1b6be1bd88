//! Turns a fuzzer's bytes into changes to a sound sample, so that a run needs no corpus to get past the checks.

/// Each three bytes of `edits` are a place and what to put there.
pub fn edited(sample: &[u8], edits: &[u8]) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for &[low, high, byte] in edits.as_chunks().0 {
        bytes[usize::from(u16::from_le_bytes([low, high])) % sample.len()] = byte;
    }
    bytes
}
