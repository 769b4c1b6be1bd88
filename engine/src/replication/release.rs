//! In a fleet, lets the catalog go without sandboxes that this daemon has no more use for. They are then only heard of.

use std::sync::Arc;
use std::time::Duration;

use super::pull::Puller;
use crate::Result;
use crate::cluster::put_heard;
use crate::sandbox::{Sandbox, state};
use crate::storage::Key;

/// Beyond this many, those that were paused longest ago go too. It is half of what a home may hold.
const MOST_KEPT: usize = 50_000;
/// A request that has just pulled a sandbox is about to lock it.
const UNUSED: Duration = Duration::from_secs(30);

impl Puller {
    /// Lets go of those that have moved to other daemons, whose every recovery point would else be fetched here.
    pub fn release_unused(&self) -> Result<()> {
        let (records, own) = (&self.cluster.records, Some(&self.cluster.session.daemon));
        let mut all = self.sandboxes.registry.sandboxes();
        all.sort_by_cached_key(|sandbox| sandbox.record().checkpoint.sealed_at);
        let too_many = all.len().saturating_sub(MOST_KEPT);
        self.pulled_at.lock().retain(|_, then| then.elapsed() < UNUSED);
        for (place, sandbox) in all.iter().enumerate().filter(|(_, sandbox)| !sandbox.is_running()) {
            let key = Key::Sandbox(sandbox.record().id.to_string());
            if records.known(&key).is_some_and(|known| place < too_many || known.entry.daemon.as_ref() != own)
            {
                self.release(sandbox, &key)?;
            }
        }
        Ok(())
    }

    fn release(&self, sandbox: &Arc<Sandbox>, key: &Key) -> Result<()> {
        let (records, sandboxes) = (&self.cluster.records, &self.sandboxes);
        let Some(Ok(mut guard)) = sandboxes.lock_within(sandbox, Duration::ZERO) else { return Ok(()) };
        let (_lock, record) = (records.locks.lock(key), guard.record());
        let Some(known) = records.known(key) else { return Ok(()) };
        let is_all_in_the_bucket =
            known.entry.body.checkpoints().iter().any(|it| it.id == record.checkpoint.id)
                && !records.is_unpublished(key, &records.local(key)?)
                && sandboxes.storage.catalog.flushed_disk(&record.id)?.is_none();
        let is_to_run_here =
            sandbox.is_running() || state::is_stranded(&record) && known.entry.owner.is_none();
        if !is_all_in_the_bucket || is_to_run_here || self.pulled_at.lock().contains_key(key) {
            return Ok(());
        }
        sandboxes.forget(&mut guard, |change| {
            change.put_record(key, None).and_then(|()| put_heard(change, key, Some(&known)))
        })?;
        records.release(key, known);
        Ok(())
    }
}
