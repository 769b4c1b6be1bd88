//! The one owner of the store: it saves checkpoints, compresses them later, and collects what nothing needs.

use std::sync::Arc;
use std::time::Duration;

use forkling_snapshot::{Checkpoint, Pins, Store};

use super::Catalog;
use super::compactor::Compactor;
use super::disk_budget::DiskBudget;
use super::disk_journal::Journals;
use super::hot::{HotCheckpoints, WORTH_DROPPING};
use crate::runtime::{Runtime, Workers};
use crate::util::{BackgroundTask, calling};
use crate::{Error, Home, Result};

const GC_DELAY: Duration = Duration::from_millis(200);
/// Many layers are gone again by then.
const COMPRESS_DELAY: Duration = Duration::from_secs(2);
/// What guests have lately read from their disks may take a quarter of the layer cache, and at most this.
const MOST_DISK_READS: u64 = 256 << 20;

pub(crate) struct Storage {
    pub store: Store,
    pub catalog: Arc<Catalog>,
    pub journals: Arc<Journals>,
    pub budget: DiskBudget,
    pub compactor: Arc<Compactor>,
    pub hot: HotCheckpoints,
    /// Requested by whatever may have let go of a checkpoint.
    pub gc: BackgroundTask,
    compression: BackgroundTask,
    /// Cached workers map layers, and so must go before those can.
    workers: Arc<Workers>,
    /// With a bucket, the disk that the copies of its layers may take up.
    disk_cache_bytes: Option<u64>,
}

impl Storage {
    pub fn open(
        home: &Home,
        store: Store,
        catalog: Arc<Catalog>,
        runtime: &Runtime,
        layer_cache_bytes: u64,
        disk_cache_bytes: Option<u64>,
    ) -> Result<Arc<Self>> {
        store.cache_disk_reads(MOST_DISK_READS.min(layer_cache_bytes / 4));
        Ok(Arc::new(Self {
            journals: Journals::new(home.disk_logs(), &store, &catalog),
            budget: DiskBudget::open(home.store(), &store)?,
            compactor: Compactor::new(&store, &catalog, &runtime.memory),
            hot: HotCheckpoints::new(layer_cache_bytes),
            gc: BackgroundTask::default(),
            compression: BackgroundTask::default(),
            workers: runtime.workers.clone(),
            store,
            catalog,
            disk_cache_bytes,
        }))
    }

    /// Starts the background threads. `before_gc` runs before each collection.
    pub fn start(self: &Arc<Self>, before_gc: impl Fn() + Send + 'static) -> Result<()> {
        let weak = Arc::downgrade(self);
        let layers_changed = move || {
            if let Some(storage) = weak.upgrade() {
                storage.compression.request();
                storage.gc.request();
            }
        };
        self.journals.on_new_base(layers_changed.clone());
        self.compactor.start(layers_changed.clone())?;

        let storage = self.clone();
        let collect = move || {
            before_gc();
            storage.collect_or_warn();
        };
        self.gc.start("collector", GC_DELAY, collect).map_err(Error::failed)?;
        let compress = calling(self, Self::compress);
        self.compression.start("compressor", COMPRESS_DELAY, compress).map_err(Error::failed)?;
        layers_changed();
        Ok(())
    }

    pub fn stop(&self) {
        self.compactor.stop();
        self.store.stop_compressing();
        self.compression.stop();
        self.gc.stop();
    }

    /// Makes the checkpoint's files durable. Compressing them is left for later.
    pub fn persist(&self, checkpoint: &Checkpoint) -> Result<()> {
        let _phase = tracing::debug_span!("write");
        let _loan = self.budget.lend(|| self.store.unsaved_bytes());
        self.store.persist(checkpoint)?;
        self.compression.request();
        Ok(())
    }

    fn compress(&self) {
        // On Linux this is the thread's priority alone. Failing to lower it only costs latency.
        let _ = rustix::process::setpriority_process(None, 19);
        match self.store.compress_older_than(COMPRESS_DELAY) {
            Ok(Some(next_due)) => self.compression.request_in(next_due),
            Ok(None) => {}
            Err(error) => tracing::warn!("cannot compress a layer: {error}"),
        }
        // A collection meanwhile has spared the layers that this held.
        self.gc.request();
    }

    /// What the catalog names, and what is in use.
    pub fn needed(&self) -> Pins {
        self.catalog.needed(|| self.store.pins())
    }

    /// Frees the files and the RAM that nothing needs.
    pub fn collect(&self) -> Result<()> {
        let stored = self.catalog.needed(Pins::default);
        self.workers.drop_unneeded(&stored);
        drop(self.hot.take_unneeded(&stored));
        self.hot.trim(&self.store, || self.workers.drop_oldest());
        self.compactor.forget_unneeded(&self.needed());
        self.store.collect(|| self.needed())?;
        self.journals.collect()?;
        self.catalog.restock();
        self.evict()
    }

    pub fn collect_or_warn(&self) {
        self.collect().unwrap_or_else(|error| tracing::warn!("cannot collect unused layers: {error}"));
    }

    /// Keeps the copies of a bucket's layers to their limit.
    pub fn evict(&self) -> Result<()> {
        self.disk_cache_bytes.map_or(Ok(()), |limit| Ok(self.store.evict(limit)?))
    }

    /// Frees some memory that only saves time. Returns false if there was none.
    pub fn drop_a_cache_entry(&self) -> bool {
        self.compactor.forget_all();
        self.store.drop_disk_reads(WORTH_DROPPING) || self.workers.drop_oldest() || self.hot.drop_oldest()
    }
}
