//! Firecracker over its API, with every benefit of the doubt: its process is started ahead, and it runs without
//! seccomp or logs. The probe rows and the Linux rows each keep its snapshots in their own way.

pub mod process;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use process::Process;
use tempfile::TempDir;

use crate::Bench;
use crate::clock::phase;

/// The Firecracker processes of one row, by the names of their guests.
pub struct Machines {
    running: Mutex<HashMap<String, Process>>,
    spare: Mutex<Option<Process>>,
    next_name: AtomicU64,
    program: PathBuf,
    workdir: PathBuf,
    /// For snapshots.
    pub files: TempDir,
    /// Apart from `files`, since the path of a socket must be short.
    sockets: TempDir,
}

impl Machines {
    /// The processes run in `workdir`.
    pub fn new(bench: &Bench, program: &Path, workdir: &Path) -> Result<Self> {
        Ok(Self {
            running: Mutex::default(),
            spare: Mutex::default(),
            next_name: AtomicU64::new(1),
            program: program.to_owned(),
            workdir: workdir.to_owned(),
            files: tempfile::tempdir_in(&bench.peer_scratch)?,
            sockets: tempfile::tempdir_in(&bench.sockets)?,
        })
    }

    pub fn new_name(&self) -> String {
        self.next_name.fetch_add(1, Ordering::Relaxed).to_string()
    }

    fn start_in(&self, workdir: &Path) -> Result<Process> {
        Process::start(&self.program, workdir, &self.sockets.path().join(self.new_name()))
    }

    /// A process that has no guest yet.
    pub fn take_spare(&self) -> Result<Process> {
        let spare = self.spare.lock().take();
        spare.map_or_else(|| phase("start process", || self.start_in(&self.workdir)), Ok)
    }

    /// Has a process ready for the next guest, in a working folder of its own if one is given.
    pub fn start_ahead(&self, workdir: Option<&Path>) -> Result<()> {
        let process = workdir.map_or_else(|| self.take_spare(), |workdir| self.start_in(workdir))?;
        *self.spare.lock() = Some(process);
        Ok(())
    }

    pub fn insert(&self, guest: &str, process: Process) {
        self.running.lock().insert(guest.to_owned(), process);
    }

    pub fn contains(&self, guest: &str) -> bool {
        self.running.lock().contains_key(guest)
    }

    pub fn get(&self, guest: &str) -> Result<MappedMutexGuard<'_, Process>> {
        let found = MutexGuard::try_map(self.running.lock(), |running| running.get_mut(guest));
        found.ok().context("the machine has no process")
    }

    /// The process ends when the result is dropped.
    pub fn remove(&self, guest: &str) -> Option<Process> {
        self.running.lock().remove(guest)
    }
}
