//! The calls on the store and its bucket.

use std::sync::Arc;

use super::Engine;
use crate::cluster::Entry;
use crate::sandbox::untagged;
use crate::storage::Key;
use crate::{Caches, Collection, Holder, HolderKind, Result, Usage, Verification};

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
        let Some(cluster) = &self.sandboxes.ownership.cluster else {
            return self.storage.verify(std::iter::empty());
        };
        self.refresh_all()?;
        let fetch = |(key, entry): (Key, Arc<Entry>)| {
            let kind =
                if matches!(key, Key::Sandbox(_)) { HolderKind::Sandbox } else { HolderKind::Checkpoint };
            let holder =
                Holder { kind, id: key.id()?, name: entry.body.name().map(|(_, name)| name.to_owned()) };
            let id = entry.body.checkpoints().pop()?.id;
            let manifest = entry.manifests.get(&id.to_string()).map_or("", String::as_str);
            Some((
                entry.body.project()?,
                holder,
                cluster.holds.ensure().and_then(|()| cluster.uploads.take_in(id, manifest)),
            ))
        };
        let heard = cluster.records.heard("", |key, entry| Some((key.clone(), entry.clone())));
        self.storage.verify(heard.into_iter().filter_map(fetch))
    }

    /// With a store, learns what other daemons have written, for the listings. That also happens every minute.
    /// If the store fails, they show what was last known.
    pub fn refresh(&self) {
        if self.sandboxes.ownership.check_in_touch().is_ok()
            && let Err(error) = self.replicator.refresh(Some(&self.project))
        {
            tracing::warn!("the listing may be out of date: {error}");
        }
    }

    /// The same for all projects, but it fails with the store.
    #[doc(hidden)]
    pub fn refresh_all(&self) -> Result<()> {
        self.sandboxes.ownership.check_in_touch().and_then(|()| self.replicator.refresh(None))
    }

    /// False if it has a store, and that did not answer when it was last asked.
    pub fn reaches_store(&self) -> bool {
        self.sandboxes.ownership.check_in_touch().is_ok()
    }

    /// [`Self::refresh`] for one sandbox or checkpoint, before [`Self::sandbox`] or [`Self::kept_checkpoint`]. All other
    /// calls do this by themselves.
    pub fn refresh_one(&self, reference: &str) -> Result<()> {
        self.replicator.pull_exactly(&self.project, untagged(reference))
    }

    /// The bytes that this engine has read from its store and written to it.
    pub fn store_traffic(&self) -> [u64; 2] {
        self.sandboxes.ownership.cluster.as_ref().map_or([0; 2], |cluster| cluster.session.bucket.traffic())
    }

    /// How many requests of each kind it has sent there.
    pub fn store_requests(&self) -> Vec<(&'static str, u64)> {
        self.sandboxes
            .ownership
            .cluster
            .iter()
            .flat_map(|cluster| cluster.session.bucket.requests())
            .collect()
    }

    /// How many sandboxes, checkpoints and tags may have changes that its store lacks.
    pub fn unpublished(&self) -> usize {
        self.sandboxes.ownership.cluster.as_ref().map_or(0, |cluster| cluster.records.changes().len())
    }
}
