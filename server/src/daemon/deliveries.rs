//! Counts the output of commands that clients have been sent, so that none is sent twice after a pause.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use forkling_engine::SandboxId;
use parking_lot::Mutex;

/// Beyond this many, the oldest count that no stream uses is forgotten.
const MAX_COUNTS: usize = 4096;

pub(crate) type Count = Arc<AtomicU64>;

/// How much of each command's output has been sent, by sandbox and by the command's key.
#[derive(Default)]
pub(crate) struct Deliveries(Mutex<VecDeque<(SandboxId, u64, Count)>>);

impl Deliveries {
    pub fn count(&self, sandbox: &SandboxId, key: u64) -> Count {
        let mut counts = self.0.lock();
        if let Some((.., count)) = counts.iter().find(|known| known.1 == key && known.0 == *sandbox) {
            return count.clone();
        }
        if counts.len() >= MAX_COUNTS
            && let Some(idle) = counts.iter().position(|(.., count)| Arc::strong_count(count) == 1)
        {
            counts.remove(idle);
        }
        let count = Count::default();
        counts.push_back((sandbox.clone(), key, count.clone()));
        count
    }

    pub fn forget_all_of(&self, sandbox: &SandboxId) {
        self.0.lock().retain(|(other, ..)| other != sandbox);
    }

    pub fn forget(&self, count: &Count) {
        self.0.lock().retain(|(.., other)| !Arc::ptr_eq(other, count));
    }
}
