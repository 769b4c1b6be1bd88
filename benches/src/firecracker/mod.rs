//! Firecracker over its API, with the probe guest, and every benefit of the doubt: its process is started
//! ahead, it runs without seccomp or logs, and merging is free.

pub mod process;

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use forkling_guest_kernel::probe::{Model, Probe};
use parking_lot::Mutex;
use process::{MEMORY, Process, STATE};
use tempfile::TempDir;

use crate::Bench;
use crate::clock::{Sample, UNCOUNTED, phase};
use crate::files::{bytes_in, drop_page_cache, for_each_extent};
use crate::subject::{Blueprint, Stream, Subject, Vm};

#[derive(Default)]
struct Machine {
    process: Option<Process>,
    /// Diffs are merged into it in place, which only guests that are gone or that have their own copy of those pages
    /// could notice.
    snapshot: Option<Arc<TempDir>>,
    /// The probe's state in `snapshot`, once parked.
    parked: Option<Model>,
    /// A diff that has yet to be merged.
    unmerged: Option<TempDir>,
}

pub struct Firecracker {
    machines: Mutex<HashMap<String, Arc<Mutex<Machine>>>>,
    spare: Mutex<Option<Process>>,
    next: AtomicU64,
    program: PathBuf,
    blueprint: Blueprint,
    folder: TempDir,
    /// Apart from `folder`, since the path of a socket must be short.
    sockets: TempDir,
}

impl Firecracker {
    pub fn new(bench: &Bench, program: &Path, blueprint: &Blueprint) -> Result<Self> {
        Ok(Self {
            machines: Mutex::default(),
            spare: Mutex::default(),
            next: AtomicU64::new(0),
            program: program.to_owned(),
            blueprint: blueprint.clone(),
            folder: tempfile::tempdir_in(&bench.peer_scratch)?,
            sockets: tempfile::tempdir_in(&bench.sockets)?,
        })
    }

    fn name(&self) -> String {
        self.next.fetch_add(1, Ordering::Relaxed).to_string()
    }

    fn machine(&self, id: &str) -> Arc<Mutex<Machine>> {
        self.machines.lock().entry(id.to_owned()).or_default().clone()
    }

    fn with_process<T>(&self, vm: &Vm, work: impl FnOnce(&mut Process) -> Result<T>) -> Result<T> {
        work(self.machine(&vm.id).lock().process.as_mut().context("the machine has no process")?)
    }

    fn process(&self) -> Result<Process> {
        let spare = self.spare.lock().take();
        let start = || {
            phase("start process", || {
                Process::start(&self.program, self.folder.path(), &self.sockets.path().join(self.name()))
            })
        };
        spare.map_or_else(start, Ok)
    }

    fn run_on(&self, vm: &Vm) -> Result<()> {
        self.with_process(vm, |process| process.set_state("Resumed"))
    }

    /// Pauses the guest and snapshots it. A guest with no earlier snapshot has nothing to differ from.
    fn snapshot(&self, vm: &Vm, full: bool) -> Result<()> {
        let machine = self.machine(&vm.id);
        let full = full || machine.lock().snapshot.is_none();
        let files = tempfile::tempdir_in(&self.folder)?;
        self.with_process(vm, |process| process.snapshot(if full { "Full" } else { "Diff" }, files.path()))?;
        if full {
            machine.lock().snapshot = Some(files.into())
        } else {
            machine.lock().unmerged = Some(files)
        }
        Ok(())
    }

    fn merge(&self, vm: &Vm) -> Result<Arc<TempDir>> {
        let machine = self.machine(&vm.id);
        let mut machine = machine.lock();
        let base = machine.snapshot.clone().context("the machine has no snapshot")?;
        if let Some(diff) = machine.unmerged.take() {
            let merged = File::options().write(true).open(base.path().join(MEMORY))?;
            for_each_extent(&File::open(diff.path().join(MEMORY))?, |at, bytes| {
                merged.write_all_at(bytes, at)
            })?;
            fs::copy(diff.path().join(STATE), base.path().join(STATE))?;
            // Or its next snapshot would wait for these writes.
            merged.sync_all()?;
            File::open(base.path().join(STATE))?.sync_all()?;
        }
        Ok(base)
    }

    /// Starts `snapshot` as the machine `id`.
    fn load(&self, id: &str, snapshot: Arc<TempDir>) -> Result<()> {
        let mut process = self.process()?;
        process.load(snapshot.path(), self.blueprint.incremental, false)?;
        let machine = self.machine(id);
        let mut machine = machine.lock();
        machine.process = Some(process);
        machine.snapshot = Some(snapshot);
        Ok(())
    }
}

impl Subject for Firecracker {
    fn create(&self) -> Result<Vm> {
        let id = self.name();
        let mut model = Model::new();
        let kernel = self.folder.path().join("probe");
        fs::write(&kernel, forkling_guest_kernel::PROBE)?;
        let mut process = self.process()?;
        process.boot(self.blueprint.options.shape, &kernel, None, self.blueprint.incremental)?;
        let answer = Probe::new(process.serial.clone()).ping()?;
        ensure!(answer == model.ping(), "the probe's first answer is wrong");
        self.machine(&id).lock().process = Some(process);
        Ok(Vm { id, model, filled_pages: 0 })
    }

    fn remove(&self, vm: &Vm) -> Result<()> {
        let machine = self.machines.lock().remove(&vm.id);
        drop(machine);
        Ok(())
    }

    fn serial(&self, vm: &Vm) -> Result<Box<dyn Stream>> {
        Ok(Box::new(self.with_process(vm, |process| Ok(process.serial.clone()))?))
    }

    fn save(&self, vm: &Vm, everything: bool) -> Result<()> {
        self.snapshot(vm, everything)
    }

    fn park(&self, vm: &mut Vm) -> Result<()> {
        let machine = self.machine(&vm.id);
        if machine.lock().parked.is_none() {
            self.snapshot(vm, true)?;
        }
        let mut machine = machine.lock();
        vm.model = machine.parked.get_or_insert_with(|| vm.model.clone()).clone();
        machine.process = None;
        Ok(())
    }

    fn resume(&self, vm: &Vm) -> Result<()> {
        let snapshot = self.merge(vm)?;
        if self.machine(&vm.id).lock().process.is_some() {
            return self.run_on(vm);
        }
        self.load(&vm.id, snapshot)
    }

    fn fork(&self, vm: &Vm, count: usize, at_once: usize) -> Result<Vec<Vm>> {
        self.snapshot(vm, false)?;
        self.run_on(vm)?;
        let snapshot = phase(UNCOUNTED, || self.merge(vm))?;
        let children: Vec<_> = (0..count).map(|_| Vm { id: self.name(), ..vm.clone() }).collect();
        let load = |share: &[Vm]| share.iter().try_for_each(|child| self.load(&child.id, snapshot.clone()));
        thread::scope(|scope| {
            let mut shares = children.chunks(count.div_ceil(at_once));
            let first = shares.next().unwrap_or_default();
            let others: Vec<_> = shares.map(|share| scope.spawn(|| load(share))).collect();
            load(first)?;
            others.into_iter().try_for_each(|thread| thread.join().expect("loading does not panic"))
        })?;
        Ok(children)
    }

    fn checkpoint(&self, vm: &Vm) -> Result<String> {
        self.snapshot(vm, false)?;
        self.run_on(vm)?;
        phase(UNCOUNTED, || self.merge(vm)).map(|_| String::new())
    }

    fn rollback(&self, vm: &Vm, _: &str) -> Result<()> {
        let snapshot = self.merge(vm)?;
        phase(UNCOUNTED, || drop(self.machine(&vm.id).lock().process.take()));
        self.load(&vm.id, snapshot)
    }

    fn rest(&self) -> Result<()> {
        let process = self.process()?;
        *self.spare.lock() = Some(process);
        Ok(())
    }

    fn forget(&self) -> Result<()> {
        drop_page_cache(self.folder.path())?;
        self.rest()
    }

    fn stored_bytes(&self) -> Result<u64> {
        bytes_in(self.folder.path())
    }

    fn standstill(&self, fork: &Sample) -> Option<Duration> {
        fork.phases.get("snapshot").copied()
    }

    fn has_ancestry(&self) -> bool {
        false
    }
}
