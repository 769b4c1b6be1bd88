//! Decodes UTF-8 that arrives cut at any byte.

#[derive(Default)]
pub(super) struct Decoder {
    /// The start of a character: three bytes at most.
    held: Vec<u8>,
}

impl Decoder {
    /// Bytes that can be part of no character become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        let mut all = std::mem::take(&mut self.held);
        all.extend_from_slice(bytes);
        let tail = all.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) {
            self.held = tail.to_vec();
        }
        String::from_utf8_lossy(&all[..all.len() - self.held.len()]).into_owned()
    }

    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.held)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_is_the_same_wherever_the_bytes_are_cut() {
        let bytes = ["aé€😀".as_bytes(), b"\xff\xe2\x82z\xf0\x9f"].concat();
        for size in 1..=bytes.len() {
            let mut decoder = Decoder::default();
            let text: String = bytes.chunks(size).map(|piece| decoder.push(piece)).collect();
            assert_eq!(text + &decoder.finish(), String::from_utf8_lossy(&bytes), "in pieces of {size}");
        }
    }
}
