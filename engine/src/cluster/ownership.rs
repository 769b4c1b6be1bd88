//! The right to run, change or remove a sandbox. With a bucket, a conditional write of its record gives it.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use forkling_bucket::Address;
use forkling_snapshot::Checkpoint;
use parking_lot::Mutex;

use super::holds::Holds;
use super::membership::{Membership, Terms};
use super::uploads::Uploads;
use super::{Body, Entry, Fleet, FleetConfig, Known, Manifests, Records, Session};
use crate::storage::{Key, SandboxRecord, Storage};
use crate::util::KeyGuard;
use crate::{CheckpointInfo, Error, Home, Project, Result, SandboxId, SandboxInfo, State};

pub(crate) struct Ownership {
    /// Without one, no other daemon knows these sandboxes.
    pub cluster: Option<Arc<Cluster>>,
}

/// This daemon's side of a bucket that several share.
pub(crate) struct Cluster {
    pub session: Arc<Session>,
    pub records: Arc<Records>,
    pub uploads: Arc<Uploads>,
    pub holds: Holds,
    /// Locked during a collection.
    pub(super) collected_at: Mutex<Option<Duration>>,
}

/// Keeps a record as it is until the catalog has caught up with it, or the attempt has failed.
pub(crate) struct OwnershipGuard<'a>(Option<(&'a Records, KeyGuard<'a, Key>)>);

impl Drop for OwnershipGuard<'_> {
    fn drop(&mut self) {
        if let Some((records, lock)) = &self.0 {
            records.note_changes([lock.key.clone()]);
        }
    }
}

/// The claim on a name for what is being made. Unless it is kept, dropping it frees the name.
pub(crate) struct NameClaim<'a>(Option<(&'a Records, Key)>);

impl NameClaim<'_> {
    pub fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for NameClaim<'_> {
    fn drop(&mut self) {
        if let Some((records, key)) = &self.0
            && records.drop_claim(key).is_err()
        {
            // The publisher tries again.
            records.note_changes([key.clone()]);
        }
    }
}

impl Cluster {
    /// Sees to the lease and the holds, and returns the lease's term.
    pub fn admit(&self) -> Result<u64> {
        let lease = &self.session.lease;
        if lease.term().is_none() {
            lease.renew()?;
        }
        self.holds.ensure()?;
        lease.term().ok_or_else(|| failed!("the store is too slow to hold a lease on"))
    }

    /// Returns the key of its manifest, once all that it needs is in the bucket and safe from collection.
    pub fn upload(&self, checkpoint: &Checkpoint) -> Result<String> {
        self.holds.ensure()?;
        self.uploads.upload(checkpoint)?;
        self.holds.ensure()?;
        self.uploads
            .manifest_key(checkpoint.id())
            .ok_or_else(|| failed!("a collection has taken an upload that was too slow"))
    }

    /// The bytes in the bucket that each group of the project's records needs, without the default templates'.
    pub fn stored_by<K: Eq + Hash>(&self, project: &Project, group: impl Fn(&Body) -> K) -> HashMap<K, u64> {
        let all = self.records.all(|_, known| (!known.entry.layers.is_empty()).then(|| known.entry.clone()));
        // Only the daemon that booted a template knows its layers as such.
        let layers = all.iter().flat_map(|entry| &entry.layers);
        let free: HashSet<_> = layers.filter(|(_, len)| *len == 0).map(|(upload, _)| upload).collect();
        let mut groups = HashMap::<K, HashMap<u64, u64>>::new();
        for entry in all.iter().filter(|entry| entry.body.project().as_ref() == Some(project)) {
            let own = entry.layers.iter().filter(|(upload, _)| !free.contains(upload));
            groups.entry(group(&entry.body)).or_default().extend(own.copied());
        }
        groups.into_iter().map(|(key, layers)| (key, layers.into_values().sum())).collect()
    }

    /// Adds what its record says.
    pub fn annotate(&self, mut info: SandboxInfo, entry: &Entry) -> SandboxInfo {
        let Body::Sandbox(record) = &entry.body else { return info };
        info.in_bucket = record.checkpoint.id.to_string() == info.checkpoint.id;
        match self.records.other_owner(entry).filter(|owner| self.session.is_alive(owner)) {
            Some(owner) => {
                let reason = record.settings.lifetime.went_back.clone();
                SandboxInfo { state: State::Running, reason, daemon: Some(owner), ..info }
            }
            None => info,
        }
    }
}

impl Ownership {
    pub fn open(
        home: &Home,
        address: Option<Address>,
        fleet: Option<FleetConfig>,
        storage: &Arc<Storage>,
    ) -> Result<Self> {
        let Some(address) = address else {
            ensure!(
                fleet.is_none(),
                invalid!("the daemons of a fleet share a bucket; give one with --store")
            );
            Membership::check_none(home)?;
            return Ok(Self { cluster: None });
        };
        let session = Session::open(home, address, fleet, storage)?;
        let uploads = Uploads::new(&session);
        let records = Records::open(&session, &uploads)?;
        Terms::migrate(&session.bucket, || {
            session.lease.check_none_is_older().and_then(|()| records.claim_all())
        })?;
        if session.follows_crash {
            records.feed.announce_crash()?;
        }
        let holds = Holds::new(session.clone(), uploads.clone());
        let cluster = Cluster { session, records, uploads, holds, collected_at: Mutex::default() };
        Ok(Self { cluster: Some(cluster.into()) })
    }

    pub fn is_local(&self) -> bool {
        self.cluster.is_none()
    }

    pub fn fleet(&self) -> Option<&Arc<Fleet>> {
        self.cluster.as_ref()?.session.fleet.as_ref()
    }

    /// Keeps other daemons from giving out the name. The caller holds the naming lock.
    pub fn claim_name(&self, project: &Project, name: Option<&str>, key: Key) -> Result<NameClaim<'_>> {
        let Some((cluster, name)) = self.cluster.as_ref().zip(name) else { return Ok(NameClaim(None)) };
        cluster.records.claim_early((project, name), &key)?;
        Ok(NameClaim(Some((&cluster.records, key))))
    }

    /// For what is removed before the catalog has had it.
    pub fn drop_claim(&self, key: Key) {
        drop(NameClaim(self.cluster.as_ref().map(|cluster| (&*cluster.records, key))));
    }

    /// Fails if there is a bucket, and it did not answer when it was last asked.
    pub fn check_in_touch(&self) -> Result<()> {
        self.cluster.as_ref().and_then(|cluster| cluster.session.lease.trouble()).map_or(Ok(()), Err)
    }

    /// Comes before any guest starts.
    pub fn admit(&self) -> Result<()> {
        self.cluster.as_ref().map_or(Ok(()), |cluster| cluster.admit().map(drop))
    }

    /// Writes a sandbox's next state, or with `None` its removal, to the bucket before it is carried out here. Of two
    /// daemons, only one succeeds. The caller holds the sandbox's lock.
    pub fn acquire(&self, id: &SandboxId, next: Option<&SandboxRecord>) -> Result<OwnershipGuard<'_>> {
        let Some(cluster) = &self.cluster else { return Ok(OwnershipGuard(None)) };
        let is_to_run = next.is_some_and(|next| next.state == State::Running);
        if is_to_run {
            cluster.admit()?;
        }
        let records = &*cluster.records;
        let guard = OwnershipGuard(Some((records, records.locks.lock(&Key::Sandbox(id.to_string())))));
        let Some((_, lock)) = &guard.0 else { unreachable!("it was made just now") };
        let Some(Known { entry, .. }) = records.known(&lock.key) else {
            return next.map_or_else(|| records.drop_claim(&lock.key), |_| Ok(())).map(|()| guard);
        };
        let Body::Sandbox(last) = &entry.body else {
            return if next.is_none() { Ok(guard) } else { Err(Error::no_sandbox(id.as_str())) };
        };
        // The lease is looked at after the record was. An owner that comes back changes the record before it runs.
        if records.other_owner(&entry).is_some() {
            cluster.session.lease.renew()?;
        }
        self.check_not_elsewhere(last)?;
        let is_written = match next {
            Some(next) => {
                // The checkpoint stays the bucket's, so the sandbox is never called paused at one that it has left behind.
                let mut record = SandboxRecord { settings: next.settings.clone(), ..last.clone() };
                if is_to_run {
                    record.state = State::Running;
                    record.reason = None;
                }
                records.write(lock, Body::Sandbox(record), entry.manifests.clone())?
            }
            None => records.write(lock, Body::Removed, Manifests::new())?,
        };
        ensure!(is_written, conflict!("another daemon has just taken sandbox {}", last.label()));
        Ok(guard)
    }

    /// The other daemon that runs the sandbox, as far as this one knows.
    pub fn running_on(&self, id: &SandboxId) -> Option<String> {
        self.other_owner(id)
            .filter(|owner| self.cluster.as_ref().is_some_and(|it| it.session.is_alive(owner)))
    }

    /// The same, whether or not that daemon lives.
    pub fn other_owner(&self, id: &SandboxId) -> Option<String> {
        let records = &self.cluster.as_ref()?.records;
        records.other_owner(&*records.latest(&Key::Sandbox(id.to_string()))?)
    }

    pub fn check_not_elsewhere(&self, record: &SandboxRecord) -> Result<()> {
        let Some(owner) = self.running_on(&record.id) else { return Ok(()) };
        let label = record.label();
        Err(conflict!("sandbox {label} is running on the daemon {owner}; pause it there first"))
    }

    /// Adds what the bucket knows.
    pub fn annotate(&self, mut info: SandboxInfo) -> SandboxInfo {
        let Some(cluster) = &self.cluster else { return info };
        if info.state == State::Running {
            info.daemon = self.fleet().map(|fleet| fleet.daemon.clone());
        }
        match cluster.records.latest(&Key::Sandbox(info.id.to_string())) {
            Some(entry) => cluster.annotate(info, &entry),
            None => info,
        }
    }

    pub fn annotate_checkpoint(&self, info: CheckpointInfo) -> CheckpointInfo {
        let known = || self.cluster.as_ref()?.records.known(&Key::Checkpoint(info.id.parse().ok()?));
        CheckpointInfo { in_bucket: known().is_some(), ..info }
    }
}
