//! Deletes the old versions of objects that are rewritten often, which a versioned bucket would keep.
//!
//! A version is deleted only after a write that began once that version's own write had been answered. So the
//! current version is never deleted, even if writes overtake each other.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use object_store::path::Path;
use parking_lot::Mutex;

use crate::store::{Removal, Store};

/// For each object. While deletions fail, versions beyond this are left to the bucket's lifecycle rule.
const MAX_REMEMBERED: usize = 64;
/// After a refusal, or where there was nothing to delete. The bucket's settings may change meanwhile.
const PAUSE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct History {
    /// The ids of the versions that this client wrote and has not deleted.
    written: Mutex<HashMap<Path, Vec<String>>>,
    paused_at: Mutex<Option<Instant>>,
    has_warned: AtomicBool,
}

impl History {
    /// The versions that a write or a deletion that begins now will replace.
    pub fn take(&self, path: &Path) -> Vec<String> {
        self.written.lock().remove(path).unwrap_or_default()
    }

    pub fn remember(&self, path: &Path, ids: impl IntoIterator<Item = String>) {
        // While versioning is suspended, every write has the id "null".
        let mut ids = ids.into_iter().filter(|id| !id.is_empty() && id != "null").peekable();
        let is_paused = self.paused_at.lock().is_some_and(|since| since.elapsed() < PAUSE);
        if ids.peek().is_some() && !is_paused {
            let mut written = self.written.lock();
            let known = written.entry(path.clone()).or_default();
            known.extend(ids);
            known.truncate(MAX_REMEMBERED);
        }
    }

    /// Deletes versions that have been replaced. Those that fail are tried again after the next write.
    pub async fn delete(self: Arc<Self>, store: Arc<Store>, path: Path, mut ids: Vec<String>) {
        while let Some(id) = ids.last() {
            match store.delete_version(&path, id).await {
                Removal::Done => _ = ids.pop(),
                Removal::Failed => return self.remember(&path, ids),
                Removal::NotKept => return self.pause(),
                Removal::Refused(status) => {
                    if !self.has_warned.swap(true, Relaxed) {
                        tracing::warn!(
                            "the store refuses to delete old versions of {path} ({status}); allow {}, or give the \
                             bucket a lifecycle rule that expires noncurrent versions",
                            store.versions.permission_to_delete()
                        );
                    }
                    return self.pause();
                }
            }
        }
    }

    fn pause(&self) {
        *self.paused_at.lock() = Some(Instant::now());
    }
}
