//! The frames that guests have lately read from their disks, decompressed. Sandboxes of one template read the same
//! files, and each would otherwise pay to check and decompress them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::LayerId;

/// A layer, and the number of one of its frames.
type Key = (LayerId, usize);

#[derive(Default)]
pub(crate) struct FrameCache {
    /// The most recently used is last.
    frames: Mutex<LinkedHashMap<Key, Arc<[u8]>>>,
    /// Changes only while `frames` is locked.
    bytes: AtomicU64,
    limit: AtomicU64,
}

impl FrameCache {
    pub fn set_limit(&self, bytes: u64) {
        self.limit.store(bytes, Ordering::Relaxed);
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub fn get(&self, key: Key) -> Option<Arc<[u8]>> {
        self.frames.lock().to_back(&key).cloned()
    }

    pub fn keep(&self, key: Key, plain: &[u8]) {
        let limit = self.limit.load(Ordering::Relaxed);
        if plain.len() as u64 > limit {
            return;
        }
        let copy = Arc::from(plain);
        let mut frames = self.frames.lock();
        if frames.insert(key, copy).is_none() {
            self.bytes.fetch_add(plain.len() as u64, Ordering::Relaxed);
        }
        while self.bytes() > limit
            && let Some((_, oldest)) = frames.pop_front()
        {
            self.bytes.fetch_sub(oldest.len() as u64, Ordering::Relaxed);
        }
    }

    /// Drops the frames of the layers that `is_to_go` picks. Returns whether there were any.
    pub fn forget(&self, is_to_go: impl Fn(LayerId) -> bool) -> bool {
        let mut frames = self.frames.lock();
        frames.retain(|(layer, _), _| !is_to_go(*layer));
        let left = frames.values().map(|plain| plain.len() as u64).sum();
        self.bytes.swap(left, Ordering::Relaxed) != left
    }
}

#[cfg(test)]
mod tests {
    use crate::{Disk, LayerId, PAGE_SIZE, Store};

    const FRAME: usize = 8 * PAGE_SIZE;

    /// A disk of four frames, each filled with its number plus one.
    fn packed_disk(folder: &std::path::Path) -> (Store, Disk) {
        let store = Store::open(&folder.join("store"), &folder.join("scratch")).unwrap();
        let (raw, packed, id) = (folder.join("raw"), folder.join("packed"), LayerId::new());
        std::fs::write(&raw, [1, 2, 3, 4].map(|byte| vec![byte; FRAME]).concat()).unwrap();
        Disk::pack(&raw, &packed, id).unwrap();
        let disk = Disk::new(&store, store.adopt(&packed, id, 0).unwrap());
        (store, disk)
    }

    fn read(disk: &Disk, frame: usize) -> Option<u8> {
        let mut page = [0; PAGE_SIZE];
        disk.read((frame * FRAME + PAGE_SIZE) as u64, &mut page).ok().map(|()| page[9])
    }

    #[test]
    fn the_frames_used_last_are_read_without_their_file() {
        let folder = tempfile::tempdir().unwrap();
        let (store, disk) = packed_disk(folder.path());
        store.cache_disk_reads(2 * FRAME as u64);
        assert_eq!([0, 1, 0, 2].map(|frame| read(&disk, frame)), [1, 2, 1, 3].map(Some));
        assert_eq!(store.resident_bytes(), 2 * FRAME as u64);

        for file in store.folder().files().unwrap() {
            std::fs::write(file, "").unwrap();
        }
        assert_eq!([0, 1, 2, 3].map(|frame| read(&disk, frame)), [Some(1), None, Some(3), None]);
        assert!(!store.drop_disk_reads(1 << 20) && store.drop_disk_reads(1) && !store.drop_disk_reads(1));
        assert_eq!((read(&disk, 0), store.resident_bytes()), (None, 0));
    }

    #[test]
    fn frames_go_with_their_layer() {
        let folder = tempfile::tempdir().unwrap();
        let (store, disk) = packed_disk(folder.path());
        store.cache_disk_reads(1 << 20);
        assert_eq!((read(&disk, 3), store.resident_bytes()), (Some(4), FRAME as u64));
        drop(disk);
        assert_eq!(store.resident_bytes(), 0);
    }
}
