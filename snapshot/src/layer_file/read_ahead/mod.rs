//! Reads the rest of a layer's file in the background, while a guest keeps missing pages of it.
//!
//! Each miss is a round trip to the disk or the bucket, and a guest makes them one at a time. Large reads side
//! by side bring the file near: into the kernel's page cache, or from the bucket into the store's folder. No
//! page enters the layer's RAM here, so a guest still faults on each and its working set stays exact. Nothing
//! waits for these threads, and a miss is served in the same way whether or not they have succeeded.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::thread;

use parking_lot::Mutex;

use super::LayerFile;
use crate::layer::Inner;
use crate::page::Page;
use crate::remote::PIECE;
use crate::{Layer, Result};

/// How far reading goes on after the latest miss. So it ends soon after its guests pause, end or have enough.
const PIECES_PER_MISS: usize = 32;
/// For all layers together. Each thread holds at most one piece in memory.
const MAX_THREADS: usize = 32;

static THREADS: AtomicUsize = AtomicUsize::new(0);

/// When reading ahead pays for a kind of storage, and how many reads keep it busy.
struct Policy {
    /// It begins after this many misses, or after one for each `bytes_per_miss` of the file if that is more.
    least_misses: u64,
    bytes_per_miss: u64,
    threads: usize,
}

const DISK: Policy = Policy { least_misses: 32, bytes_per_miss: 2 << 20, threads: 2 };
const BUCKET: Policy = Policy { least_misses: 8, bytes_per_miss: 16 << 20, threads: 16 };

/// The progress through one file.
#[derive(Default)]
pub(super) struct ReadAhead(Mutex<Progress>);

#[derive(Default)]
struct Progress {
    misses: u64,
    /// The numbers of the pieces that no thread has taken. `None` until reading begins.
    pending: Option<BTreeSet<u64>>,
    /// The piece of the latest miss. Those behind it go first, for a guest that is reading along.
    cursor: u64,
    /// How many more pieces may be taken without another miss.
    allowance: usize,
    threads: usize,
}

impl ReadAhead {
    /// Counts a miss at `offset` in a file of `len` bytes, and returns how many threads the caller must start.
    fn miss(&self, policy: &Policy, len: u64, offset: u64) -> usize {
        let progress = &mut *self.0.lock();
        progress.misses += 1;
        if progress.misses < policy.least_misses.max(len / policy.bytes_per_miss) {
            return 0;
        }
        let pending = progress.pending.get_or_insert_with(|| (0..len.div_ceil(PIECE)).collect());
        progress.cursor = offset / PIECE;
        progress.allowance = PIECES_PER_MISS;
        let wanted = pending.len().min(policy.threads - progress.threads);
        progress.threads += wanted;
        wanted
    }

    fn take_piece(&self) -> Option<u64> {
        let progress = &mut *self.0.lock();
        let pending = progress.pending.as_mut()?;
        progress.allowance = progress.allowance.checked_sub(1)?;
        let piece = *pending.range(progress.cursor..).next().or(pending.first())?;
        pending.take(&piece)
    }

    /// Stops all threads. It takes as many misses as at first to begin again.
    fn give_up(&self, piece: u64) {
        let mut progress = self.0.lock();
        progress.pending.get_or_insert_default().insert(piece);
        progress.allowance = 0;
        progress.misses = 0;
    }
}

/// One thread's work. It counts against both limits on threads until it is dropped.
struct Reader {
    file: Arc<LayerFile>,
    /// Weak, so that reading keeps neither a layer's RAM nor its files.
    layer: Weak<Inner>,
}

impl Reader {
    fn start(file: Arc<LayerFile>, layer: Weak<Inner>) {
        let others = THREADS.fetch_add(1, Ordering::Relaxed);
        let reader = Self { file, layer };
        if others < MAX_THREADS {
            // A thread that cannot start only leaves more to be fetched on demand.
            let _ = thread::Builder::new().name("read-ahead".into()).spawn(move || reader.run());
        }
    }

    fn run(&self) {
        while self.layer.strong_count() > 0
            && let Some(piece) = self.file.ahead.take_piece()
        {
            let range = piece * PIECE..self.file.len.min((piece + 1) * PIECE);
            if let Err(error) = self.file.bring_near(range) {
                tracing::debug!("stopped reading ahead: {error}");
                return self.file.ahead.give_up(piece);
            }
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        THREADS.fetch_sub(1, Ordering::Relaxed);
        self.file.ahead.0.lock().threads -= 1;
    }
}

impl Layer {
    /// Notes that a guest waits for `page`, and reads ahead if that keeps happening.
    pub(crate) fn note_miss(&self, page: Page) -> Result<()> {
        let file = self.file()?;
        // On a disk the remaining misses would only queue behind the large reads.
        if !file.is_remote() && self.working_set_serves_well() {
            return Ok(());
        }
        let policy = if file.is_remote() { &BUCKET } else { &DISK };
        for _ in 0..file.ahead.miss(policy, file.len, file.offset_of(page)?) {
            Reader::start(file.clone(), Arc::downgrade(&self.0));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
