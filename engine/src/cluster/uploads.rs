//! Puts checkpoints into the bucket, and takes in those that other daemons put there.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forkling_snapshot::{Checkpoint, CheckpointId, Layer, LayerId, Object};

use super::Session;
use super::objects::{Id, layers_of};
use crate::Result;
use crate::storage::Survives;
use crate::util::{KeyedLocks, on_threads, random_bytes, uptime};

const LAYERS_AT_ONCE: usize = 4;

pub(crate) struct Uploads {
    session: Arc<Session>,
    under_way: KeyedLocks<Id>,
    /// Set by an upload that took so long that its object may no longer be safe from collection. A store may count an
    /// object's age from the start of its upload.
    pub(super) was_slow: AtomicBool,
}

impl Uploads {
    pub(super) fn new(session: &Arc<Session>) -> Arc<Self> {
        Arc::new(Self { session: session.clone(), under_way: KeyedLocks::default(), was_slow: false.into() })
    }

    /// Uploads those of its layers that the bucket lacks, and then its manifest.
    pub fn upload(&self, checkpoint: &Checkpoint) -> Result<()> {
        let Session { bucket, storage, .. } = &*self.session;
        let id = Id::Manifest(checkpoint.id());
        self.upload_once(id, |object| {
            let layers = on_threads(LAYERS_AT_ONCE, &checkpoint.layers(), |layer| self.upload_layer(layer));
            let manifest =
                storage.store.manifest(checkpoint.id(), layers.into_iter().collect::<Result<_>>()?)?;
            let bytes = manifest.encode(checkpoint.id())?;
            let len = bytes.len() as u64;
            bucket.put(&id.key(object), bytes)?;
            Ok(Object { len, ..object })
        })?;
        storage.gc.request();
        Ok(())
    }

    fn upload_layer(&self, layer: &Layer) -> Result<(LayerId, Object)> {
        let id = Id::Layer(layer.id());
        let mut is_new = false;
        let object = self.upload_once(id, |object| {
            let (file, len, head) = layer.for_upload()?;
            is_new = true;
            self.session.bucket.upload(&id.key(object), file, len)?;
            Ok(Object { len, head, ..object })
        })?;
        if is_new {
            layer.offer_working_set();
        }
        Ok((layer.id(), object))
    }

    /// Has `send` upload the object under a new name, unless the bucket has it.
    fn upload_once(&self, id: Id, send: impl FnOnce(Object) -> Result<Object>) -> Result<Object> {
        let _uploading = self.under_way.lock(&id);
        if let Some(object) = self.session.objects.get(id) {
            return Ok(object);
        }
        let began = uptime();
        let object = send(Object { upload: u64::from_ne_bytes(random_bytes()), len: 0, head: 0 })?;
        self.rely_on([(id, object)])?;
        if uptime() - began > self.session.grace / 4 {
            self.was_slow.store(true, Ordering::Relaxed);
        }
        Ok(object)
    }

    /// The upload and the length of each of an uploaded checkpoint's layers. One of a default template has no length.
    pub(super) fn layer_sizes(&self, checkpoint: CheckpointId) -> Result<Vec<(u64, u64)>> {
        let Session { objects, storage, .. } = &*self.session;
        let built_in = storage.catalog.built_in_layers()?;
        let size = |layer: &Layer| {
            let Object { upload, len, .. } = objects.get(Id::Layer(layer.id()))?;
            Some((upload, if built_in.contains(&layer.id()) { 0 } else { len }))
        };
        Ok(storage.store.load(checkpoint)?.layers().into_iter().filter_map(size).collect())
    }

    /// The key of the checkpoint's manifest, if that has been uploaded.
    pub fn manifest_key(&self, checkpoint: CheckpointId) -> Option<String> {
        let id = Id::Manifest(checkpoint);
        Some(id.key(self.session.objects.get(id)?))
    }

    /// The checkpoint of the manifest `key`, whose layers will be read from the bucket.
    pub fn take_in(&self, id: CheckpointId, key: &str) -> Result<Arc<Checkpoint>> {
        let Session { bucket, objects, storage, .. } = &*self.session;
        if objects.get(Id::Manifest(id)).is_some()
            && storage.catalog.has(id)
            && let Ok(checkpoint) = storage.store.load(id)
        {
            return Ok(checkpoint);
        }
        let (_, object, manifest) = objects.manifest(key)?;
        let checkpoint = storage.store.take_in(id, &manifest, &bucket.url(key))?;
        self.rely_on(layers_of(&manifest).chain([(Id::Manifest(id), object)]))?;
        Ok(checkpoint)
    }

    /// Notes that the bucket has these. That is done durably, since a layer's file may be evicted as soon as it is known.
    pub(super) fn rely_on(&self, found: impl IntoIterator<Item = (Id, Object)>) -> Result<()> {
        let Session { objects, storage, .. } = &*self.session;
        let new = Vec::from_iter(found.into_iter().filter(|(id, _)| objects.get(*id).is_none()));
        storage.catalog.write(Survives::PowerCut, |change| {
            new.iter().try_for_each(|(id, object)| change.put_object(&id.key(*object), *object))
        })?;
        objects.add(new);
        Ok(())
    }
}
