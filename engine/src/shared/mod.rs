//! A bucket that several daemons share. They never talk to one another; `docs/formats.md` has the rules.
//!
//! The local catalog stays the daemon's working copy. [`push`] writes its changes to the bucket, each on the
//! condition that nobody else wrote first, and [`pull`] takes in what others wrote.

mod collect;
mod entry;
mod lease;
mod membership;
mod objects;
mod pull;
mod push;
mod turns;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use entry::Key;
use entry::{Body, Entry};
use forkling_bucket::{Address, Bucket, Version};
use lease::Lease;
pub(crate) use membership::Membership;
use objects::Objects;
use parking_lot::Mutex;
use turns::Turns;

use crate::background::Chore;
use crate::catalog::Catalog;
use crate::engine::Core;
use crate::{CheckpointInfo, Engine, Error, Home, Result, SandboxInfo, State};

/// Requests that one job has under way at a time.
const REQUESTS: usize = 16;
/// Lets a guest that has just started answer first.
const PUBLISH_DELAY: Duration = Duration::from_millis(20);
const LONGEST_UPKEEP_DELAY: Duration = Duration::from_secs(60);

pub(crate) struct Shared {
    bucket: Arc<Bucket>,
    /// This home's name in the bucket.
    daemon: String,
    /// Tells this process's writes from all others.
    writer: String,
    grace: Duration,
    cache_limit: u64,
    lease: Lease,
    pub objects: Arc<Objects>,
    /// Each record as this daemon last read or wrote it.
    known: Mutex<HashMap<Key, Known>>,
    /// What may differ from its record, with a count of its changes.
    changed: Mutex<HashMap<Key, u64>>,
    /// A record's turn comes after the `naming` lock and after its sandbox's turn.
    turns: Turns<Key>,
    upkeep: collect::Times,
    beat: Chore,
    catch_up: Chore,
    publish: Chore,
    tidy: Chore,
}

#[derive(Clone)]
struct Known {
    version: Version,
    entry: Arc<Entry>,
}

fn random_name() -> String {
    hex::encode(crate::guest::random_bytes::<8>())
}

impl Shared {
    pub fn open(home: &Home, address: Address, cache_limit: u64, catalog: &Catalog) -> Result<Self> {
        let bucket = Arc::new(Bucket::new(address)?);
        let (daemon, terms) = Membership::join(home, &bucket)?;
        let lease = Lease::new(bucket.clone(), daemon.clone(), terms.lease());
        lease.renew()?;
        let mut known = HashMap::new();
        for (key, version, json) in catalog.records()? {
            let entry = Entry::decode(json.as_bytes(), &key)?.into();
            known.extend(Key::parse(&key).map(|key| (key, Known { version, entry })));
        }
        let changed = catalog.keys()?.into_iter().chain(known.keys().cloned()).map(|key| (key, 0));
        Ok(Self {
            objects: Objects::new(bucket.clone(), catalog.objects()?).into(),
            changed: Mutex::new(changed.collect()),
            known: known.into(),
            writer: random_name(),
            grace: terms.grace(),
            turns: Turns::default(),
            upkeep: collect::Times::default(),
            beat: Chore::default(),
            catch_up: Chore::default(),
            publish: Chore::default(),
            tidy: Chore::default(),
            bucket,
            daemon,
            cache_limit,
            lease,
        })
    }

    fn known(&self, key: &Key) -> Option<Known> {
        self.known.lock().get(key).cloned()
    }

    pub fn note_changes(&self, keys: impl IntoIterator<Item = Key>) {
        let mut changed = self.changed.lock();
        keys.into_iter().for_each(|key| *changed.entry(key).or_default() += 1);
        (!changed.is_empty()).then(|| self.publish.request());
    }

    /// The daemon that the record says runs the sandbox, unless that is this one.
    fn other_owner(&self, entry: &Entry) -> Option<String> {
        entry.owner.clone().filter(|owner| *owner != self.daemon)
    }

    /// The other daemon that runs the sandbox, as far as this one knows.
    pub fn running_on(&self, id: &str) -> Option<String> {
        let owner = self.other_owner(&self.known(&Key::Sandbox(id.to_owned()))?.entry);
        owner.filter(|owner| self.lease.is_alive(owner))
    }

    /// Whether the bucket answered when it was last asked.
    pub fn is_in_touch(&self) -> bool {
        self.lease.trouble().is_none()
    }

    pub fn stop_chores(&self) {
        [&self.tidy, &self.publish, &self.catch_up, &self.beat].into_iter().for_each(Chore::stop);
    }
}

impl Core {
    pub(crate) fn start_sharing(self: &Arc<Self>) -> Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        let notified = Arc::downgrade(shared);
        self.catalog
            .on_change(move |keys| _ = notified.upgrade().inspect(|shared| shared.note_changes(keys)));
        let start = |chore: fn(&Shared) -> &Chore, name, delay, job: fn(&Arc<Core>, &Arc<Shared>)| {
            let (core, own) = (self.clone(), shared.clone());
            chore(shared).request();
            chore(shared).start(name, delay, move || job(&core, &own))
        };
        start(
            |shared| &shared.beat,
            "lease",
            shared.lease.length / 10,
            |_, shared| {
                shared.renew_in_background();
                shared.beat.request();
            },
        )?;
        let (core, own) = (self.clone(), shared.clone());
        shared.catch_up.start("catch-up", Duration::ZERO, move || core.catch_up_after_lapse(&own))?;
        start(
            |shared| &shared.publish,
            "publisher",
            PUBLISH_DELAY,
            |core, _| {
                core.publish(|_| true)
                    .unwrap_or_else(|error| tracing::warn!("an upload will be tried again: {error}"));
            },
        )?;
        start(
            |shared| &shared.tidy,
            "bucket upkeep",
            LONGEST_UPKEEP_DELAY.min(shared.grace / 8),
            |core, shared| {
                core.tidy(shared)
                    .unwrap_or_else(|error| tracing::warn!("cannot look after the bucket: {error}"));
                shared.tidy.request();
            },
        )
    }

    /// Keeps the store's folder to its limit.
    pub(crate) fn evict(&self) -> Result<()> {
        Ok(self.shared.as_ref().map_or(Ok(()), |shared| self.store.evict(shared.cache_limit))?)
    }

    /// Adds what the bucket knows.
    pub(crate) fn placed(&self, mut info: SandboxInfo) -> SandboxInfo {
        let Some(shared) = &self.shared else { return info };
        let known = shared.known(&Key::Sandbox(info.id.to_string()));
        info.in_bucket = known.is_some_and(|Known { entry, .. }| match &entry.body {
            Body::Sandbox(record) => record.checkpoint.id.to_string() == info.checkpoint.id,
            _ => false,
        });
        if let Some(owner) = shared.running_on(info.id.as_str()) {
            (info.state, info.reason, info.daemon) = (State::Running, None, Some(owner));
        }
        info
    }

    pub(crate) fn placed_checkpoint(&self, info: CheckpointInfo) -> CheckpointInfo {
        let known = || self.shared.as_ref()?.known(&Key::Checkpoint(info.id.parse().ok()?));
        CheckpointInfo { in_bucket: known().is_some(), ..info }
    }
}

impl Engine {
    /// With a store, takes in what other daemons have written, for the listings. That also happens every minute.
    /// If the store fails, they show what was last known.
    pub fn refresh(&self) {
        if self.0.shared.as_ref().is_some_and(|shared| shared.is_in_touch()) {
            self.0
                .pull_all()
                .unwrap_or_else(|error| tracing::warn!("the listing may be out of date: {error}"));
        }
    }

    /// The same for one sandbox or checkpoint, before [`Self::sandbox`] or [`Self::kept_checkpoint`]. All other
    /// calls do this by themselves.
    pub fn refresh_one(&self, reference: &str) -> Result<()> {
        self.0.catch_up_on(reference)
    }

    /// Succeeds if the engine could start a sandbox now: it is not shutting down, and its store answers.
    pub fn check_ready(&self) -> Result<()> {
        self.0.check_open()?;
        self.0.shared.as_ref().and_then(|shared| shared.lease.trouble()).map_or(Ok(()), Err)
    }

    /// The bytes that this engine has read from its store and written to it.
    pub fn store_traffic(&self) -> [u64; 2] {
        self.0.shared.as_ref().map_or([0; 2], |shared| shared.bucket.traffic())
    }
}

impl From<forkling_bucket::Error> for Error {
    fn from(error: forkling_bucket::Error) -> Self {
        match error {
            forkling_bucket::Error::Invalid(_) => Self::invalid(error),
            forkling_bucket::Error::Changed(_) => Self::conflict(error),
            _ => Self::failed(error),
        }
    }
}
