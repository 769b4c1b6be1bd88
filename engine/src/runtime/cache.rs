//! Workers that already have a guest's pages mapped. They only save time: any of them may go at any moment.
//!
//! A *kept worker* is the stopped worker of a paused sandbox. A *standby* has never run. It is mapped for a
//! checkpoint that guests have lately started from, and also serves that checkpoint's near descendants.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use forkling_snapshot::{Checkpoint, Pins};
use forkling_vmm::{MachineSpec, Worker};

use crate::{Caches, SandboxId};

/// Each is a process with threads and descriptors, however little memory it holds.
const MOST_KEPT: usize = 256;
const MOST_STANDBYS: usize = 8;
/// How long an entry stays after its last use.
const LIFETIME: Duration = Duration::from_secs(600);

/// What more guests may be started from a standby's checkpoint for.
pub(crate) enum Source {
    /// A template, a checkpoint or a paused sandbox, for as long as the catalog has it.
    Stored,
    /// A fork of a running sandbox. Any of these guests may be forked next, for as long as it runs.
    Running(Vec<Weak<Worker>>),
}

/// A worker that has been made for a checkpoint, and the bytes that it takes up.
pub(super) type Standby = (Worker, u64);

enum Purpose {
    Kept {
        sandbox: SandboxId,
        /// The machine's state when it stopped.
        state: Vec<u8>,
    },
    Standby {
        checkpoint: Arc<Checkpoint>,
        source: Source,
    },
}

pub(super) struct Entry {
    purpose: Purpose,
    spec: MachineSpec,
    /// `None` for a standby that has yet to be made.
    pub worker: Option<Worker>,
    bytes: u64,
    used_at: Instant,
}

impl Entry {
    fn is_kept(&self) -> bool {
        matches!(self.purpose, Purpose::Kept { .. })
    }

    fn is_kept_for(&self, id: &SandboxId) -> bool {
        matches!(&self.purpose, Purpose::Kept { sandbox, .. } if sandbox == id)
    }

    fn checkpoint(&self) -> Option<&Arc<Checkpoint>> {
        match &self.purpose {
            Purpose::Standby { checkpoint, .. } => Some(checkpoint),
            Purpose::Kept { .. } => None,
        }
    }
}

/// Methods that take entries out return them, to be dropped once the cache is unlocked.
pub(super) struct WorkerCache {
    /// The most recently used is last.
    entries: Vec<Entry>,
    pub limit: u64,
}

impl WorkerCache {
    pub fn new(limit: u64) -> Self {
        Self { entries: Vec::new(), limit }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    fn bytes(&self) -> u64 {
        self.entries.iter().map(|entry| entry.bytes).sum()
    }

    /// `layer_bytes` is what layers take up in RAM.
    pub fn report(&self, layer_bytes: u64) -> Caches {
        let kept_workers = self.entries.iter().filter(|entry| entry.is_kept()).count();
        let standbys = self.entries.iter().filter(|entry| entry.worker.is_some()).count() - kept_workers;
        Caches { kept_workers, standbys, warm_bytes: self.bytes(), warm_limit_bytes: self.limit, layer_bytes }
    }

    pub fn keep(&mut self, sandbox: SandboxId, state: Vec<u8>, worker: Worker, bytes: u64) -> Vec<Entry> {
        let spec = worker.spec().clone();
        let purpose = Purpose::Kept { sandbox, state };
        self.entries.push(Entry { purpose, spec, worker: Some(worker), bytes, used_at: Instant::now() });
        self.trim()
    }

    /// Takes out the sandbox's kept worker, with the state that it stopped in.
    pub fn take_kept(&mut self, id: &SandboxId) -> Option<(Worker, Vec<u8>)> {
        let place = self.entries.iter().position(|entry| entry.is_kept_for(id))?;
        match self.entries.remove(place) {
            Entry { purpose: Purpose::Kept { state, .. }, worker, .. } => worker.zip(Some(state)),
            _ => None,
        }
    }

    /// Takes out the standby that is nearest to `checkpoint`. Its entry stays, to be given another.
    pub fn take_standby(&mut self, spec: &MachineSpec, checkpoint: &Checkpoint) -> Option<Worker> {
        let candidates =
            self.entries.iter_mut().filter(|entry| entry.worker.is_some() && entry.spec == *spec);
        let with_distance = candidates.filter_map(|entry| {
            let distance = checkpoint.memory.seals_since(&entry.checkpoint()?.memory)?;
            Some((distance, entry))
        });
        let (_, nearest) = with_distance.min_by_key(|(distance, _)| *distance)?;
        nearest.bytes = 0;
        nearest.worker.take()
    }

    /// Asks for a standby. One for an earlier fork of the same running guests makes way for it.
    pub fn want_standby(
        &mut self,
        spec: &MachineSpec,
        checkpoint: &Arc<Checkpoint>,
        source: Source,
    ) -> Vec<Entry> {
        let is_same = |entry: &Entry| entry.checkpoint().is_some_and(|other| other.id() == checkpoint.id());
        let known = self.entries.iter().position(is_same).map(|place| self.entries.remove(place));
        let mut removed = self.take_out(|entry| match &entry.purpose {
            Purpose::Standby { checkpoint: earlier, source: Source::Running(_) } => {
                matches!(source, Source::Running(_))
                    && checkpoint.memory.seals_since(&earlier.memory).is_some()
            }
            _ => false,
        });
        let (worker, bytes) = known.map_or((None, 0), |entry| (entry.worker, entry.bytes));
        let purpose = Purpose::Standby { checkpoint: checkpoint.clone(), source };
        self.entries.push(Entry { purpose, spec: spec.clone(), worker, bytes, used_at: Instant::now() });
        removed.extend(self.trim());
        removed
    }

    /// The standbys that have yet to be made, the most recently used first.
    pub fn missing_standbys(&self) -> Vec<(MachineSpec, Arc<Checkpoint>)> {
        let missing = self.entries.iter().rev().filter(|entry| entry.worker.is_none());
        missing.filter_map(|entry| Some((entry.spec.clone(), entry.checkpoint()?.clone()))).collect()
    }

    /// Puts in a standby if it is still wanted. With `None`, for one that could not be made, it is wanted no more.
    pub fn supply_standby(&mut self, checkpoint: &Arc<Checkpoint>, made: Option<Standby>) -> Vec<Entry> {
        let is_waiting = |entry: &Entry| {
            entry.worker.is_none() && entry.checkpoint().is_some_and(|other| Arc::ptr_eq(other, checkpoint))
        };
        let Some((worker, bytes)) = made.filter(|(_, bytes)| *bytes <= self.limit) else {
            return self.take_out(is_waiting);
        };
        if let Some(entry) = self.entries.iter_mut().find(|entry| is_waiting(entry)) {
            entry.worker = Some(worker);
            entry.bytes = bytes;
        }
        self.trim()
    }

    /// Takes out the entries that have expired, and those whose workers have ended.
    pub fn take_expired(&mut self) -> Vec<Entry> {
        self.take_out(|entry| {
            entry.used_at.elapsed() >= LIFETIME || entry.worker.as_ref().is_some_and(Worker::is_reaped)
        })
    }

    /// When the oldest entry will expire.
    pub fn next_expiry(&self) -> Option<Duration> {
        self.entries.first().map(|entry| LIFETIME.saturating_sub(entry.used_at.elapsed()))
    }

    /// Takes out the standbys that nothing can start from any more, given what the catalog has.
    pub fn take_unneeded(&mut self, stored: &Pins) -> Vec<Entry> {
        let is_running = |worker: &Weak<Worker>| worker.upgrade().is_some_and(|worker| !worker.has_exited());
        self.take_out(|entry| match &entry.purpose {
            Purpose::Kept { .. } => false,
            Purpose::Standby { checkpoint, source: Source::Stored } => {
                !stored.checkpoints.contains(&checkpoint.id())
            }
            Purpose::Standby { source: Source::Running(guests), .. } => !guests.iter().any(is_running),
        })
    }

    pub fn take_oldest(&mut self) -> Option<Entry> {
        (!self.is_empty()).then(|| self.entries.remove(0))
    }

    fn take_out(&mut self, is_to_go: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        self.entries.extract_if(.., |entry| is_to_go(entry)).collect()
    }

    fn trim(&mut self) -> Vec<Entry> {
        let mut removed = Vec::new();
        for (is_kept, most) in [(true, MOST_KEPT), (false, MOST_STANDBYS)] {
            let is_of_kind = |entry: &Entry| entry.is_kept() == is_kept;
            if self.entries.iter().filter(|entry| is_of_kind(entry)).count() > most {
                let oldest = self.entries.iter().position(is_of_kind);
                removed.extend(oldest.map(|place| self.entries.remove(place)));
            }
        }
        while self.bytes() > self.limit {
            removed.extend(self.take_oldest());
        }
        removed
    }
}
