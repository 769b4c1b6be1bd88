//! Learns what other daemons have written: from the feed, and seldom from a sweep of all records.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use super::pull::Puller;
use crate::Result;
use crate::cluster::{Batch, Cluster, Entry, Known, REQUESTS};
use crate::storage::{Key, Survives};
use crate::util::{on_threads, uptime};

/// The kind of the catalog's document with the two times of [`Follower`].
const CURSOR: &str = "feed";
const SAVE_EVERY_MS: u64 = 60_000;
const SWEEP_CHUNK: usize = 1024;

/// Its times are the store's, in milliseconds.
pub(super) struct Follower {
    pub puller: Puller,
    /// Locked while the feed is read.
    reading: Mutex<Reading>,
    /// When the last whole sweep began. A crash that may have left writes out of the feed sets it to 0.
    swept_ms: AtomicU64,
    sweeping: Mutex<()>,
    hearing: Mutex<()>,
}

struct Reading {
    /// All that was announced before has been heard of.
    up_to_ms: u64,
    /// And pulled, where the catalog had it.
    pulled_ms: u64,
    saved_ms: u64,
    /// When the last read began, by this machine's uptime.
    began: Duration,
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

impl Follower {
    pub fn new(puller: Puller) -> Result<Self> {
        let saved = puller.sandboxes.storage.catalog.document(CURSOR, "")?;
        let [up_to_ms, swept_ms] = saved.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or([0; 2]);
        let swept_ms = if puller.cluster.session.follows_crash { 0 } else { swept_ms };
        let reading =
            Reading { up_to_ms, pulled_ms: up_to_ms, saved_ms: up_to_ms, began: Duration::ZERO }.into();
        Ok(Self {
            puller,
            reading,
            swept_ms: swept_ms.into(),
            sweeping: Mutex::default(),
            hearing: Mutex::default(),
        })
    }

    /// Returns once all that was announced before the call has been heard of, and pulled if the catalog has it.
    pub fn follow(&self) -> Result<()> {
        let Cluster { session, records, .. } = &*self.puller.cluster;
        let asked = uptime();
        let mut reading = self.reading.lock();
        if reading.began <= asked {
            // The home is new, or the feed may have been collected since.
            if session.lease.store_ms().saturating_sub(reading.up_to_ms) > millis(session.grace / 2) {
                reading.up_to_ms = self.sweep()?;
            }
            let (began, now_ms) = (uptime(), session.lease.store_ms());
            records.feed.read_since(reading.up_to_ms, |batches| self.hear_batches(batches))?;
            (reading.began, reading.up_to_ms) = (began, now_ms);
        }
        self.puller.pull_stale()?;
        self.puller.places.settle();
        reading.pulled_ms = reading.up_to_ms;
        let is_due = reading.pulled_ms.saturating_sub(reading.saved_ms) > SAVE_EVERY_MS;
        drop(reading);
        if is_due { self.save_place() } else { Ok(()) }
    }

    /// So that the home's next daemon goes on from here.
    pub fn save_place(&self) -> Result<()> {
        let mut reading = self.reading.lock();
        let json = format!("[{}, {}]", reading.pulled_ms, self.swept_ms.load(SeqCst));
        let catalog = &self.puller.sandboxes.storage.catalog;
        catalog.write(Survives::Crash, |change| change.put_document(CURSOR, "", Some(&json)))?;
        reading.saved_ms = reading.pulled_ms;
        Ok(())
    }

    pub fn hear_batches(&self, batches: Vec<Batch>) -> Result<()> {
        if batches.iter().any(|batch| batch.after_crash) {
            self.swept_ms.store(0, SeqCst);
        }
        self.hear(batches.into_iter().flat_map(Batch::into_records).collect())
    }

    fn hear(&self, found: Vec<(Key, Known)>) -> Result<()> {
        let records = &self.puller.cluster.records;
        let hearing = self.hearing.lock();
        let heard = records.hear(found);
        // A power cut can take back a sandbox's row after its record was written.
        let own = Some(&self.puller.cluster.session.daemon);
        records.note_stale(
            heard.iter().filter(|(_, known)| known.entry.owner.as_ref() == own).map(|(key, _)| key.clone()),
        );
        for (key, known) in &heard {
            key.id().iter().for_each(|id| self.puller.places.follow(id, Some(&known.entry)));
        }
        drop(hearing);
        if heard.is_empty() { Ok(()) } else { records.save_heard(heard.iter().map(|(key, _)| key)) }
    }

    /// Reads one record, and leaves the catalog as it is. Gives nothing for one that is removed.
    pub fn look(&self, key: &Key) -> Result<Option<Arc<Entry>>> {
        let Some(found) = self.puller.cluster.records.read(key)? else { return Ok(None) };
        let entry = found.entry.clone();
        self.hear(vec![(key.clone(), found)])?;
        Ok(Some(entry).filter(|entry| !entry.body.is_removed()))
    }

    /// A sweep is due once in each grace time, and after a daemon has died.
    pub fn is_sweep_due(&self) -> bool {
        let session = &self.puller.cluster.session;
        let swept_ms = self.swept_ms.load(SeqCst);
        let is_old = session.lease.store_ms().saturating_sub(swept_ms) > millis(session.grace);
        is_old || session.lease.latest_death_ms() > Some(swept_ms)
    }

    pub fn sweep_if_due(&self) -> Result<()> {
        if self.is_sweep_due() {
            self.sweep()?;
            self.follow()?;
        }
        Ok(())
    }

    /// Compares all records with the known ones. Returns the time at which it began.
    fn sweep(&self) -> Result<u64> {
        let Cluster { session, records, .. } = &*self.puller.cluster;
        let _sweeping = self.sweeping.lock();
        let began_ms = session.lease.store_ms();
        let known = records.all(|key, known| Some((key.clone(), known.version.clone())));
        let mut listed = records.list()?;
        let mut gone = Vec::new();
        for (key, version) in known {
            match listed.get(&key) {
                Some(found) if *found == version => _ = listed.remove(&key),
                Some(_) => {}
                None => gone.push((key, version)),
            }
        }
        records
            .note_stale(gone.iter().map(|(key, _)| key.clone()).filter(|key| records.known(key).is_some()));
        let forgotten = records.forget_heard(gone);
        forgotten.iter().filter_map(Key::id).for_each(|id| self.puller.places.follow(&id, None));
        records.save_heard(forgotten.iter())?;

        let read = |key: &Key| {
            let found = session.lease.is_in_touch().then(|| records.read(key))?;
            // It is reported, and tried again, as one that is to be pulled.
            let found = found.inspect_err(|_| records.note_stale([key.clone()]));
            Some((key.clone(), found.ok()??))
        };
        for keys in Vec::from_iter(listed.into_keys()).chunks(SWEEP_CHUNK) {
            self.puller.sandboxes.gate.check_open()?;
            let found = Vec::from_iter(on_threads(2 * REQUESTS, keys, read).into_iter().flatten());
            self.hear(found)?;
        }
        self.puller.sandboxes.ownership.check_in_touch()?;
        self.swept_ms.store(began_ms, SeqCst);
        Ok(began_ms)
    }
}
