//! A fleet's events. Each daemon logs into an outbox, and appends that to its project's log in the bucket.
//!
//! A batch is named by the sequence of its first event, and written only if there is none of that name. So all daemons
//! see one order, without gaps. The catalog has a copy of the log, as far as this daemon has been asked for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use forkling_bucket::Error::Changed;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::epochs::Epochs;
use crate::cluster::{REQUESTS, Session};
use crate::storage::{Catalog, KEPT_EVENTS, Stream, Survives};
use crate::util::{KeyedLocks, jitter, try_on_threads, unix_ms, uptime};
use crate::{EventInfo, Project, Result};

const FOLDER: &str = "events";
/// The kind of the catalog's document that names the batch which a stream's outbox may have gone into.
const SHIPPING: &str = "shipping";
const FORMAT: u32 = 1;
const MAX_EVENTS: usize = 1000;
const MAX_BATCH: u64 = 256 << 20;
const ATTEMPTS: usize = 64;
const PRUNE_EVERY: u64 = 4096;
/// The batch at an older end may have been pruned since, and could then be written again.
const END_LASTS: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Batch {
    version: u32,
    events: Vec<EventInfo>,
}

pub(crate) struct EventLog {
    session: Arc<Session>,
    catalog: Arc<Catalog>,
    epochs: Arc<Epochs>,
    /// By folder: the sequence of its next event, and when that was learnt.
    ends: Mutex<HashMap<String, (u64, Duration)>>,
    shipping: KeyedLocks<Stream>,
    copying: KeyedLocks<Stream>,
    /// When the last copy of each began, so that those who waited for it need no other.
    copied: Mutex<HashMap<Stream, Duration>>,
}

fn name_of(sequence: u64) -> String {
    format!("{sequence:016}")
}

impl EventLog {
    pub(super) fn new(session: Arc<Session>, catalog: Arc<Catalog>, epochs: Arc<Epochs>) -> Self {
        let (ends, shipping, copying, copied) = Default::default();
        Self { session, catalog, epochs, ends, shipping, copying, copied }
    }

    fn folder(&self, Stream { project, is_of_network }: &Stream) -> String {
        format!("{}/{}", self.epochs.folder(FOLDER, project), if *is_of_network { "network" } else { "main" })
    }

    /// The events of the batch that starts at `first`, if there is one.
    fn read(&self, folder: &str, first: u64) -> Result<Vec<EventInfo>> {
        let (bucket, key) = (&self.session.bucket, format!("{folder}/{}", name_of(first)));
        let Some((bytes, _)) = bucket.get(&key, MAX_BATCH)? else { return Ok(Vec::new()) };
        let batch = serde_json::from_slice(&bytes).ok().filter(|batch: &Batch| batch.version == FORMAT);
        Ok(batch.ok_or_else(|| failed!("{} is damaged, or of a newer format", bucket.url(&key)))?.events)
    }

    /// Where the batches start that come after the event `sequence`, in order.
    fn batches_after(&self, folder: &str, sequence: u64) -> Result<Vec<u64>> {
        let bucket = &self.session.bucket;
        let listed =
            if sequence == 0 { bucket.list(folder) } else { bucket.list_after(folder, &name_of(sequence)) };
        let mut starts = Vec::from_iter(listed?.into_iter().filter_map(|found| found.name.parse().ok()));
        starts.sort_unstable();
        Ok(starts)
    }

    /// Brings the catalog's copy up to date.
    pub fn copy(&self, stream: &Stream) -> Result<()> {
        let asked = uptime();
        let _copying = self.copying.lock(stream);
        let began = uptime();
        if self.copied.lock().get(stream).is_some_and(|then| *then > asked) {
            return Ok(());
        }
        let folder = self.folder(stream);
        for starts in self.batches_after(&folder, self.catalog.last_event(stream)?)?.chunks(256) {
            let batches = try_on_threads(2 * REQUESTS, starts, |first| self.read(&folder, *first))?;
            self.catalog.write(Survives::Crash, |change| {
                batches.iter().flatten().try_for_each(|event| change.copy_event(event))
            })?;
        }
        self.copied.lock().insert(stream.clone(), began);
        Ok(())
    }

    /// Appends all that waits, of one project or of all.
    pub fn ship(&self, project: Option<&Project>) -> Result<()> {
        let mut streams = self.catalog.outboxes()?;
        streams.retain(|stream| project.is_none_or(|project| stream.project == *project));
        try_on_threads(REQUESTS, &streams, |stream| self.ship_one(stream)).map(drop)
    }

    fn ship_one(&self, stream: &Stream) -> Result<()> {
        let _shipping = self.shipping.lock(stream);
        let (folder, catalog) = (self.folder(stream), &self.catalog);
        let note = |first: Option<u64>, shipped: &[EventInfo]| {
            catalog.write(Survives::Crash, |change| {
                change.remove_from_outbox(stream, shipped)?;
                change.put_document(SHIPPING, &folder, first.map(|first| first.to_string()).as_deref())
            })
        };
        let mut lost_races = 0;
        while lost_races < ATTEMPTS {
            // The last write may have been made, though its daemon never heard so.
            if let Some(first) = catalog.document(SHIPPING, &folder)?.and_then(|first| first.parse().ok()) {
                note(None, &self.read(&folder, first)?)?;
            }
            let mut events = catalog.outbox(stream, MAX_EVENTS)?;
            if events.is_empty() {
                return Ok(());
            }
            let first = self.end_of(stream, &folder, lost_races > 0)?;
            events.iter_mut().zip(first..).for_each(|(event, sequence)| event.sequence = sequence);
            let (end, batch) = (first + events.len() as u64, Batch { version: FORMAT, events });
            note(Some(first), &[])?;
            let json = serde_json::to_vec(&batch).expect("plain data always encodes");
            match self.session.bucket.swap(&format!("{folder}/{}", name_of(first)), None, json) {
                Ok(_) => {
                    self.ends.lock().insert(folder.clone(), (end, uptime()));
                    note(None, &batch.events)?;
                    if end > KEPT_EVENTS && first / PRUNE_EVERY != end / PRUNE_EVERY {
                        self.prune(&folder, end - KEPT_EVENTS)?;
                    }
                    if batch.events.len() < MAX_EVENTS {
                        return Ok(());
                    }
                }
                Err(Changed(_)) => {
                    sleep(jitter(self.session.batch_delay() / 4 * u32::from(lost_races > 0)));
                    lost_races += 1;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Err(conflict!("other daemons keep appending to the events of {}", stream.project))
    }

    /// The sequence of the next event, as far as is known. With `look`, it asks the bucket in any case.
    fn end_of(&self, stream: &Stream, folder: &str, look: bool) -> Result<u64> {
        let known = self.ends.lock().get(folder).copied();
        if let Some((end, _)) = known.filter(|(_, then)| !look && uptime() - *then < END_LASTS) {
            return Ok(end);
        }
        let last = self.catalog.last_event(stream)?.max(known.map_or(0, |(end, _)| end - 1));
        let end = match self.batches_after(folder, last)?.pop() {
            Some(first) => first + self.read(folder, first)?.len() as u64,
            None => last + 1,
        };
        self.ends.lock().insert(folder.to_owned(), (end, uptime()));
        Ok(end)
    }

    /// Deletes batches that end before `sequence`.
    fn prune(&self, folder: &str, sequence: u64) -> Result<()> {
        let Session { bucket, lease, grace, .. } = &*self.session;
        let mut old = bucket.list(folder)?;
        old.retain(|found| found.name.parse().is_ok_and(|first: u64| first + (MAX_EVENTS as u64) < sequence));
        old.retain(|found| unix_ms(found.written_at + *grace) < lease.store_ms());
        Ok(try_on_threads(REQUESTS, &old, |found| bucket.delete(&format!("{folder}/{}", found.name)))
            .map(drop)?)
    }

    pub(super) fn remove_project(&self, project: &Project) -> Result<()> {
        self.session.delete_all(&format!("{FOLDER}/{project}"))
    }
}
