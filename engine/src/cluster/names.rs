//! The claims on names, which keep two daemons from giving out one name, and find a name's record in one request.

use std::collections::HashMap;
use std::sync::Arc;

use forkling_bucket::Error::{Changed, Missing};
use forkling_bucket::Version;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Session;
use super::entry::{FEED_VERSION, decode, encode};
use crate::storage::Key;
use crate::util::KeyedLocks;
use crate::{Project, Result};

pub(super) const FOLDER: &str = "names";
/// A claim holds for this long without a record, since a first upload can take minutes.
const UNPUBLISHED_MS: u64 = 15 * 60 * 1000;
const ATTEMPTS: usize = 4;

#[derive(Serialize, Deserialize)]
pub(crate) struct Claim {
    version: u32,
    /// The key of the record that has the name, or is about to.
    record: String,
    daemon: String,
    /// By the store's clock.
    claimed_ms: u64,
}

impl Claim {
    pub fn key(&self) -> Option<Key> {
        Key::parse(&self.record)
    }
}

pub(super) struct Names {
    session: Arc<Session>,
    /// The claims that this process has made for what has no record yet.
    early: Mutex<HashMap<Key, (Project, String)>>,
    locks: KeyedLocks<String>,
}

/// The name is hashed, since a reference can be any text.
pub(super) fn object_of(project: &Project, name: &str) -> String {
    format!("{FOLDER}/{project}/{}", &blake3::hash(name.as_bytes()).to_hex()[..32])
}

impl Names {
    pub fn new(session: Arc<Session>) -> Self {
        Self { session, early: Mutex::default(), locks: KeyedLocks::default() }
    }

    fn read(&self, object: &str) -> Result<Option<(Claim, Version)>> {
        let bucket = &self.session.bucket;
        let Some((bytes, version)) = bucket.get(object, 1 << 20)? else { return Ok(None) };
        Ok(Some((decode(&bytes, &bucket.url(object))?, version)))
    }

    pub fn claim_of(&self, project: &Project, name: &str) -> Result<Option<Claim>> {
        Ok(self.read(&object_of(project, name))?.map(|(claim, _)| claim))
    }

    /// Claims the name for `key`, and returns the key that has it afterwards. `has_name` says whether a record still
    /// has the name, or gives nothing if there is no such record.
    pub fn claim(
        &self,
        (project, name): (&Project, &str),
        key: &Key,
        has_name: impl Fn(&Key) -> Result<Option<bool>>,
    ) -> Result<Key> {
        let Session { bucket, daemon, lease, .. } = &*self.session;
        let object = object_of(project, name);
        let _claiming = self.locks.lock(&object);
        let mut expected = None::<Version>;
        for _ in 0..ATTEMPTS {
            let claimed_ms = lease.store_ms();
            let claim =
                Claim { version: FEED_VERSION, record: key.to_string(), daemon: daemon.clone(), claimed_ms };
            match bucket.swap(&object, expected.as_deref(), encode(&claim).into()) {
                Ok(_) => return Ok(key.clone()),
                Err(Changed(_) | Missing(_)) => {}
                Err(error) => return Err(error.into()),
            }
            let found = self.read(&object)?;
            if let Some((claim, _)) = &found
                && let Some(holder) = claim.key()
                && (holder == *key || has_name(&holder)?.unwrap_or_else(|| self.is_pending(claim, &holder)))
            {
                return Ok(holder);
            }
            expected = found.map(|(_, version)| version);
        }
        Err(conflict!("the claim on the name {name} keeps changing"))
    }

    /// Whether a claim's record may yet come.
    fn is_pending(&self, claim: &Claim, holder: &Key) -> bool {
        let session = &self.session;
        if claim.daemon == session.daemon {
            return self.early.lock().contains_key(holder);
        }
        // Its daemon may have started since this one last looked.
        let is_alive = session.is_alive(&claim.daemon)
            || session.lease.renew().is_err()
            || session.is_alive(&claim.daemon);
        is_alive && session.lease.store_ms() < claim.claimed_ms + UNPUBLISHED_MS
    }

    pub fn note_early(&self, key: &Key, (project, name): (&Project, &str)) {
        self.early.lock().insert(key.clone(), (project.clone(), name.to_owned()));
    }

    pub fn early(&self, key: &Key) -> Option<(Project, String)> {
        self.early.lock().get(key).cloned()
    }

    pub fn forget_early(&self, key: &Key) {
        self.early.lock().remove(key);
    }

    /// For an early claim, which no other daemon replaces meanwhile. That of a removed record is stale, and so free.
    pub fn release(&self, (project, name): (&Project, &str), key: &Key) -> Result<()> {
        let object = object_of(project, name);
        let _claiming = self.locks.lock(&object);
        if self.read(&object)?.is_some_and(|(claim, _)| claim.key().as_ref() == Some(key)) {
            self.session.bucket.delete(&object)?;
        }
        Ok(())
    }
}
