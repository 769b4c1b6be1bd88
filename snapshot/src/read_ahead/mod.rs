//! Reads the rest of a layer's file in the background, while a guest keeps missing pages of it.
//!
//! Each miss is a round trip to the disk or the bucket, and a guest makes them one at a time. Large reads side
//! by side bring the file near: into the kernel's page cache, or from the bucket into the store's folder. No
//! page enters the layer's RAM here, so a guest still faults on each and its working set stays exact. Nothing
//! waits for these threads, and a miss is served in the same way whether or not they have succeeded.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::thread;

use crate::layer::{Inner, Layer};
use crate::layer_file::LayerFile;
use crate::read_ahead_policy::{BUCKET, DISK};
use crate::remote::PIECE;
use crate::{Page, Result};

/// For all layers together. Each thread holds at most one piece in memory.
const MAX_THREADS: usize = 32;

static THREADS: AtomicUsize = AtomicUsize::new(0);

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
            if let Err(error) = self.file.cache_range(range) {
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
