//! Turns a running guest into a checkpoint.

use std::sync::Arc;

use forkling_protocol::{Request, client};
use forkling_snapshot::{Checkpoint, Destination, Store};
use forkling_vmm::Stopped;

use super::{GREETING_TIME, Guest, Saved, files_only};
use crate::engine::Core;
use crate::runtime::{Reservation, Task};
use crate::storage::JournalMark;
use crate::{Error, Result, SandboxId};

/// How many cold pages are left for seals to compare. A guest that was sealed while it ran is likely to be
/// again, with somebody waiting.
const SPARED_AT_A_SEAL: usize = 64;
/// A smaller seal comes out of the host's reserve, so that it need not ask how much memory there is.
const LARGE: u64 = 16 << 20;

/// A guest's state at one instant, while it runs on.
pub(crate) struct Sealed {
    pub checkpoint: Arc<Checkpoint>,
    /// How far its flushes had come. A guest that is no sandbox's has none.
    pub mark: Option<JournalMark>,
}

/// Where a seal puts its pages, and the memory that is set aside for them.
pub(crate) struct SealRoom {
    destination: Destination,
    is_large: bool,
    _reservation: Option<Reservation>,
}

impl Guest {
    /// RAM if the host has it to spare, and otherwise the store.
    pub fn room_to_seal(&self, core: &Core) -> SealRoom {
        self.room_from(|bytes| core.runtime.memory.reserve(bytes)).unwrap_or(SealRoom {
            destination: Destination::Store,
            is_large: true,
            _reservation: None,
        })
    }

    /// RAM, which its children will need. Caches make way for it.
    pub fn room_to_fork(&self, core: &Core) -> Result<SealRoom> {
        self.room_from(|bytes| core.reserve_memory(bytes))
    }

    fn room_from(&self, reserve: impl FnOnce(u64) -> Result<Reservation>) -> Result<SealRoom> {
        let bytes = self.worker.private_bytes();
        let is_large = bytes > LARGE;
        let reservation = if is_large { Some(reserve(bytes)?) } else { None };
        Ok(SealRoom { destination: Destination::Ram, is_large, _reservation: reservation })
    }

    /// Seals a guest that is not to run on.
    pub fn seal(
        &self,
        core: &Core,
        stopped: &mut Stopped<'_>,
        owner: Option<&SandboxId>,
    ) -> Result<Arc<Checkpoint>> {
        self.seal_into(&self.room_to_seal(core), &core.store, stopped, owner)
    }

    fn seal_into(
        &self,
        room: &SealRoom,
        store: &Store,
        stopped: &mut Stopped<'_>,
        owner: Option<&SandboxId>,
    ) -> Result<Arc<Checkpoint>> {
        let (machine, memory, disk) = stopped.seal(room.destination)?;
        let state = Saved { owner: owner.cloned(), has_agent: self.has_agent }.encode(Some(machine));
        let sealed = store.checkpoint(memory, disk, state);
        let finished = self.compaction.lock().take_if(|compaction| compaction.is_done());
        let Some(merge) = finished.and_then(|compaction| compaction.merge()) else { return Ok(sealed) };
        let merged = merge.apply(store, &sealed);
        stopped.adopt(&merged.memory, &merged.disk);
        Ok(merged)
    }

    /// Seals a guest that is to run on, and lets it.
    pub fn seal_briefly(&self, core: &Core, owner: Option<&SandboxId>, room: SealRoom) -> Result<Sealed> {
        let compactor = &core.storage.compactor;
        let compaction = self.compaction.lock().clone();
        if let Some(compaction) = compaction.filter(|compaction| room.is_large || compaction.is_overdue()) {
            compactor.finish(&compaction);
        }
        let mut stopped = self.worker.stop_briefly(room.destination)?;
        let checkpoint = self.seal_into(&room, &core.store, &mut stopped, owner)?;
        let mark = self.journal.get().map(|journal| journal.mark());
        drop(stopped);
        let mut compaction = self.compaction.lock();
        *compaction = Some(compactor.follow(&checkpoint, compaction.take()));
        drop(compaction);
        core.runtime.follow_up(&self.worker, Task::MarkColdPages { spared: SPARED_AT_A_SEAL });
        Ok(Sealed { checkpoint, mark })
    }

    /// Does now the compaction that its last seal asked for. Returns whether another seal would have fewer layers.
    pub fn compact(&self, core: &Core) -> bool {
        let Some(compaction) = self.compaction.lock().clone() else { return false };
        core.storage.compactor.finish(&compaction);
        compaction.merge().is_some()
    }

    /// Seals the disk alone.
    pub fn seal_files(&self, store: &Store, stopped: &Stopped<'_>) -> Arc<Checkpoint> {
        files_only(store, stopped.seal_disk(), self.has_agent)
    }

    /// Runs `work` while the disk has all that the guest has written to its files.
    pub fn while_frozen<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.has_agent {
            return Err(Error::invalid("a probe guest has no files"));
        }
        let freeze = |frozen| {
            let done = client::perform(self.agent(Some(GREETING_TIME))?, Request::Freeze { frozen });
            done.map_err(|error| Error::failed(format!("its agent did not get the disk ready: {error}")))
        };
        let result = freeze(true).and_then(|()| work());
        if self.worker.has_exited() { result } else { freeze(false).and(result) }
    }
}
