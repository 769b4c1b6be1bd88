//! Layers that are in a bucket: read by range, and cached in sparse files that need no index, since every
//! piece has a checksum and a hole fails it.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use rustix::fs::fstatvfs;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::parallel::{MAX_REQUESTS, try_on_threads};
use crate::{Doing, Error, LayerId, Result};

/// After this many misses in one region, all of it is fetched. It takes little longer than one frame.
const DENSE: u8 = 4;
const REGION: u64 = 512 << 10;
/// One request of a whole download.
pub(crate) const PIECE: u64 = 2 << 20;
/// What nobody has asked for yet is not cached on a disk with less room than this, which pauses need more.
const KEEP_FREE: u64 = 1 << 30;

/// One upload of a layer's file. Two uploads of a layer hold the same pages, perhaps in another order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    /// The number that tells this upload from others of the same layer.
    pub upload: u64,
    /// The file's length in bytes.
    pub len: u64,
    /// The length of the header and the index.
    pub head: u64,
}

impl Object {
    /// The object's name in the bucket, given the layer that it holds.
    pub fn name(&self, id: LayerId) -> String {
        format!("{id}.{:016x}", self.upload)
    }
}

/// Where a store finds the layers that its folder lacks. A failure that may pass is [`Error::Unavailable`].
pub trait Remote: Send + Sync {
    /// The upload that holds the layer, if the bucket is known to have one.
    fn object(&self, id: LayerId) -> Option<Object>;
    /// What to call the object in a message.
    fn url(&self, id: LayerId, object: Object) -> String;
    /// Downloads a range of the object's bytes.
    fn read(&self, id: LayerId, object: Object, range: Range<u64>) -> Result<Vec<u8>>;
    /// Downloads the layer's working set. It only saves time, so any failure gives `None`.
    fn working_set(&self, id: LayerId) -> Option<Vec<u8>>;
    /// Offers `file` for upload as the layer's working set. A failure is ignored.
    fn offer_working_set(&self, id: LayerId, file: &Path);
}

pub(crate) struct RemoteFile {
    remote: Arc<dyn Remote>,
    id: LayerId,
    pub object: Object,
    cache: PathBuf,
    misses: Mutex<HashMap<u64, u8>>,
}

impl RemoteFile {
    pub fn new(remote: Arc<dyn Remote>, id: LayerId, object: Object, cache: PathBuf) -> Self {
        let _ = File::open(&cache).and_then(|file| file.set_modified(SystemTime::now()));
        Self { remote, id, object, cache, misses: Mutex::default() }
    }

    pub fn url(&self) -> PathBuf {
        self.remote.url(self.id, self.object).into()
    }

    /// Hands `range` to `check`, from the cache if `check` accepts that, and else from the bucket.
    pub fn read<T>(&self, range: Range<u64>, mut check: impl FnMut(&[u8]) -> Result<T>) -> Result<T> {
        let place = |offset: u64| usize::try_from(offset).expect("a 64-bit host");
        // The cache is opened for each read, so that removing it frees its room at once.
        let cached = File::open(&self.cache)
            .ok()
            .filter(|file| file.metadata().is_ok_and(|found| found.len() >= range.end));
        if let Some(file) = cached {
            let mut bytes = vec![0; place(range.end - range.start)];
            if file.read_exact_at(&mut bytes, range.start).is_ok()
                && let Ok(found) = check(&bytes)
            {
                return Ok(found);
            }
        }
        let region = range.start / REGION;
        let mut misses = self.misses.lock();
        let count = misses.entry(region).or_default();
        *count = (*count + 1) % DENSE;
        let wanted = match *count {
            0 => region * REGION..((region + 1) * REGION).min(self.object.len).max(range.end),
            _ => range.clone(),
        };
        drop(misses);
        let bytes = self.fetch(wanted.clone())?;
        let within = place(range.start - wanted.start)..place(range.end - wanted.start);
        check(bytes.get(within).ok_or_else(|| Error::cut_short(&self.url()))?)
    }

    fn fetch(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let bytes = self.remote.read(self.id, self.object, range.clone())?;
        // On a full disk the guest goes on without a cache.
        let cache = File::options().write(true).create(true).truncate(false).mode(0o600).open(&self.cache);
        let _ = cache.and_then(|cache| cache.write_all_at(&bytes, range.start));
        Ok(bytes)
    }

    fn is_cached_whole(&self) -> bool {
        let len = self.object.len;
        self.cache.metadata().is_ok_and(|found| found.len() == len && found.blocks() * 512 >= len)
    }

    /// Caches `range` before anyone needs it. It never creates the cache, so it cannot undo an eviction.
    pub fn copy_to_cache(&self, range: Range<u64>) -> Result<()> {
        if self.is_cached_whole() {
            return Ok(());
        }
        let cache = File::options().write(true).open(&self.cache).on_file("open", &self.cache)?;
        let disk = fstatvfs(&cache).on_file("measure the disk of", &self.cache)?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < KEEP_FREE {
            return Err(Errno::NOSPC).on_file("write", &self.cache);
        }
        let bytes = self.remote.read(self.id, self.object, range.clone())?;
        cache.write_all_at(&bytes, range.start).on_file("write", &self.cache)
    }

    /// Fills the cache, for a caller that is about to read everything.
    pub fn download(&self) -> Result<()> {
        if self.is_cached_whole() {
            return Ok(());
        }
        let len = self.object.len;
        let pieces = Vec::from_iter((0..len.div_ceil(PIECE)).map(|piece| piece * PIECE));
        let fetch = |&start: &u64| self.fetch(start..len.min(start + PIECE)).map(drop);
        try_on_threads(MAX_REQUESTS, &pieces, fetch).map(drop)
    }
}
