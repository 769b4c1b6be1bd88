//! Decides when reading ahead in a layer's file begins and ends, and which piece is next.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use crate::remote::PIECE;

/// How far reading goes on after the latest miss. So it ends soon after its guests pause, end or have enough.
pub(crate) const PIECES_PER_MISS: usize = 32;
/// When reading ahead pays for a kind of storage, and how many reads keep it busy.
pub(crate) struct Policy {
    /// It begins after this many misses, or after one for each `bytes_per_miss` of the file if that is more.
    min_misses: u64,
    bytes_per_miss: u64,
    pub threads: usize,
}

pub(crate) const DISK: Policy = Policy { min_misses: 32, bytes_per_miss: 2 << 20, threads: 2 };
pub(crate) const BUCKET: Policy = Policy { min_misses: 8, bytes_per_miss: 16 << 20, threads: 16 };

/// The progress through one file.
#[derive(Default)]
pub(crate) struct ReadAhead(pub Mutex<Progress>);

#[derive(Default)]
pub(crate) struct Progress {
    misses: u64,
    /// The numbers of the pieces that no thread has taken. `None` until reading begins.
    pending: Option<BTreeSet<u64>>,
    /// The piece of the latest miss. Those behind it go first, for a guest that is reading along.
    cursor: u64,
    /// How many more pieces may be taken without another miss.
    allowance: usize,
    pub threads: usize,
}

impl ReadAhead {
    /// Counts a miss at `offset` in a file of `len` bytes, and returns how many threads the caller must start.
    pub fn miss(&self, policy: &Policy, len: u64, offset: u64) -> usize {
        let progress = &mut *self.0.lock();
        progress.misses += 1;
        if progress.misses < policy.min_misses.max(len / policy.bytes_per_miss) {
            return 0;
        }
        let pending = progress.pending.get_or_insert_with(|| (0..len.div_ceil(PIECE)).collect());
        progress.cursor = offset / PIECE;
        progress.allowance = PIECES_PER_MISS;
        let wanted = pending.len().min(policy.threads - progress.threads);
        progress.threads += wanted;
        wanted
    }

    pub fn take_piece(&self) -> Option<u64> {
        let progress = &mut *self.0.lock();
        let pending = progress.pending.as_mut()?;
        progress.allowance = progress.allowance.checked_sub(1)?;
        let piece = *pending.range(progress.cursor..).next().or(pending.first())?;
        pending.take(&piece)
    }

    /// Stops all threads. It takes as many misses as at first to begin again.
    pub fn give_up(&self, piece: u64) {
        let mut progress = self.0.lock();
        progress.pending.get_or_insert_default().insert(piece);
        progress.allowance = 0;
        progress.misses = 0;
    }
}
