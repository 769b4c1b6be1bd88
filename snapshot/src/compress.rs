//! The store's background work: compressing layers that were stored as they were, and storing working sets.

use std::io;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::folder::{LAYER, Stored};
use crate::{Doing, Layer, Result, Store};

impl Store {
    /// Compresses the layers that were stored as they were, and stores working sets that have grown.
    pub fn compress(&self) -> Result<()> {
        self.compress_older_than(Duration::ZERO).map(drop)
    }

    /// Like [`Self::compress`], but skips the layers that were stored within `age`. Returns how long it is
    /// until the next is old enough.
    pub fn compress_older_than(&self, age: Duration) -> Result<Option<Duration>> {
        let mut searched = self.0.compressing.lock();
        if !*searched {
            *searched = true;
            for path in self.folder().files()? {
                if let Some(Stored::Layer(id)) = Stored::of(&path)
                    && path.extension() == Some(LAYER.as_ref())
                {
                    self.layers().compress_later(id);
                }
            }
        }
        let closing = || self.0.closing.load(Ordering::Relaxed);
        let check_cancelled =
            || if closing() { Err(io::ErrorKind::Interrupted).doing("compress a layer") } else { Ok(()) };
        let work = || {
            self.store_working_sets_if(Layer::working_set_has_grown, check_cancelled)?;
            let queue = &self.layers().uncompressed;
            let next = || queue.lock().pop_front_if(|(_, since)| since.elapsed() >= age);
            while let Some((id, _)) = next() {
                check_cancelled()?;
                let collection_blocked = self.block_collection();
                let layer = Layer::stored(self.layers(), id);
                drop(collection_blocked);
                layer.compress(check_cancelled)?;
            }
            Ok(queue.lock().front().map(|(_, since)| age.saturating_sub(since.elapsed())))
        };
        work().or_else(|error| if closing() { Ok(None) } else { Err(error) })
    }

    fn store_working_sets_if(
        &self,
        is_due: fn(&Layer) -> bool,
        check_cancelled: impl Fn() -> Result<()> + Sync + Copy,
    ) -> Result<()> {
        let live = self.layers().live.lock().values();
        let mut due = live.into_iter().map(Layer).filter(is_due);
        due.try_for_each(|layer| layer.store_working_set(check_cancelled))
    }

    /// Stops compression and stores the working sets that are only in RAM. Call it before the process ends.
    pub fn store_working_sets(&self) -> Result<()> {
        self.stop_compressing();
        let _compressing = self.0.compressing.lock();
        self.store_working_sets_if(Layer::working_set_is_unsaved, || Ok(()))
    }

    /// Makes [`Self::compress`] return soon, now and from now on. The next process takes up what is left.
    pub fn stop_compressing(&self) {
        self.0.closing.store(true, Ordering::Relaxed);
    }
}
