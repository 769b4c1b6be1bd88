//! Firecracker with Linux guests, and every benefit of the doubt: its process is started ahead and ended later, it
//! runs without seccomp or logs, its diffs go straight onto their base file, and its guests share one disk file.

use std::any::Any;
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use forkling_engine::{Cache, CreateOptions, Recipe};
use forkling_protocol::{Identity, PORT, Start, client};
use serde_json::json;
use tempfile::TempDir;

use super::kept::KeptTemplate;
use super::python::{eval, run};
use super::side::{Figures, Side};
use crate::Bench;
use crate::clock::phase;
use crate::files::{bytes_in, copy_sparse};
use crate::firecracker::process::{MEMORY, Process};
use crate::subject::{Blueprint, Stream};

/// Snapshots name the disk by this relative path, so a process uses the one in the folder that it runs in.
const DISK: &str = "disk";
const BOOT_TIME: Duration = Duration::from_secs(300);

#[derive(Default)]
struct Machine {
    process: Option<Process>,
    /// The snapshot that only this machine writes to.
    snapshot: Option<PathBuf>,
}

/// The guests of one row.
pub struct Firecracker {
    machines: HashMap<String, Machine>,
    spare: Option<Process>,
    /// Processes that are no longer needed, and are ended off the clock.
    retired: Vec<Process>,
    names: u64,
    tracks_dirty_pages: bool,
    program: PathBuf,
    /// The snapshot of the warmed template, with its disk. It serves every row.
    template: PathBuf,
    files: TempDir,
    sockets: TempDir,
}

impl Firecracker {
    pub fn start(bench: &Bench, program: &Path, guest: &Blueprint) -> Result<Self> {
        let version = forkling_guest_kernel::cache::file_key(program)?;
        let kept = KeptTemplate::new(bench, &guest.options, "firecracker", &version)?;
        let mut this = Self {
            machines: HashMap::new(),
            spare: None,
            retired: Vec::new(),
            names: 0,
            tracks_dirty_pages: guest.incremental,
            program: program.to_owned(),
            template: bench.peer_scratch.join(kept.name()),
            files: tempfile::tempdir_in(&bench.peer_scratch)?,
            sockets: tempfile::tempdir_in(&bench.sockets)?,
        };
        // A disk that an earlier row's guests wrote to no longer matches the template's memory.
        let disk = this.template.join(DISK);
        let is_untouched =
            disk.metadata().and_then(|about| about.modified()).is_ok_and(|at| at == UNIX_EPOCH);
        if !is_untouched {
            if !kept.restore(&this.template)? {
                eprintln!("forkling: booting Firecracker's template");
                this.boot(&Cache::new(&bench.cache)?, &guest.options)?;
                kept.save(&this.template)?;
            }
            File::open(&disk)?.set_modified(UNIX_EPOCH)?;
        }
        Ok(this)
    }

    /// Boots and warms the template as Forkling does its own, and snapshots it.
    fn boot(&mut self, cache: &Cache, options: &CreateOptions) -> Result<()> {
        let Recipe { kernel, linux } = Recipe::of(cache, options)?;
        let linux = linux.context("the template has no Linux")?;
        let shape = options.shape;
        let initrd = self.files.path().join("initrd");
        fs::write(&initrd, Recipe::initrd())?;
        fs::create_dir_all(&self.template)?;
        copy_sparse(&linux.disk.raw, &self.template.join(DISK))?.set_len(shape.disk_bytes)?;

        let mut process = self.take_process()?;
        let drive = json!({ "drive_id": "d", "path_on_host": DISK, "is_root_device": false, "cache_type": "Writeback" });
        process.call("PUT", "/drives/d", &drive)?;
        process.call("PUT", "/vsock", &json!({ "guest_cid": 3, "uds_path": process.vsock }))?;
        process.boot(shape, &kernel.context("the template has no kernel")?, Some(&initrd), false)?;
        greet(&process, Some("0"))?;
        eval(process.connect(PORT)?, linux.warm_up)?;
        // The guests that share the disk then have nothing of the boot to write back.
        run(process.connect(PORT)?, &["sync"])?;
        process.snapshot("Full", &self.template)
    }

    fn new_name(&mut self) -> String {
        self.names += 1;
        self.names.to_string()
    }

    fn new_folder(&mut self) -> Result<PathBuf> {
        let name = self.new_name();
        let folder = self.files.path().join(name);
        fs::create_dir(&folder)?;
        Ok(folder)
    }

    fn start_process(&mut self, folder: &Path) -> Result<Process> {
        let name = self.new_name();
        Process::start(&self.program, folder, &self.sockets.path().join(name))
    }

    fn take_process(&mut self) -> Result<Process> {
        match self.spare.take() {
            Some(process) => Ok(process),
            None => phase("start process", || self.start_process(&self.template.clone())),
        }
    }

    fn machine(&mut self, guest: &str) -> &mut Machine {
        self.machines.entry(guest.to_owned()).or_default()
    }

    pub fn process(&mut self, guest: &str) -> Result<&mut Process> {
        self.machine(guest).process.as_mut().context("the machine has no process")
    }

    fn retire(&mut self, guest: &str) {
        let process = self.machine(guest).process.take();
        self.retired.extend(process);
    }

    /// Runs `snapshot` as the machine `guest`.
    fn load(&mut self, guest: &str, snapshot: &Path, new_identity: bool) -> Result<()> {
        let mut process = self.take_process()?;
        process.load(snapshot, self.tracks_dirty_pages, true)?;
        phase("greet", || greet(&process, new_identity.then_some(guest)))?;
        self.machine(guest).process = Some(process);
        Ok(())
    }

    fn load_new(&mut self, snapshot: &Path) -> Result<String> {
        let guest = self.new_name();
        self.load(&guest, snapshot, true)?;
        Ok(guest)
    }

    /// Pauses the guest and brings its own snapshot up to date. The machine gives that snapshot up.
    fn save(&mut self, guest: &str) -> Result<PathBuf> {
        let (kind, folder) = match self.machine(guest).snapshot.take() {
            Some(base) if self.tracks_dirty_pages => ("Diff", base),
            _ => ("Full", self.new_folder()?),
        };
        self.process(guest)?.snapshot(kind, &folder)?;
        Ok(folder)
    }

    /// Whether a guest goes back to where it was first paused. That spares its loads the tracking of dirty pages.
    pub fn saves_only_once(&self) -> bool {
        !self.tracks_dirty_pages
    }

    /// The side, if it is Firecracker, for the steps that only that has.
    pub fn of(side: &mut dyn Side) -> Option<&mut Self> {
        (side as &mut dyn Any).downcast_mut()
    }

    /// Gives the next guest that starts a disk of its own, as it needs if it writes files.
    pub fn copy_disk_for_next_guest(&mut self) -> Result<()> {
        let folder = self.files.path().join("own");
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir(&folder)?;
        copy_sparse(&self.template.join(DISK), &folder.join(DISK))?;
        self.spare = Some(self.start_process(&folder)?);
        Ok(())
    }
}

/// What Forkling has the agent do after every start. It is tried until the agent listens.
fn greet(process: &Process, new_name: Option<&str>) -> Result<()> {
    let deadline = Instant::now() + BOOT_TIME;
    loop {
        let identity = new_name
            .map(|name| Identity { hostname: format!("vm{name}"), machine_id: format!("{name:0>32}") });
        let unix_nanos = UNIX_EPOCH.elapsed()?.as_nanos().try_into()?;
        let start = Start { unix_nanos, seed: [1; 32], identity };
        match process.connect(PORT).and_then(|stream| Ok(client::start(stream, &start)?)) {
            Ok(_) => return Ok(()),
            Err(error) => ensure!(Instant::now() < deadline, error),
        }
        sleep(Duration::from_millis(1));
    }
}

impl Side for Firecracker {
    fn create(&mut self) -> Result<String> {
        self.load_new(&self.template.clone())
    }

    fn remove(&mut self, guest: &str) -> Result<()> {
        self.machines.remove(guest);
        Ok(())
    }

    fn agent(&mut self, guest: &str) -> Result<Box<dyn Stream>> {
        Ok(Box::new(self.process(guest)?.connect(PORT)?))
    }

    fn pause(&mut self, guest: &str) -> Result<()> {
        if self.saves_only_once() && self.machine(guest).snapshot.is_some() {
            self.process(guest)?.set_state("Paused")?;
        } else {
            let snapshot = self.save(guest)?;
            self.machine(guest).snapshot = Some(snapshot);
        }
        self.retire(guest);
        Ok(())
    }

    fn resume(&mut self, guest: &str) -> Result<()> {
        let snapshot = self.machine(guest).snapshot.clone().context("the machine has no snapshot")?;
        self.load(guest, &snapshot, false)
    }

    fn fork(&mut self, guest: &str) -> Result<String> {
        let snapshot = self.save(guest)?;
        self.process(guest)?.set_state("Resumed")?;
        let child = self.load_new(&snapshot)?;
        self.machine(&child).snapshot = Some(snapshot);
        Ok(child)
    }

    fn checkpoint(&mut self, guest: &str) -> Result<String> {
        let snapshot = self.save(guest)?;
        self.process(guest)?.set_state("Resumed")?;
        Ok(snapshot.to_string_lossy().into_owned())
    }

    fn fork_checkpoint(&mut self, checkpoint: &str) -> Result<String> {
        self.load_new(checkpoint.as_ref())
    }

    fn rollback(&mut self, guest: &str, checkpoint: &str) -> Result<()> {
        self.retire(guest);
        self.load(guest, checkpoint.as_ref(), false)
    }

    fn tidy(&mut self) -> Result<()> {
        self.retired.clear();
        self.spare = Some(self.take_process()?);
        Ok(())
    }

    fn caches(&self) -> Result<Figures> {
        let template = self.template.join(MEMORY).metadata()?.len();
        let bytes = template + bytes_in(self.files.path())?;
        Ok(Figures::from([("snapshots_mib".into(), bytes as f64 / f64::from(1 << 20))]))
    }
}
