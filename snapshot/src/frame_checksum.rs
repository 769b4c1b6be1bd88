//! The checksum that opens each frame of a layer file. It depends on the layer and the frame's number, so that a
//! whole frame in the wrong file or the wrong place fails too.
//!
//! It guards against damage. A forger could compute any checksum that has no secret, so it need not be cryptographic.

use twox_hash::{XxHash3_64, XxHash3_128};

use crate::LayerId;

#[derive(Clone, Copy)]
pub(crate) enum FrameChecksum {
    /// In files of version 1.
    Blake3,
    Xxh3,
}

fn place(layer: LayerId, frame: usize) -> [u8; 32] {
    let mut place = [0; 32];
    place[..16].copy_from_slice(&layer.0);
    place[16..24].copy_from_slice(&(frame as u64).to_le_bytes());
    place
}

impl FrameChecksum {
    /// The checksum that new files have.
    pub fn of(layer: LayerId, frame: usize, payload: &[u8]) -> [u8; 16] {
        XxHash3_128::oneshot_with_seed(XxHash3_64::oneshot(&place(layer, frame)), payload).to_le_bytes()
    }

    pub fn size(self) -> usize {
        match self {
            Self::Blake3 => blake3::OUT_LEN,
            Self::Xxh3 => size_of::<u128>(),
        }
    }

    /// Whether `stored`, which is no shorter than a checksum, opens with that of its rest.
    pub fn holds(self, layer: LayerId, frame: usize, stored: &[u8]) -> bool {
        let (expected, payload) = stored.split_at(self.size());
        match self {
            Self::Blake3 => blake3::keyed_hash(&place(layer, frame), payload) == *expected,
            Self::Xxh3 => Self::of(layer, frame, payload) == expected,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_holds_only_in_its_own_place_and_a_hole_nowhere() {
        let (layer, other, payload) = (LayerId([1; 16]), LayerId([2; 16]), [7; 4096]);
        let stored = [&FrameChecksum::of(layer, 3, &payload)[..], &payload].concat();
        let holds = |layer, frame, stored: &[u8]| FrameChecksum::Xxh3.holds(layer, frame, stored);
        assert!(holds(layer, 3, &stored));
        assert!(!holds(layer, 4, &stored) && !holds(other, 3, &stored));
        assert!(!holds(LayerId([0; 16]), 0, &[0; 16 + 4096]));
    }
}
