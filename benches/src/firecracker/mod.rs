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
use forkling_engine::Recipe;
use forkling_guest_kernel::probe::{Model, Probe};
use parking_lot::Mutex;
use process::Process;
use rustix::fs::{SeekFrom, seek};
use serde_json::json;
use tempfile::{TempDir, TempPath};

use crate::Bench;
use crate::clock::{Sample, UNCOUNTED, phase};
use crate::subject::{Blueprint, Stream, Subject, Vm, bytes_in, drop_page_cache};

/// A snapshot's two files. Diffs are merged into them in place, which only guests that are gone or that
/// have their own copy of those pages could notice.
struct Snapshot {
    state: TempPath,
    memory: TempPath,
}

#[derive(Default)]
struct Machine {
    process: Option<Process>,
    snapshot: Option<Arc<Snapshot>>,
    /// The probe's state in `snapshot`, once parked.
    parked: Option<Model>,
    /// A diff that has yet to be merged.
    unmerged: Option<Snapshot>,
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

    fn set_state(&self, vm: &Vm, state: &str) -> Result<()> {
        self.with_process(vm, |process| process.call("PATCH", "/vm", &json!({ "state": state })))
    }

    /// Pauses the guest and snapshots it. A guest with no earlier snapshot has nothing to differ from.
    fn snapshot(&self, vm: &Vm, full: bool) -> Result<()> {
        let machine = self.machine(&vm.id);
        let full = full || machine.lock().snapshot.is_none();
        let file = || TempPath::try_from_path(self.folder.path().join(self.name()));
        let files = Snapshot { state: file()?, memory: file()? };
        let request = json!({
            "snapshot_type": if full { "Full" } else { "Diff" },
            "snapshot_path": &*files.state,
            "mem_file_path": &*files.memory,
        });
        phase("snapshot", || {
            self.set_state(vm, "Paused")?;
            self.with_process(vm, |process| process.call("PUT", "/snapshot/create", &request))
        })?;
        if full {
            machine.lock().snapshot = Some(files.into())
        } else {
            machine.lock().unmerged = Some(files)
        }
        Ok(())
    }

    fn merge(&self, vm: &Vm) -> Result<Arc<Snapshot>> {
        let machine = self.machine(&vm.id);
        let mut machine = machine.lock();
        let base = machine.snapshot.clone().context("the machine has no snapshot")?;
        if let Some(diff) = machine.unmerged.take() {
            let merged = File::options().write(true).open(&base.memory)?;
            copy_data(&File::open(&diff.memory)?, &merged)?;
            fs::write(&base.state, fs::read(&diff.state)?)?;
            // Or its next snapshot would wait for these writes.
            merged.sync_all()?;
            File::open(&base.state)?.sync_all()?;
        }
        Ok(base)
    }

    /// Starts `snapshot` as the machine `id`.
    fn load(&self, id: &str, snapshot: Arc<Snapshot>) -> Result<()> {
        let mut process = self.process()?;
        let request = json!({
            "snapshot_path": &*snapshot.state,
            "mem_backend": { "backend_type": "File", "backend_path": &*snapshot.memory },
            "track_dirty_pages": self.blueprint.incremental,
            "resume_vm": true,
        });
        phase("load", || process.call("PUT", "/snapshot/load", &request))?;
        let machine = self.machine(id);
        let mut machine = machine.lock();
        machine.process = Some(process);
        machine.snapshot = Some(snapshot);
        Ok(())
    }

    fn boot(&self) -> Result<Process> {
        let shape = self.blueprint.options.shape;
        let kernel = self.folder.path().join("probe");
        fs::write(&kernel, forkling_guest_kernel::PROBE)?;
        let source = json!({ "kernel_image_path": kernel, "boot_args": Recipe::COMMAND_LINE });
        let mut process = self.process()?;
        let machine = json!({
            "vcpu_count": shape.cpus,
            "mem_size_mib": shape.memory_bytes >> 20,
            "track_dirty_pages": self.blueprint.incremental,
        });
        process.call("PUT", "/machine-config", &machine)?;
        process.call("PUT", "/boot-source", &source)?;
        process.call("PUT", "/actions", &json!({ "action_type": "InstanceStart" }))?;
        Ok(process)
    }
}

/// Copies all but the holes, each part to its own offset.
fn copy_data(from: &File, to: &File) -> Result<()> {
    let mut offset = 0;
    let mut buffer = vec![0; 1 << 20];
    while let Ok(start) = seek(from, SeekFrom::Data(offset)) {
        let len = usize::try_from(seek(from, SeekFrom::Hole(start))? - start)?.min(buffer.len());
        from.read_exact_at(&mut buffer[..len], start)?;
        to.write_all_at(&buffer[..len], start)?;
        offset = start + len as u64;
    }
    Ok(())
}

impl Subject for Firecracker {
    fn create(&self) -> Result<Vm> {
        let id = self.name();
        let mut model = Model::new();
        let process = self.boot()?;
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
            return self.set_state(vm, "Resumed");
        }
        self.load(&vm.id, snapshot)
    }

    fn fork(&self, vm: &Vm, count: usize, at_once: usize) -> Result<Vec<Vm>> {
        self.snapshot(vm, false)?;
        self.set_state(vm, "Resumed")?;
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
        self.set_state(vm, "Resumed")?;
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
