//! The frames of one layer that were last read in part. A guest's reads seldom end where a frame does, and it soon
//! asks for the rest, which would mean decompressing the frame again.

use std::collections::VecDeque;
use std::ops::Range;

use parking_lot::Mutex;

/// A layer keeps one in so many of its frames, and at most so many.
const SHARE: usize = 128;
const MOST: usize = 256;

pub(crate) struct FrameCache {
    capacity: usize,
    /// Newest first.
    frames: Mutex<VecDeque<(usize, Vec<u8>)>>,
}

impl FrameCache {
    pub fn for_layer_of(frames: usize) -> Self {
        Self { capacity: (frames / SHARE).min(MOST), frames: Mutex::default() }
    }

    /// Returns whether it has the frame.
    pub fn copy(&self, frame: usize, part: Range<usize>, to: &mut [u8]) -> bool {
        let frames = self.frames.lock();
        let found = frames.iter().find(|(number, _)| *number == frame);
        found.map(|(_, plain)| to.copy_from_slice(&plain[part])).is_some()
    }

    pub fn keep(&self, frame: usize, plain: &[u8]) {
        if self.capacity == 0 {
            return;
        }
        let mut frames = self.frames.lock();
        let oldest = if frames.len() == self.capacity { frames.pop_back() } else { None };
        let (_, mut buffer) = oldest.unwrap_or_default();
        plain.clone_into(&mut buffer);
        frames.push_front((frame, buffer));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newest_stay() {
        let cache = FrameCache::for_layer_of(2 * SHARE);
        (0..3).for_each(|frame| cache.keep(frame.into(), &[9, frame]));
        let read = |frame| {
            let mut byte = [0];
            cache.copy(frame, 1..2, &mut byte).then_some(byte[0])
        };
        assert_eq!([0, 1, 2].map(read), [None, Some(1), Some(2)]);
    }
}
