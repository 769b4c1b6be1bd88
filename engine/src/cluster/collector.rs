//! Frees what no daemon needs from the bucket, while all of them go on working.
//!
//! An object stays if it is younger than the grace time, or if a record, a recent release or a daemon's list of
//! holds leads to it. Those overlap in time: whoever drops a manifest from a record first writes a release, and
//! whoever had read that record lists the manifest among its holds long before the release runs out.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use forkling_bucket::Listed;
use serde::Deserialize;

use super::entry::{self, MAX_ENTRY, Manifests, decode};
use super::holds::{COLLECTING, HOLDS, HoldList};
use super::objects::{LAYERS, MANIFESTS, WORKING_SETS, layers_of};
use super::records::RELEASED;
use super::{Cluster, REQUESTS, Session, feed, lease, names};
use crate::storage::Key;
use crate::util::{try_on_threads, uptime};
use crate::{Project, Result};

/// In grace times: a week. A daemon that crashed may need its holds for what it had not uploaded.
const HOLDS_LAST: u32 = 168;
const MAX_HOLDS: u64 = 1 << 30;

/// All that a collection needs of a record.
#[derive(Deserialize)]
struct Roots {
    manifests: Manifests,
    body: serde_json::Value,
}

impl Roots {
    /// The key of the claim on its name, if it has one.
    fn claim(&self) -> Option<String> {
        let about = self.body.get("sandbox").or(self.body.get("checkpoint"))?;
        let project = about["project"].as_str().map_or(Ok(Project::default()), str::parse).ok()?;
        Some(names::object_of(&project, about["name"].as_str()?))
    }
}

impl Cluster {
    /// Whether the grace time has passed since the last collection, or since this was first asked, and the job falls
    /// to this daemon.
    pub fn is_collection_due(&self) -> bool {
        let Some(mut last) = self.collected_at.try_lock() else { return false };
        let last = *last.get_or_insert_with(uptime);
        uptime() - last > self.session.grace && self.session.lease.is_first_for("collection")
    }

    /// Frees what no daemon needs, for as long as the lease's present term lasts. Returns the bytes freed.
    pub fn collect(&self) -> Result<u64> {
        let term = self.admit()?;
        let mut collected_at = self.collected_at.lock();
        *collected_at = Some(uptime());
        let mark = self.session.own_key(COLLECTING);
        self.session.bucket.put(&mark, Vec::new())?;
        let freed = self.remove_garbage(term);
        self.session.bucket.delete(&mark)?;
        freed
    }

    fn remove_garbage(&self, term: u64) -> Result<u64> {
        let Session { bucket, lease, grace, .. } = &*self.session;
        let began = uptime();
        let garbage = self.garbage(lease.renew()?)?;
        let was_quick = uptime() - began <= *grace / 2;
        ensure!(was_quick, failed!("nothing was collected, because reading the bucket took too long"));
        let remove = |found: &Listed| {
            // Others wait for a collection only while its daemon's lease lasts.
            let has_lease = lease.term() == Some(term);
            ensure!(has_lease, failed!("the collection stopped, because the store did not answer in time"));
            // The name may have been given out again since the listing.
            let is_claimed = |(_, version): (_, _)| version != found.version;
            if found.name.starts_with(names::FOLDER)
                && bucket.get(&found.name, MAX_ENTRY)?.is_some_and(is_claimed)
            {
                return Ok(0);
            }
            bucket.delete(&found.name)?;
            Ok(found.size)
        };
        let mut freed = 0;
        for objects in &garbage {
            freed += try_on_threads(REQUESTS, objects, remove)?.into_iter().sum::<u64>();
        }
        Ok(freed)
    }

    /// The objects to remove: first manifests, then all else.
    fn garbage(&self, now: SystemTime) -> Result<[Vec<Listed>; 2]> {
        let Session { bucket, objects, grace, .. } = &*self.session;
        let is_older = move |found: &Listed, time: Duration| found.written_at + time < now;
        let manifests = self.session.list(MANIFESTS)?;
        let layers = self.session.list(LAYERS)?;
        let sets = self.session.list(WORKING_SETS)?;
        let young = manifests.iter().chain(&layers).filter(|found| !is_older(found, *grace));
        let mut live: HashSet<String> = young.map(|found| found.name.clone()).collect();
        let mut dead = Vec::new();

        // In this order, in which a need passes from one to the next.
        let records = self.session.list(entry::FOLDER)?;
        let read = |found: &Listed| {
            let Some((bytes, _)) = bucket.get(&found.name, MAX_ENTRY)? else { return Ok(None) };
            decode::<Roots>(&bytes, &bucket.url(&found.name)).map(Some)
        };
        let roots = try_on_threads(REQUESTS, &records, read)?;
        for (found, roots) in records.into_iter().zip(roots) {
            let Some(roots) = roots else { continue };
            live.extend(roots.claim());
            let manifests = roots.manifests;
            let key = Key::parse(&found.name[entry::FOLDER.len() + 1..]);
            if manifests.is_empty() && key.is_some_and(|key| !key.is_tag()) && is_older(&found, *grace) {
                dead.push(found);
            }
            live.extend(manifests.into_values());
        }
        for found in self.session.list(RELEASED)? {
            if is_older(&found, *grace) {
                dead.push(found);
            } else {
                live.extend(found.name.splitn(3, '/').nth(2).map(str::to_owned));
            }
        }
        let old = |folder, age| {
            self.session.list(folder).map(|all| all.into_iter().filter(move |it| is_older(it, age)))
        };
        dead.extend(old(feed::FOLDER, *grace + feed::OVERLAP)?);
        dead.extend(old(names::FOLDER, *grace)?.filter(|claim| !live.contains(&claim.name)));
        dead.extend(old(lease::FOLDER, *grace * HOLDS_LAST)?);
        for found in self.session.list(HOLDS)? {
            // A list that has run out is left in place, since its daemon may be writing it anew.
            if !is_older(&found, *grace * HOLDS_LAST)
                && let Some((bytes, _)) = bucket.get(&found.name, MAX_HOLDS)?
            {
                live.extend(decode::<HoldList>(&bytes, &bucket.url(&found.name))?.objects);
            }
        }

        let (kept, unneeded): (Vec<_>, _) =
            manifests.into_iter().partition(|found| live.contains(&found.name));
        let is_in_doubt = |found: &Listed| !live.contains(&found.name);
        // A manifest that is newer than the listing rests on what its daemon holds.
        if layers.iter().any(is_in_doubt) {
            let keys = |found: &Listed| -> Result<_> {
                let (_, _, manifest) = objects.manifest(&found.name)?;
                Ok(Vec::from_iter(layers_of(&manifest).map(|(id, object)| id.key(object))))
            };
            live.extend(try_on_threads(REQUESTS, &kept, keys)?.into_iter().flatten());
        }
        let layer_of = |name: &str| name.split(['/', '.']).nth(1).map(str::to_owned);
        let live_layers: HashSet<_> = live.iter().filter_map(|name| layer_of(name)).collect();
        let is_orphan = |set: &Listed| {
            is_older(set, *grace) && layer_of(&set.name).is_some_and(|id| !live_layers.contains(&id))
        };
        dead.extend(sets.into_iter().filter(is_orphan));
        dead.extend(layers.into_iter().filter(|found| !live.contains(&found.name)));
        Ok([unneeded, dead])
    }
}
