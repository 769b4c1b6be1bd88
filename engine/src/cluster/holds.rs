//! The list of objects that this daemon relies on, which keeps other daemons from collecting them.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::Duration;

use forkling_snapshot::Object;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::entry::{VERSION, encode};
use super::objects::{Id, LAYERS, MANIFESTS, layers_of};
use super::uploads::Uploads;
use super::{REQUESTS, Session};
use crate::Result;
use crate::storage::{Holding, Survives};
use crate::util::{try_on_threads, uptime};

pub(super) const HOLDS: &str = "holds";
/// Each daemon that is collecting has a mark here.
pub(super) const COLLECTING: &str = "collecting";
/// Up to so many objects are asked for one by one, since the bucket may have far more than this daemon knows of.
const MOST_ASKED_FOR: usize = 4096;
const COLLECTOR_WAITS: usize = 240;
const COLLECTOR_WAIT: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
pub(super) struct HoldList {
    version: u32,
    pub objects: Vec<String>,
}

pub(crate) struct Holds {
    session: Arc<Session>,
    uploads: Arc<Uploads>,
    written_at: Mutex<Option<Duration>>,
    /// Locked while the list is written.
    writing: Mutex<()>,
}

impl Holds {
    pub(super) fn new(session: Arc<Session>, uploads: Arc<Uploads>) -> Self {
        Self { session, uploads, written_at: Mutex::default(), writing: Mutex::default() }
    }

    /// Sees to it that the objects which this daemon knows of exist, and will for some time.
    pub fn ensure(&self) -> Result<()> {
        self.write_unless_within(self.session.grace / 2)
    }

    /// The regular round: drops what has long been unneeded, and writes the list well before it runs out.
    pub fn renew(&self) -> Result<()> {
        let Session { objects, storage, grace, .. } = &*self.session;
        // Not at once, so that a collection which has read the records just before a change still sees them.
        self.unlist(&objects.take_unneeded(&storage.needed(), *grace))?;
        self.write_unless_within(*grace / 8)
    }

    pub fn release(&self) -> Result<()> {
        *self.written_at.lock() = None;
        Ok(self.session.bucket.delete(&self.session.own_key(HOLDS))?)
    }

    fn was_written_within(&self, time: Duration) -> bool {
        !self.uploads.was_slow.load(Ordering::Relaxed)
            && self.written_at.lock().is_some_and(|then| uptime() - then < time)
    }

    fn write_unless_within(&self, time: Duration) -> Result<()> {
        if self.was_written_within(time) {
            return Ok(());
        }
        let _writing = self.writing.lock();
        if self.was_written_within(time) {
            return Ok(());
        }
        if self.uploads.was_slow.swap(false, Ordering::Relaxed) {
            *self.written_at.lock() = None;
        }
        let began = uptime();
        let all = self.session.objects.all();
        let list =
            HoldList { version: VERSION, objects: all.iter().map(|(id, object)| id.key(*object)).collect() };
        self.session.bucket.put_transient(&self.session.own_key(HOLDS), encode(&list).into())?;
        if !self.was_written_within(self.session.grace / 2) && !all.is_empty() {
            self.await_collections()?;
            self.forget_lost(all)?;
        }
        *self.written_at.lock() = Some(began);
        Ok(())
    }

    /// One that began before this daemon's list was written may not have seen it.
    fn await_collections(&self) -> Result<()> {
        let Session { bucket, daemon, lease, .. } = &*self.session;
        for _ in 0..COLLECTOR_WAITS {
            let mut others = bucket.list(COLLECTING)?;
            others.retain(|mark| mark.name != *daemon);
            if !others.is_empty() {
                lease.renew()?;
            }
            if !others.iter().any(|mark| lease.is_alive(&mark.name)) {
                return Ok(());
            }
            sleep(COLLECTOR_WAIT);
        }
        Err(conflict!("another daemon is collecting in the bucket; try again when it is done"))
    }

    /// After a time without holds, some of these may have been collected.
    fn forget_lost(&self, all: Vec<(Id, Object)>) -> Result<()> {
        let Session { bucket, objects, storage, .. } = &*self.session;
        let keys = Vec::from_iter(all.iter().map(|(id, object)| id.key(*object)));
        let mut present = HashSet::new();
        if all.len() > MOST_ASKED_FOR {
            for folder in [MANIFESTS, LAYERS] {
                present.extend(self.session.list(folder)?.into_iter().map(|found| found.name));
            }
        } else {
            let if_present = |key: &String| match bucket.get_range(key, 0..1) {
                Err(forkling_bucket::Error::Missing(_)) => Ok(None),
                read => read.map(|_| Some(key.clone())),
            };
            present.extend(try_on_threads(2 * REQUESTS, &keys, if_present)?.into_iter().flatten());
        }
        let (mut left, lost): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|(id, object)| present.contains(&id.key(*object)));
        if lost.is_empty() {
            return Ok(());
        }
        // A manifest may know another upload of the same layer.
        left.retain(|(id, _)| matches!(id, Id::Manifest(_)));
        let manifests = try_on_threads(REQUESTS, &left, |(id, object)| objects.manifest(&id.key(*object)))?;
        self.unlist(&lost)?;
        objects.forget(&lost);
        self.uploads.rely_on(manifests.iter().flat_map(|(_, _, manifest)| layers_of(manifest)))?;
        for Holding { holder, project, layers, .. } in storage.catalog.holdings()? {
            if !layers.into_iter().all(|layer| storage.store.has_layer(layer)) {
                storage.drop_if_replaceable(&project, &holder)?;
            }
        }
        Ok(())
    }

    fn unlist(&self, objects: &[(Id, Object)]) -> Result<()> {
        self.session.storage.catalog.write(Survives::PowerCut, |change| {
            objects.iter().try_for_each(|(id, object)| change.remove_object(&id.key(*object)))
        })
    }
}
