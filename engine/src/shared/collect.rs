//! Frees what no daemon needs from the bucket, while all of them go on working.
//!
//! An object stays if it is younger than the grace time, or if a record, a recent release or a daemon's list of
//! holds leads to it. Those overlap in time: whoever drops a manifest from a record first writes a release, and
//! whoever had read that record lists the manifest among its holds long before the release runs out.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use forkling_bucket::Listed;
use forkling_snapshot::Object;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::entry::{self, MAX_ENTRY, VERSION, decode, encode};
use super::lease::uptime;
use super::objects::{Id, LAYERS, MANIFESTS, WORKING_SETS, layers_of};
use super::{Key, REQUESTS, Shared};
use crate::catalog::{Holding, Survives};
use crate::engine::Core;
use crate::fork::on_threads;
use crate::{Error, Result};

pub(super) const RELEASED: &str = "released";
const HOLDS: &str = "holds";
const COLLECTING: &str = "collecting";
/// In grace times: a week. A daemon that crashed may need its holds for what it had not uploaded.
const HOLDS_LAST: u32 = 168;
const MAX_HOLDS: u64 = 1 << 30;
const COLLECTOR_WAITS: usize = 240;
const COLLECTOR_WAIT: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
struct Holds {
    version: u32,
    objects: Vec<String>,
}

/// All that a collection needs of a record.
#[derive(Deserialize)]
struct Roots {
    manifests: BTreeMap<String, String>,
}

#[derive(Default)]
pub(super) struct Times {
    held_at: Mutex<Option<Duration>>,
    is_in_doubt: AtomicBool,
    /// Locked while the list is written.
    holding: Mutex<()>,
    /// Locked during a collection.
    collected_at: Mutex<Option<Duration>>,
}

impl Times {
    pub fn doubt_holds(&self) {
        self.is_in_doubt.store(true, Ordering::Relaxed);
    }

    fn held_within(&self, time: Duration) -> bool {
        !self.is_in_doubt.load(Ordering::Relaxed)
            && self.held_at.lock().is_some_and(|then| uptime() - then < time)
    }
}

fn each<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let failed = AtomicBool::new(false);
    let attempt = |item: &T| {
        (!failed.load(Ordering::Relaxed))
            .then(|| work(item).inspect_err(|_| failed.store(true, Ordering::Relaxed)))
    };
    on_threads(REQUESTS, items, attempt).into_iter().flatten().collect()
}

impl Shared {
    /// With each object's whole key as its name.
    fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let whole = |found: Listed| Listed { name: format!("{folder}/{}", found.name), ..found };
        Ok(self.bucket.list(folder)?.into_iter().map(whole).collect())
    }

    fn own(&self, folder: &str) -> String {
        format!("{folder}/{}", self.daemon)
    }

    /// One that began before this daemon's holds were written may not have seen them.
    fn await_collections(&self) -> Result<()> {
        for _ in 0..COLLECTOR_WAITS {
            let others = Vec::from_iter(
                self.bucket.list(COLLECTING)?.into_iter().filter(|mark| mark.name != self.daemon),
            );
            (!others.is_empty()).then(|| self.lease.renew()).transpose()?;
            if !others.iter().any(|mark| self.lease.is_alive(&mark.name)) {
                return Ok(());
            }
            sleep(COLLECTOR_WAIT);
        }
        Err(Error::conflict("another daemon is collecting in the bucket; try again when it is done"))
    }

    /// The objects to remove: first manifests, then all else.
    fn garbage(&self, now: SystemTime) -> Result<[Vec<Listed>; 2]> {
        let is_older = |found: &Listed, time: Duration| found.written_at + time < now;
        let (manifests, layers, sets) = (self.list(MANIFESTS)?, self.list(LAYERS)?, self.list(WORKING_SETS)?);
        let young = manifests.iter().chain(&layers).filter(|found| !is_older(found, self.grace));
        let (mut live, mut dead) =
            (HashSet::<String>::from_iter(young.map(|found| found.name.clone())), Vec::new());

        // In this order, in which a need passes from one to the next.
        let records = self.list(entry::FOLDER)?;
        let read = |found: &Listed| {
            let Some((bytes, _)) = self.bucket.get(&found.name, MAX_ENTRY)? else { return Ok(None) };
            decode::<Roots>(&bytes, &self.bucket.url(&found.name)).map(Some)
        };
        let roots = each(&records, read)?;
        for (found, roots) in records.into_iter().zip(roots) {
            let Some(Roots { manifests }) = roots else { continue };
            let key = Key::parse(&found.name[entry::FOLDER.len() + 1..]);
            if manifests.is_empty() && key.is_some_and(|key| !key.is_tag()) && is_older(&found, self.grace) {
                dead.push(found);
            }
            live.extend(manifests.into_values());
        }
        for found in self.list(RELEASED)? {
            match is_older(&found, self.grace) {
                true => dead.push(found),
                false => live.extend(found.name.splitn(3, '/').nth(2).map(str::to_owned)),
            }
        }
        for found in self.list(HOLDS)? {
            // A list that has run out is left in place, since its daemon may be writing it anew.
            if !is_older(&found, self.grace * HOLDS_LAST)
                && let Some((bytes, _)) = self.bucket.get(&found.name, MAX_HOLDS)?
            {
                live.extend(decode::<Holds>(&bytes, &self.bucket.url(&found.name))?.objects);
            }
        }

        let (kept, unneeded): (Vec<_>, _) =
            manifests.into_iter().partition(|found| live.contains(&found.name));
        let is_in_doubt = |found: &Listed| !live.contains(&found.name);
        // A manifest that is newer than the listing rests on what its daemon holds.
        if layers.iter().any(is_in_doubt) {
            let keys = |found: &Listed| {
                Ok(Vec::from_iter(
                    layers_of(&self.objects.manifest(&found.name)?.2).map(|(id, object)| id.key(object)),
                ))
            };
            live.extend(each(&kept, keys)?.into_iter().flatten());
        }
        let layer_of = |name: &str| name.split(['/', '.']).nth(1).map(str::to_owned);
        let live_layers: HashSet<_> = live.iter().filter_map(|name| layer_of(name)).collect();
        let is_orphan = |set: &Listed| {
            is_older(set, self.grace) && layer_of(&set.name).is_some_and(|id| !live_layers.contains(&id))
        };
        dead.extend(sets.into_iter().filter(is_orphan));
        dead.extend(layers.into_iter().filter(|found| !live.contains(&found.name)));
        Ok([unneeded, dead])
    }
}

impl Core {
    /// Sees to it that the objects which this daemon knows of exist, and will for some time.
    pub(super) fn hold(&self, shared: &Shared) -> Result<()> {
        self.hold_within(shared, shared.grace / 2)
    }

    fn hold_within(&self, shared: &Shared, time: Duration) -> Result<()> {
        let times = &shared.upkeep;
        if times.held_within(time) {
            return Ok(());
        }
        let _holding = times.holding.lock();
        if times.held_within(time) {
            return Ok(());
        }
        if times.is_in_doubt.swap(false, Ordering::Relaxed) {
            *times.held_at.lock() = None;
        }
        let (began, all) = (uptime(), shared.objects.all());
        let holds =
            Holds { version: VERSION, objects: all.iter().map(|(id, object)| id.key(*object)).collect() };
        shared.bucket.put(&shared.own(HOLDS), encode(&holds).into())?;
        if !times.held_within(shared.grace / 2) && !all.is_empty() {
            shared.await_collections()?;
            self.forget_lost(shared, all)?;
        }
        *times.held_at.lock() = Some(began);
        Ok(())
    }

    /// After a time without holds, some of these may have been collected.
    fn forget_lost(&self, shared: &Shared, all: Vec<(Id, Object)>) -> Result<()> {
        let present: HashSet<_> = [MANIFESTS, LAYERS]
            .into_iter()
            .map(|folder| shared.list(folder))
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .map(|found| found.name)
            .collect();
        let (left, lost): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|(id, object)| present.contains(&id.key(*object)));
        if lost.is_empty() {
            return Ok(());
        }
        // A manifest may know another upload of the same layer.
        let manifests = Vec::from_iter(left.into_iter().filter(|(id, _)| matches!(id, Id::Manifest(_))));
        let manifests = each(&manifests, |(id, object)| Ok(shared.objects.manifest(&id.key(*object))?.2))?;
        self.unlist(&lost)?;
        shared.objects.forget(&lost);
        self.rely_on(shared, manifests.iter().flat_map(layers_of))?;
        for Holding { holder, layers, .. } in self.catalog.holdings()? {
            if !layers.into_iter().all(|layer| self.store.has_layer(layer)) {
                self.drop_if_replaceable(&holder)?;
            }
        }
        Ok(())
    }

    fn unlist(&self, objects: &[(Id, Object)]) -> Result<()> {
        self.catalog.write(Survives::PowerCut, |change| {
            objects.iter().try_for_each(|(id, object)| change.remove_object(&id.key(*object)))
        })
    }

    pub(super) fn drop_holds(&self, shared: &Shared) -> Result<()> {
        *shared.upkeep.held_at.lock() = None;
        Ok(shared.bucket.delete(&shared.own(HOLDS))?)
    }

    /// The regular round.
    pub(super) fn tidy(&self, shared: &Shared) -> Result<()> {
        self.evict()?;
        if !shared.is_in_touch() {
            return Ok(());
        }
        // Not at once, so that a collection which has read the records just before a change still sees them.
        self.unlist(&shared.objects.take_unneeded(&self.catalog.needed(|| self.store.pins()), shared.grace))?;
        self.hold_within(shared, shared.grace / 8)?;
        self.pull_all()?;
        let last = shared.upkeep.collected_at.try_lock().map(|mut time| *time.get_or_insert_with(uptime));
        last.filter(|last| uptime() - *last > shared.grace)
            .map(|_| self.collect_in_bucket())
            .transpose()
            .map(drop)
    }

    /// Returns the bytes freed.
    pub(crate) fn collect_in_bucket(&self) -> Result<u64> {
        let Some(shared) = &self.shared else { return Ok(0) };
        let mut collected_at = shared.upkeep.collected_at.lock();
        let (term, began) = (self.admit()?, uptime());
        *collected_at = Some(began);
        shared.bucket.put(&shared.own(COLLECTING), Vec::new())?;
        let remove = |found: &Listed| {
            // Others wait for a collection only while its daemon's lease lasts.
            if shared.lease.term() != Some(term) {
                return Err(Error::failed(
                    "the collection stopped, because the store did not answer in time",
                ));
            }
            Ok(shared.bucket.delete(&found.name).map(|()| found.size)?)
        };
        let collect = || {
            let garbage = shared.garbage(shared.lease.renew()?)?;
            if uptime() - began > shared.grace / 2 {
                return Err(Error::failed("nothing was collected, because reading the bucket took too long"));
            }
            garbage.iter().map(|objects| Ok(each(objects, remove)?.into_iter().sum::<u64>())).sum()
        };
        let freed = collect();
        shared.bucket.delete(&shared.own(COLLECTING))?;
        freed
    }
}
