//! The right to run, change or remove a sandbox. With a bucket, a conditional write of its record gives it.

use std::sync::Arc;
use std::time::Duration;

use forkling_bucket::Address;
use parking_lot::Mutex;

use super::holds::Holds;
use super::membership::Membership;
use super::uploads::Uploads;
use super::{Body, Known, Manifests, Records, Session};
use crate::storage::{Key, SandboxRecord, Storage};
use crate::util::KeyGuard;
use crate::{CheckpointInfo, Error, Home, Result, SandboxId, SandboxInfo, State};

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

impl Cluster {
    /// Sees to the lease and the holds, and returns the lease's term.
    pub(super) fn admit(&self) -> Result<u64> {
        let lease = &self.session.lease;
        if lease.term().is_none() {
            lease.renew()?;
        }
        self.holds.ensure()?;
        lease.term().ok_or_else(|| failed!("the store is too slow to hold a lease on"))
    }
}

impl Ownership {
    pub fn open(home: &Home, address: Option<Address>, storage: &Arc<Storage>) -> Result<Self> {
        let Some(address) = address else {
            Membership::check_none(home)?;
            return Ok(Self { cluster: None });
        };
        let session = Session::open(home, address, storage)?;
        let uploads = Uploads::new(&session);
        let records = Records::open(&session)?;
        let holds = Holds::new(session.clone(), uploads.clone());
        let cluster = Cluster { session, records, uploads, holds, collected_at: Mutex::default() };
        Ok(Self { cluster: Some(cluster.into()) })
    }

    pub fn is_local(&self) -> bool {
        self.cluster.is_none()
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
        let Some(Known { entry, .. }) = records.known(&lock.key) else { return Ok(guard) };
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
    fn running_on(&self, id: &SandboxId) -> Option<String> {
        let Cluster { records, session, .. } = self.cluster.as_deref()?;
        let owner = records.other_owner(&records.known(&Key::Sandbox(id.to_string()))?.entry)?;
        session.lease.is_alive(&owner).then_some(owner)
    }

    pub fn check_not_elsewhere(&self, record: &SandboxRecord) -> Result<()> {
        let Some(owner) = self.running_on(&record.id) else { return Ok(()) };
        let label = record.label();
        Err(conflict!("sandbox {label} is running on the daemon {owner}; pause it there first"))
    }

    /// Adds what the bucket knows.
    pub fn annotate(&self, mut info: SandboxInfo) -> SandboxInfo {
        let Some(cluster) = &self.cluster else { return info };
        let known = cluster.records.known(&Key::Sandbox(info.id.to_string()));
        info.in_bucket = known.is_some_and(|Known { entry, .. }| {
            matches!(&entry.body, Body::Sandbox(record) if record.checkpoint.id.to_string() == info.checkpoint.id)
        });
        match self.running_on(&info.id) {
            Some(owner) => SandboxInfo { state: State::Running, reason: None, daemon: Some(owner), ..info },
            None => info,
        }
    }

    pub fn annotate_checkpoint(&self, info: CheckpointInfo) -> CheckpointInfo {
        let known = || self.cluster.as_ref()?.records.known(&Key::Checkpoint(info.id.parse().ok()?));
        CheckpointInfo { in_bucket: known().is_some(), ..info }
    }
}
