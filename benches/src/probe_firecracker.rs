//! Firecracker with the probe guest. Merging its diffs is free.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, ensure};
use forkling_guest_kernel::probe::{Model, Probe};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tempfile::TempDir;

use crate::Bench;
use crate::clock::{UNCOUNTED, phase};
use crate::files::{bytes_in, drop_page_cache, for_each_extent};
use crate::firecracker::Machines;
use crate::firecracker::process::{MEMORY, STATE};
use crate::subject::{Blueprint, Stream, Subject, Vm};

/// What is on disk of one guest.
#[derive(Default)]
struct Saved {
    /// Diffs are merged into it in place, which only guests that are gone or that have their own copy of those pages
    /// could notice.
    snapshot: Option<Arc<TempDir>>,
    /// The probe's state in `snapshot`, once parked.
    parked: Option<Model>,
    /// A diff that has yet to be merged.
    unmerged: Option<TempDir>,
}

pub struct Firecracker {
    machines: Machines,
    saved: Mutex<HashMap<String, Saved>>,
    blueprint: Blueprint,
}

impl Firecracker {
    pub fn new(bench: &Bench, program: &Path, blueprint: &Blueprint) -> Result<Self> {
        let machines = Machines::new(bench, program, &bench.peer_scratch)?;
        Ok(Self { machines, saved: Mutex::default(), blueprint: blueprint.clone() })
    }

    fn saved(&self, id: &str) -> MappedMutexGuard<'_, Saved> {
        MutexGuard::map(self.saved.lock(), |all| all.entry(id.to_owned()).or_default())
    }

    fn merge(&self, vm: &Vm) -> Result<Arc<TempDir>> {
        let mut saved = self.saved(&vm.id);
        let base = saved.snapshot.clone().context("the machine has no snapshot")?;
        if let Some(diff) = saved.unmerged.take() {
            let merged = File::options().write(true).open(base.path().join(MEMORY))?;
            let changes = File::open(diff.path().join(MEMORY))?;
            for_each_extent(&changes, |at, bytes| merged.write_all_at(bytes, at))?;
            fs::copy(diff.path().join(STATE), base.path().join(STATE))?;
            // Or its next snapshot would wait for these writes.
            merged.sync_all()?;
            File::open(base.path().join(STATE))?.sync_all()?;
        }
        Ok(base)
    }

    /// Starts `snapshot` as the machine `id`.
    fn load(&self, id: &str, snapshot: Arc<TempDir>) -> Result<()> {
        let mut process = self.machines.take_spare()?;
        process.load(snapshot.path(), self.blueprint.incremental, false)?;
        self.machines.insert(id, process);
        self.saved(id).snapshot = Some(snapshot);
        Ok(())
    }

    fn save_and_run_on(&self, vm: &Vm) -> Result<Arc<TempDir>> {
        self.save(vm, false)?;
        self.machines.get(&vm.id)?.set_state("Resumed")?;
        phase(UNCOUNTED, || self.merge(vm))
    }
}

impl Subject for Firecracker {
    fn create(&self) -> Result<Vm> {
        let id = self.machines.new_name();
        let mut model = Model::new();
        let kernel = self.machines.files.path().join("probe");
        fs::write(&kernel, forkling_guest_kernel::PROBE)?;
        let mut process = self.machines.take_spare()?;
        process.boot(self.blueprint.options.shape, &kernel, None, self.blueprint.incremental)?;
        let answer = Probe::new(process.serial.clone()).ping()?;
        ensure!(answer == model.ping(), "the probe's first answer is wrong");
        self.machines.insert(&id, process);
        Ok(Vm { id, model, filled_pages: 0 })
    }

    fn remove(&self, vm: &Vm) -> Result<()> {
        self.machines.remove(&vm.id);
        self.saved.lock().remove(&vm.id);
        Ok(())
    }

    fn serial(&self, vm: &Vm) -> Result<Box<dyn Stream>> {
        Ok(Box::new(self.machines.get(&vm.id)?.serial.clone()))
    }

    fn save(&self, vm: &Vm, everything: bool) -> Result<()> {
        let mut saved = self.saved(&vm.id);
        // A guest with no earlier snapshot has nothing to differ from.
        let is_full = everything || saved.snapshot.is_none();
        let files = tempfile::tempdir_in(&self.machines.files)?;
        self.machines.get(&vm.id)?.snapshot(if is_full { "Full" } else { "Diff" }, files.path())?;
        if is_full {
            saved.snapshot = Some(files.into())
        } else {
            saved.unmerged = Some(files)
        }
        Ok(())
    }

    fn park(&self, vm: &mut Vm) -> Result<()> {
        if self.saved(&vm.id).parked.is_none() {
            self.save(vm, true)?;
        }
        vm.model = self.saved(&vm.id).parked.get_or_insert_with(|| vm.model.clone()).clone();
        self.machines.remove(&vm.id);
        Ok(())
    }

    fn resume(&self, vm: &Vm) -> Result<()> {
        let snapshot = self.merge(vm)?;
        if self.machines.contains(&vm.id) {
            return self.machines.get(&vm.id)?.set_state("Resumed");
        }
        self.load(&vm.id, snapshot)
    }

    fn fork(&self, vm: &Vm, count: usize, at_once: usize) -> Result<Vec<Vm>> {
        let snapshot = self.save_and_run_on(vm)?;
        let children: Vec<_> =
            (0..count).map(|_| Vm { id: self.machines.new_name(), ..vm.clone() }).collect();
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
        self.save_and_run_on(vm).map(|_| String::new())
    }

    fn rollback(&self, vm: &Vm, _: &str) -> Result<()> {
        let snapshot = self.merge(vm)?;
        phase(UNCOUNTED, || drop(self.machines.remove(&vm.id)));
        self.load(&vm.id, snapshot)
    }

    fn rest(&self) -> Result<()> {
        self.machines.start_ahead(None)
    }

    fn forget(&self) -> Result<()> {
        drop_page_cache(self.machines.files.path())?;
        self.rest()
    }

    fn stored_bytes(&self) -> Result<u64> {
        bytes_in(self.machines.files.path())
    }
}
