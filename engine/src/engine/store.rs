//! The calls on the store and its bucket.

use super::Engine;
use crate::{Caches, Collection, Result, Usage, Verification};

impl Engine {
    /// What the store takes up, in all and for each thing that the project has in it.
    pub fn usage(&self) -> Result<Usage> {
        self.storage.usage(&self.project)
    }

    /// What is held in RAM only to make starts quick.
    pub fn caches(&self) -> Caches {
        self.runtime.workers.caches()
    }

    /// Frees now what nothing needs, also from the layers of paused sandboxes. It empties the build cache, and ends
    /// kept workers and standbys.
    pub fn collect(&self) -> Result<Collection> {
        let storage = &self.storage;
        let before = storage.sizes()?.total;
        storage.catalog.write_freeing(|change| change.keep_steps(0))?;
        // They may map layers that nothing else needs.
        self.runtime.workers.clear_cache();
        storage.compactor.catch_up();
        storage.compactor.forget_all();
        self.runtime.jobs.if_idle(|| _ = std::fs::remove_dir_all(self.home.downloads()));
        storage.collect()?;
        // One sandbox that is damaged must not keep the others from being seen to.
        let sandboxes = self.sandboxes.registry.sandboxes();
        let merges: Vec<_> =
            sandboxes.iter().map(|sandbox| self.sandboxes.merge_if_paused(sandbox)).collect();
        storage.collect()?;
        // This also waits for a compression that was under way, and so kept its layer from being collected.
        storage.store.compress()?;
        storage.collect()?;
        merges.into_iter().collect::<Result<()>>()?;

        let freed_in_bucket_bytes =
            self.sandboxes.ownership.cluster.as_ref().map_or(Ok(0), |cluster| cluster.collect())?;
        let stored_bytes = storage.sizes()?.total;
        let freed_bytes = before.saturating_sub(stored_bytes);
        Ok(Collection { freed_bytes, stored_bytes, freed_in_bucket_bytes })
    }

    /// Reads everything that is stored, and names what is damaged. What can be made again is then dropped.
    pub fn verify(&self) -> Result<Verification> {
        self.storage.verify()
    }

    /// With a store, takes in what other daemons have written, for the listings. That also happens every minute.
    /// If the store fails, they show what was last known.
    pub fn refresh(&self) {
        if self.sandboxes.ownership.check_in_touch().is_ok()
            && let Err(error) = self.replicator.pull_all()
        {
            tracing::warn!("the listing may be out of date: {error}");
        }
    }

    /// The same for one sandbox or checkpoint, before [`Self::sandbox`] or [`Self::kept_checkpoint`]. All other
    /// calls do this by themselves.
    pub fn refresh_one(&self, reference: &str) -> Result<()> {
        self.replicator.pull(&self.project, reference)
    }

    /// The bytes that this engine has read from its store and written to it.
    pub fn store_traffic(&self) -> [u64; 2] {
        self.sandboxes.ownership.cluster.as_ref().map_or([0; 2], |cluster| cluster.session.bucket.traffic())
    }
}
