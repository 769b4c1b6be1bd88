//! The bucket's layers and manifests, which never change. Each upload has a name of its own, so that a
//! collection that removes one can never hit a later one.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use forkling_bucket::Bucket;
use forkling_snapshot::{Checkpoint, CheckpointId, Layer, LayerId, Manifest, Object, Pins, Remote};
use parking_lot::Mutex;

use super::Shared;
use super::lease::uptime;
use super::turns::Turns;
use crate::catalog::Survives;
use crate::engine::Core;
use crate::fork::on_threads;
use crate::guest::random_bytes;
use crate::{Error, Result};

pub(super) const LAYERS: &str = "layers";
pub(super) const MANIFESTS: &str = "manifests";
pub(super) const WORKING_SETS: &str = "hot";
const MAX_SMALL: u64 = 128 << 20;
const LAYERS_AT_ONCE: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Id {
    Layer(LayerId),
    Manifest(CheckpointId),
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Layer(id) => write!(f, "{LAYERS}/{id}"),
            Self::Manifest(id) => write!(f, "{MANIFESTS}/{id}"),
        }
    }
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
pub(crate) struct Objects {
    bucket: Arc<Bucket>,
    /// Each with the time at which it was last needed.
    rows: Mutex<HashMap<Id, (Object, Duration)>>,
    uploads: Turns<Id>,
}

impl Objects {
    pub(super) fn new(bucket: Arc<Bucket>, rows: Vec<(String, u64, u64)>) -> Self {
        let row = |(key, len, head): (String, u64, u64)| {
            Id::parse(&key).map(|(id, upload)| (id, (Object { upload, len, head }, uptime())))
        };
        Self {
            bucket,
            rows: Mutex::new(rows.into_iter().filter_map(row).collect()),
            uploads: Turns::default(),
        }
    }

    pub(super) fn get(&self, id: Id) -> Option<Object> {
        self.rows.lock().get_mut(&id).map(|(object, needed_at)| (*needed_at = uptime(), *object).1)
    }

    pub(super) fn all(&self) -> Vec<(Id, Object)> {
        self.rows.lock().iter().map(|(id, (object, _))| (*id, *object)).collect()
    }

    /// Takes out those that have not been needed for `time`.
    pub(super) fn take_unneeded(&self, needed: &Pins, time: Duration) -> Vec<(Id, Object)> {
        let (mut rows, now) = (self.rows.lock(), uptime());
        let is_old = |id: &Id, (_, needed_at): &mut (Object, Duration)| {
            let is_needed = match id {
                Id::Layer(id) => needed.layers.contains(id),
                Id::Manifest(id) => needed.checkpoints.contains(id),
            };
            is_needed.then(|| *needed_at = now);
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
            return Err(Error::failed(format!("{url} is no manifest")));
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

impl Core {
    /// Durably, since a layer's file may be evicted as soon as this is known.
    pub(super) fn rely_on(
        &self,
        shared: &Shared,
        found: impl IntoIterator<Item = (Id, Object)>,
    ) -> Result<()> {
        let new = Vec::from_iter(found.into_iter().filter(|(id, _)| shared.objects.get(*id).is_none()));
        self.catalog.write(Survives::PowerCut, |change| {
            new.iter().try_for_each(|(id, object)| change.put_object(&id.key(*object), *object))
        })?;
        let mut rows = shared.objects.rows.lock();
        new.into_iter().for_each(|(id, object)| _ = rows.entry(id).or_insert((object, uptime())));
        Ok(())
    }

    /// Has `send` upload the object under a new name, unless the bucket has it.
    fn upload_once(
        &self,
        shared: &Shared,
        id: Id,
        send: impl FnOnce(Object) -> Result<Object>,
    ) -> Result<Object> {
        let _uploading = shared.objects.uploads.take(&id);
        if let Some(object) = shared.objects.get(id) {
            return Ok(object);
        }
        let began = uptime();
        let object = send(Object { upload: u64::from_ne_bytes(random_bytes()), len: 0, head: 0 })?;
        self.rely_on(shared, [(id, object)])?;
        // A store may count an object's age from the start of its upload, and only young ones are safe unheld.
        (uptime() - began > shared.grace / 4).then(|| shared.upkeep.doubt_holds());
        Ok(object)
    }

    /// Uploads those of its layers that the bucket lacks, and then its manifest.
    pub(super) fn upload(&self, shared: &Shared, checkpoint: &Checkpoint) -> Result<()> {
        let upload_layer = |layer: &&Layer| {
            let (id, mut is_new) = (Id::Layer(layer.id()), false);
            let object = self.upload_once(shared, id, |object| {
                let (file, len, head) = layer.for_upload()?;
                is_new = true;
                Ok(shared.bucket.upload(&id.key(object), file, len).map(|()| Object {
                    len,
                    head,
                    ..object
                })?)
            })?;
            is_new.then(|| layer.offer_working_set());
            Ok((layer.id(), object))
        };
        let id = Id::Manifest(checkpoint.id());
        let upload_all = |object| {
            let layers = on_threads(LAYERS_AT_ONCE, &checkpoint.layers(), upload_layer);
            let manifest =
                self.store.manifest(checkpoint.id(), layers.into_iter().collect::<Result<_>>()?)?;
            let bytes = manifest.encode(checkpoint.id())?;
            let len = bytes.len() as u64;
            Ok(shared.bucket.put(&id.key(object), bytes).map(|_| Object { len, ..object })?)
        };
        self.upload_once(shared, id, upload_all).map(|_| self.collect.request())
    }

    /// The checkpoint of the manifest `key`, whose layers will be read from the bucket.
    pub(super) fn take_in(&self, shared: &Shared, id: CheckpointId, key: &str) -> Result<Arc<Checkpoint>> {
        if shared.objects.get(Id::Manifest(id)).is_some()
            && self.catalog.has(id)
            && let Ok(checkpoint) = self.store.load(id)
        {
            return Ok(checkpoint);
        }
        let (_, object, manifest) = shared.objects.manifest(key)?;
        let checkpoint = self.store.take_in(id, &manifest, &shared.bucket.url(key))?;
        self.rely_on(shared, layers_of(&manifest).chain([(Id::Manifest(id), object)])).map(|()| checkpoint)
    }
}

pub(super) fn layers_of(manifest: &Manifest) -> impl Iterator<Item = (Id, Object)> {
    manifest.layers.iter().map(|(id, object)| (Id::Layer(*id), *object))
}
