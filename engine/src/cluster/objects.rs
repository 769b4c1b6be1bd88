//! The bucket's layers and manifests, which never change. Each upload has a name of its own, so that a
//! collection that removes one can never hit a later one.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use derive_more::Display;
use forkling_bucket::Bucket;
use forkling_snapshot::{CheckpointId, LayerId, Manifest, Object, Pins, Remote};
use parking_lot::Mutex;

use crate::Result;
use crate::util::uptime;

pub(super) const LAYERS: &str = "layers";
pub(super) const MANIFESTS: &str = "manifests";
pub(super) const WORKING_SETS: &str = "hot";
const MAX_SMALL: u64 = 128 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Display)]
pub(super) enum Id {
    #[display("{LAYERS}/{_0}")]
    Layer(LayerId),
    #[display("{MANIFESTS}/{_0}")]
    Manifest(CheckpointId),
}

impl Id {
    pub fn key(self, object: Object) -> String {
        format!("{self}.{:016x}", object.upload)
    }

    /// Undoes [`Self::key`].
    pub fn parse(key: &str) -> Option<(Self, u64)> {
        let (name, upload) = key.split_once('.')?;
        let id = match name.split_once('/')? {
            (LAYERS, id) => Self::Layer(id.parse().ok()?),
            (MANIFESTS, id) => Self::Manifest(id.parse().ok()?),
            _ => return None,
        };
        Some((id, u64::from_str_radix(upload, 16).ok()?))
    }
}

/// The objects that this daemon relies on.
pub(super) struct Objects {
    bucket: Arc<Bucket>,
    /// Each with the time at which it was last needed.
    rows: Mutex<HashMap<Id, (Object, Duration)>>,
}

impl Objects {
    pub(super) fn new(bucket: Arc<Bucket>, rows: Vec<(String, u64, u64)>) -> Self {
        let row = |(key, len, head): (String, u64, u64)| {
            Id::parse(&key).map(|(id, upload)| (id, (Object { upload, len, head }, uptime())))
        };
        Self { bucket, rows: Mutex::new(rows.into_iter().filter_map(row).collect()) }
    }

    pub(super) fn get(&self, id: Id) -> Option<Object> {
        let mut rows = self.rows.lock();
        let (object, needed_at) = rows.get_mut(&id)?;
        *needed_at = uptime();
        Some(*object)
    }

    pub(super) fn add(&self, new: Vec<(Id, Object)>) {
        let mut rows = self.rows.lock();
        for (id, object) in new {
            rows.entry(id).or_insert((object, uptime()));
        }
    }

    pub(super) fn all(&self) -> Vec<(Id, Object)> {
        self.rows.lock().iter().map(|(id, (object, _))| (*id, *object)).collect()
    }

    /// Takes out those that have not been needed for `time`.
    pub(super) fn take_unneeded(&self, needed: &Pins, time: Duration) -> Vec<(Id, Object)> {
        let mut rows = self.rows.lock();
        let now = uptime();
        let is_old = |id: &Id, (_, needed_at): &mut (Object, Duration)| {
            let is_needed = match id {
                Id::Layer(id) => needed.layers.contains(id),
                Id::Manifest(id) => needed.checkpoints.contains(id),
            };
            if is_needed {
                *needed_at = now;
            }
            now.saturating_sub(*needed_at) > time
        };
        rows.extract_if(is_old).map(|(id, (object, _))| (id, object)).collect()
    }

    pub(super) fn forget(&self, lost: &[(Id, Object)]) {
        let ids: HashSet<_> = lost.iter().map(|(id, _)| id).collect();
        self.rows.lock().retain(|id, _| !ids.contains(id));
    }

    pub(super) fn manifest(&self, key: &str) -> Result<(CheckpointId, Object, Manifest)> {
        let url = self.bucket.url(key);
        let Some((Id::Manifest(id), upload)) = Id::parse(key) else {
            return Err(failed!("{url} is no manifest"));
        };
        let (bytes, _) =
            self.bucket.get(key, MAX_SMALL)?.ok_or_else(|| forkling_bucket::Error::Missing(url.clone()))?;
        Ok((id, Object { upload, len: bytes.len() as u64, head: 0 }, Manifest::decode(&bytes, &url, id)?))
    }
}

impl Remote for Objects {
    fn object(&self, id: LayerId) -> Option<Object> {
        self.rows.lock().get(&Id::Layer(id)).map(|(object, _)| *object)
    }

    fn url(&self, id: LayerId, object: Object) -> String {
        self.bucket.url(&Id::Layer(id).key(object))
    }

    fn read(&self, id: LayerId, object: Object, range: Range<u64>) -> forkling_snapshot::Result<Vec<u8>> {
        use forkling_snapshot::Error::{Damaged, Unavailable};
        self.bucket.get_range(&Id::Layer(id).key(object), range).map_err(|error| match error {
            forkling_bucket::Error::Failed { .. } => Unavailable(error.to_string()),
            _ => Damaged { path: self.url(id, object).into(), reason: "it is missing, or cut short".into() },
        })
    }

    fn working_set(&self, id: LayerId) -> Option<Vec<u8>> {
        self.bucket.get(&format!("{WORKING_SETS}/{id}"), MAX_SMALL).ok()?.map(|(bytes, _)| bytes)
    }

    fn offer_working_set(&self, id: LayerId, file: &Path) {
        let _ = std::fs::read(file).map(|bytes| self.bucket.put(&format!("{WORKING_SETS}/{id}"), bytes));
    }
}

pub(super) fn layers_of(manifest: &Manifest) -> impl Iterator<Item = (Id, Object)> {
    manifest.layers.iter().map(|(id, object)| (Id::Layer(*id), *object))
}
