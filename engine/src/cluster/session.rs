//! This daemon's place on a bucket, which all the parts of the cluster share.

use std::sync::Arc;
use std::time::Duration;

use forkling_bucket::{Address, Bucket, Listed};

use super::lease::Lease;
use super::membership::Membership;
use super::objects::Objects;
use super::{Fleet, FleetConfig};
use crate::storage::Storage;
use crate::util::try_on_threads;
use crate::{Home, Result};

/// Requests that one job has under way at a time.
pub(crate) const REQUESTS: usize = 16;

pub(crate) struct Session {
    pub bucket: Arc<Bucket>,
    /// This home's name in the bucket.
    pub daemon: String,
    /// How long an object that nothing names is safe from collection.
    pub grace: Duration,
    pub lease: Arc<Lease>,
    pub fleet: Option<Arc<Fleet>>,
    /// The last daemon of this home ended without leaving.
    pub follows_crash: bool,
    pub(super) objects: Arc<Objects>,
    pub(super) storage: Arc<Storage>,
}

impl Session {
    /// Joins the bucket, takes the lease, and lets the store read layers from there.
    pub fn open(
        home: &Home,
        address: Address,
        fleet: Option<FleetConfig>,
        storage: &Arc<Storage>,
    ) -> Result<Arc<Self>> {
        let bucket = Arc::new(Bucket::new(address)?);
        let (daemon, terms) = Membership::join(home, &bucket)?;
        let lease_length = Duration::from_secs(terms.lease_seconds.into());
        let grace = Duration::from_secs(terms.grace_seconds.into());
        let lease = Arc::new(Lease::new(bucket.clone(), daemon.clone(), lease_length));
        let follows_crash = lease.was_left_behind()?;
        lease.renew()?;
        let fleet = fleet.map(|config| Arc::new(Fleet::new(daemon.clone(), config, lease.clone())));
        let objects = Arc::new(Objects::new(bucket.clone(), storage.catalog.objects()?));
        storage.store.set_remote(objects.clone());
        Ok(Arc::new(Self {
            bucket,
            daemon,
            grace,
            lease,
            fleet,
            follows_crash,
            objects,
            storage: storage.clone(),
        }))
    }

    /// A peer that has lost only the store keeps its sandboxes, since requests still reach them.
    pub fn is_alive(&self, daemon: &str) -> bool {
        self.lease.is_alive(daemon) || self.fleet.as_ref().is_some_and(|fleet| fleet.peer(daemon).is_some())
    }

    /// The time from a change to its batch. It grows with the daemons, so that together they write some 20 a second.
    pub fn batch_delay(&self) -> Duration {
        Duration::from_millis(50) * u32::try_from(self.lease.living().len()).unwrap_or(u32::MAX)
    }

    /// With each object's whole key as its name.
    pub(super) fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let whole = |found: Listed| Listed { name: format!("{folder}/{}", found.name), ..found };
        Ok(self.bucket.list(folder)?.into_iter().map(whole).collect())
    }

    pub fn delete_all(&self, folder: &str) -> Result<()> {
        Ok(try_on_threads(REQUESTS, &self.list(folder)?, |found| self.bucket.delete(&found.name))
            .map(drop)?)
    }

    /// The key of this daemon's object in `folder`.
    pub(super) fn own_key(&self, folder: &str) -> String {
        format!("{folder}/{}", self.daemon)
    }
}
