//! The one count of the home's disk. It holds, in advance, the space that pausing every guest would take.
//!
//! The space is a nameless file, so other programs cannot take it and a crash frees it. Where the file system cannot
//! allocate ahead, or keeps its files in RAM, the space is only counted.

use std::fs::File;
use std::path::PathBuf;

use forkling_snapshot::Store;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate, statfs, statvfs};

use crate::{Error, ErrorKind, Result, format_size};

/// Left for what guests write between two looks, and for the catalog.
const MAX_MARGIN: u64 = 256 << 20;
const TMPFS: u32 = 0x0102_1994;
const RAMFS: u32 = 0x8584_58f6;

pub(crate) struct DiskBudget {
    folder: PathBuf,
    store: Store,
    margin: u64,
    can_hold: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    file: Option<File>,
    held: u64,
    /// What pausing every guest would take, as last counted.
    needed: u64,
    /// What was free beyond that and the margin.
    last_headroom: u64,
    /// Saves under way that were given some of the held space.
    borrowers: usize,
}

/// No more space is held until this is dropped.
pub(crate) struct Loan<'a>(&'a DiskBudget);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.state.lock().borrowers -= 1;
    }
}

impl State {
    fn shrink_to(&mut self, bytes: u64) {
        if bytes < self.held && self.file.as_ref().is_some_and(|file| file.set_len(bytes).is_ok()) {
            self.held = bytes;
        }
    }
}

impl DiskBudget {
    pub fn open(folder: PathBuf, store: &Store) -> Result<Self> {
        let size = statvfs(&folder).map_err(Error::on_file("measure", &folder))?;
        let kind = statfs(&folder).map_err(Error::on_file("measure", &folder))?.f_type;
        let budget = Self {
            store: store.clone(),
            margin: MAX_MARGIN.min(size.f_blocks * size.f_frsize / 16),
            can_hold: ![TMPFS, RAMFS].map(i64::from).contains(&kind),
            state: Mutex::default(),
            folder,
        };
        budget.hold(0);
        Ok(budget)
    }

    /// What the file system has left, apart from what is held.
    pub fn available(&self) -> Result<u64> {
        let room = statvfs(&self.folder).map_err(Error::on_file("measure", &self.folder))?;
        Ok(room.f_bavail * room.f_frsize)
    }

    /// The same with what is held. A file system that cannot be measured limits nothing.
    pub fn usable(&self) -> u64 {
        self.usable_with(&self.state.lock())
    }

    fn usable_with(&self, state: &State) -> u64 {
        self.available().unwrap_or(u64::MAX).saturating_add(state.held)
    }

    /// Holds `needed` bytes, as far as they are free. Returns what is free beyond them and the margin.
    pub fn hold(&self, needed: u64) -> u64 {
        let mut state = self.state.lock();
        let usable = self.usable_with(&state);
        state.needed = needed;
        state.last_headroom = usable.saturating_sub(needed + self.margin);
        // Some more, so that the file seldom changes.
        let wanted = (needed + needed / 4).min(usable.saturating_sub(self.margin / 2));
        if state.held > 2 * needed {
            state.shrink_to(wanted);
        } else if state.held < needed.min(wanted) && self.can_hold && state.borrowers == 0 {
            state.file = state.file.take().or_else(|| self.store.scratch_file().ok());
            let held = state.held;
            if let Some(file) = &state.file {
                match fallocate(file, FallocateFlags::empty(), held, wanted - held) {
                    Ok(()) => state.held = wanted,
                    // It may have got some of the space.
                    Err(_) => drop(file.set_len(held)),
                }
            }
        }
        state.last_headroom
    }

    pub fn last_headroom(&self) -> u64 {
        self.state.lock().last_headroom
    }

    /// Gives up as much of the held space as writing `bytes` needs.
    pub fn lend(&self, bytes: impl FnOnce() -> u64) -> Option<Loan<'_>> {
        let mut state = self.state.lock();
        if state.held == 0 {
            return None;
        }
        let available = self.available().ok().filter(|available| *available < state.held + self.margin)?;
        // Saves under way may be counting on what is available.
        let counted_on = if state.borrowers == 0 { available } else { 0 };
        let lacking = (bytes() + self.margin / 2).saturating_sub(counted_on);
        let left = state.held.saturating_sub(lacking);
        state.shrink_to(left);
        state.borrowers += 1;
        Some(Loan(self))
    }

    /// Refuses to start guests that could not be paused again, if each has `bytes` to save.
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        let state = self.state.lock();
        if state.last_headroom > bytes + 4 * self.margin {
            return Ok(());
        }
        let free = self.usable_with(&state).saturating_sub(state.needed);
        let needed = bytes + self.margin / 2;
        if free >= needed {
            return Ok(());
        }
        let [shortfall, free, needed] = [needed - free, free, needed].map(format_size);
        let message = format!(
            "the host is short of disk by {shortfall}: {free} is free beside what running sandboxes need to pause, and \
             this needs {needed}; remove sandboxes or checkpoints, or run `forkling gc`"
        );
        Err(Error::new(ErrorKind::Exhausted, message))
    }
}
