//! Deletes the old versions of objects that are rewritten often, which a versioned bucket would keep.
//!
//! A version is deleted only after a write that began once that version's own write had been answered. So the
//! current version is never deleted, even if writes overtake each other.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use object_store::path::Path;
use parking_lot::Mutex;

use crate::store::{Removal, Store};

/// For each object. While deletions fail, versions beyond this are left to the bucket's lifecycle rule.
const MAX_REMEMBERED: usize = 64;

#[derive(Default)]
pub(crate) struct History {
    /// The ids of the versions that this client wrote and has not deleted.
    written: Mutex<HashMap<Path, Vec<String>>>,
    is_refused: AtomicBool,
}

impl History {
    /// The versions that a write or a deletion that begins now will replace.
    pub fn take(&self, path: &Path) -> Vec<String> {
        self.written.lock().remove(path).unwrap_or_default()
    }

    pub fn remember(&self, path: &Path, ids: impl IntoIterator<Item = String>) {
        // While versioning is suspended, every write has the id "null".
        let mut ids = ids.into_iter().filter(|id| !id.is_empty() && id != "null").peekable();
        if ids.peek().is_some() && !self.is_refused.load(Relaxed) {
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
                Removal::Done => ids.pop(),
                Removal::Failed => return self.remember(&path, ids),
                Removal::Refused(status) => {
                    if !self.is_refused.swap(true, Relaxed) {
                        tracing::warn!(
                            "the bucket keeps every version of {path}, and refuses to delete one ({status}); allow \
                             s3:DeleteObjectVersion, or add a lifecycle rule that expires noncurrent versions"
                        );
                    }
                    return;
                }
            };
        }
    }
}
