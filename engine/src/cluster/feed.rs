//! The feed of changed records, so that a daemon learns what others wrote without listing all records.
//!
//! Each batch is named by the store's time, so no two writers contend. A reader lists from a little before its last
//! look, and a writer that took longer than that allows for writes its batch again.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use forkling_bucket::{Listed, Version};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::entry::{FEED_VERSION, decode, encode};
use super::{Entry, Known, REQUESTS, Session};
use crate::Result;
use crate::storage::Key;
use crate::util::{random_name, try_on_threads, uptime};

pub(super) const FOLDER: &str = "changes";
/// Has room for the longest write, and for the error in two daemons' estimates of the store's time.
pub(super) const OVERLAP: Duration = Duration::from_secs(10);
const LONGEST_WRITE: Duration = Duration::from_secs(4);
const MAX_RECORDS: usize = 256;
const MAX_BATCH: u64 = 1 << 30;

/// Each record is its key, its entity tag and its JSON.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Batch {
    version: u32,
    records: Vec<(String, Version, String)>,
    /// Its daemon had crashed, and so may have written records that are in no batch.
    pub after_crash: bool,
}

impl Batch {
    fn of<'a>(records: impl Iterator<Item = &'a (Key, Known)>) -> Self {
        let row =
            |(key, known): &(Key, Known)| (key.to_string(), known.version.clone(), encode(&*known.entry));
        Self { version: FEED_VERSION, records: records.map(row).collect(), after_crash: false }
    }

    /// One that cannot be read is logged, and left out.
    pub fn into_records(self) -> impl Iterator<Item = (Key, Known)> {
        self.records.into_iter().filter_map(|(key, version, json)| {
            let entry = Entry::decode(json.as_bytes(), &key).inspect_err(|error| tracing::warn!("{error}"));
            Some((Key::parse(&key)?, Known { version, entry: entry.ok()?.into() }))
        })
    }
}

pub(crate) struct Feed {
    session: Arc<Session>,
    /// Ends the names of this process's batches.
    writer: String,
    unannounced: Mutex<HashMap<Key, Known>>,
    announcing: Mutex<()>,
    /// The batches within the overlap that have been read.
    seen: Mutex<BTreeSet<String>>,
}

/// The start of the name of a batch from that time.
fn name_at(store_ms: u64) -> String {
    format!("{store_ms:014}")
}

impl Feed {
    pub(super) fn new(session: Arc<Session>) -> Self {
        let (unannounced, announcing, seen) = Default::default();
        Self { session, writer: random_name(), unannounced, announcing, seen }
    }

    pub(super) fn note_written(&self, key: &Key, known: &Known) {
        self.unannounced.lock().insert(key.clone(), known.clone());
    }

    fn waiting(&self) -> Vec<(Key, Known)> {
        self.unannounced.lock().iter().map(|(key, known)| (key.clone(), known.clone())).collect()
    }

    /// What this daemon has written, and the feed does not have yet.
    pub fn unannounced(&self) -> Batch {
        Batch::of(self.waiting().iter())
    }

    /// Returns once the feed has all that this daemon has written so far.
    pub fn announce(&self) -> Result<()> {
        let _announcing = self.announcing.lock();
        for records in self.waiting().chunks(MAX_RECORDS) {
            self.write(&Batch::of(records.iter()))?;
            let mut unannounced = self.unannounced.lock();
            for (key, known) in records {
                if unannounced.get(key).is_some_and(|latest| latest.version == known.version) {
                    unannounced.remove(key);
                }
            }
        }
        Ok(())
    }

    pub(super) fn announce_crash(&self) -> Result<()> {
        self.write(&Batch { after_crash: true, ..Batch::of([].iter()) })
    }

    fn write(&self, batch: &Batch) -> Result<()> {
        let Session { bucket, lease, .. } = &*self.session;
        for _ in 0..2 {
            let began = uptime();
            let name = format!("{}-{}-{}", name_at(lease.store_ms()), random_name(), self.writer);
            bucket.put(&format!("{FOLDER}/{name}"), encode(batch).into())?;
            if uptime() - began < LONGEST_WRITE {
                return Ok(());
            }
        }
        Err(failed!("the store is too slow to announce a change"))
    }

    /// Gives `take` the batches that others have written since `store_ms`, but none that it was given before.
    pub fn read_since(&self, store_ms: u64, take: impl FnOnce(Vec<Batch>) -> Result<()>) -> Result<()> {
        let bucket = &self.session.bucket;
        let from = name_at(store_ms.saturating_sub(OVERLAP.as_secs() * 1000));
        let mut seen = self.seen.lock();
        *seen = seen.split_off(&from);
        let mut new = bucket.list_after(FOLDER, &from)?;
        new.retain(|found| !found.name.ends_with(&self.writer) && !seen.contains(&found.name));
        let read = |found: &Listed| -> Result<Option<Batch>> {
            let key = format!("{FOLDER}/{}", found.name);
            let decoded = bucket.get(&key, MAX_BATCH)?.map(|(bytes, _)| decode(&bytes, &bucket.url(&key)));
            // The next sweep finds what it had.
            Ok(decoded.and_then(|batch| batch.inspect_err(|error| tracing::warn!("{error}")).ok()))
        };
        take(try_on_threads(REQUESTS, &new, read)?.into_iter().flatten().collect())?;
        seen.extend(new.into_iter().map(|found| found.name));
        Ok(())
    }
}
