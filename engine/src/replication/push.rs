//! Writes this daemon's changes to the bucket.

use std::sync::OnceLock;

use super::pull::Puller;
use crate::Result;
use crate::cluster::{Body, Cluster, REQUESTS};
use crate::storage::{Durable, Key};
use crate::util::on_threads;

const ATTEMPTS: usize = 8;

/// Returns once the bucket has the present state of all that `is_wanted` picks. Where another daemon wrote first,
/// `puller` takes that in.
pub(super) fn push_changes(puller: &Puller, is_wanted: impl Fn(&Key) -> bool) -> Result<()> {
    let Cluster { records, session, .. } = &*puller.cluster;
    let failure = OnceLock::new();
    let mut changes = records.changes();
    changes.retain(|(key, _)| is_wanted(key));
    on_threads(REQUESTS / 2, &changes, |(key, count)| {
        // Each further one would only wait out its own retries.
        if failure.get().is_some() && !session.lease.is_in_touch() {
            return;
        }
        match push(puller, key) {
            Ok(()) => records.note_published(key, *count),
            Err(error) => _ = failure.set(error),
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

fn push(puller: &Puller, key: &Key) -> Result<()> {
    let Cluster { records, uploads, .. } = &*puller.cluster;
    for _ in 0..ATTEMPTS {
        let body = records.local(key)?;
        if records.is_unpublished(key, &body) {
            upload_checkpoints(puller, &body)?;
        }
        let lock = records.locks.lock(key);
        let body = records.local(key)?;
        if !records.is_unpublished(key, &body) {
            return if body.is_removed() { records.drop_claim(key) } else { Ok(()) };
        }
        let manifest = |durable: &Durable| Some((durable.id.to_string(), uploads.manifest_key(durable.id)?));
        // It may have moved on to another checkpoint during the upload.
        let Some(manifests) = body.checkpoints().iter().map(manifest).collect() else { continue };
        if records.write(&lock, body, manifests)? {
            return Ok(());
        }
        drop(lock);
        puller.pull(key)?;
    }
    Err(conflict!("the record {key} keeps changing"))
}

fn upload_checkpoints(Puller { cluster, sandboxes, .. }: &Puller, body: &Body) -> Result<()> {
    let storage = &sandboxes.storage;
    let mut checkpoints = Vec::new();
    for durable in body.checkpoints() {
        match storage.store.load(durable.id) {
            Ok(checkpoint) => checkpoints.push(checkpoint),
            Err(error) if storage.catalog.has(durable.id) => return Err(error.into()),
            // The catalog has let go of it meanwhile.
            Err(_) => {}
        }
    }
    cluster.holds.ensure()?;
    checkpoints.iter().try_for_each(|checkpoint| cluster.uploads.upload(checkpoint))?;
    cluster.holds.ensure()
}
