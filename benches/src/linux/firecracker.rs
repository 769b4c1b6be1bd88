//! Firecracker with Linux guests. Its processes are ended off the clock, its diffs go straight onto their base file,
//! and its guests share one disk file.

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

use super::kept::KeptTemplate;
use super::python::{eval, run};
use super::side::Side;
use crate::Bench;
use crate::clock::phase;
use crate::files::{bytes_in, copy_sparse};
use crate::firecracker::Machines;
use crate::firecracker::process::{MEMORY, Process};
use crate::row::Figures;
use crate::subject::{Blueprint, Stream};

/// Snapshots name the disk by this relative path, so a process uses the one in the folder that it runs in.
const DISK: &str = "disk";
const BOOT_TIME: Duration = Duration::from_secs(300);

/// The guests of one row.
pub struct Firecracker {
    /// Processes that are no longer needed, and are ended off the clock.
    retired: Vec<Process>,
    pub machines: Machines,
    /// For each guest that has one, the snapshot that only it writes to.
    snapshots: HashMap<String, PathBuf>,
    /// If not, a guest is saved only once, and goes back to where it was first paused.
    pub tracks_dirty_pages: bool,
    /// The snapshot of the warmed template, with its disk. It serves every row.
    template: PathBuf,
}

impl Firecracker {
    pub fn start(bench: &Bench, program: &Path, guest: &Blueprint) -> Result<Self> {
        let version = forkling_guest_kernel::cache::file_key(program)?;
        let kept = KeptTemplate::new(bench, &guest.options, "firecracker", &version)?;
        let template = bench.peer_scratch.join(kept.name());
        let machines = Machines::new(bench, program, &template)?;
        let tracks_dirty_pages = guest.incremental;
        let this =
            Self { retired: Vec::new(), machines, snapshots: HashMap::new(), tracks_dirty_pages, template };
        // A disk that an earlier row's guests wrote to no longer matches the template's memory.
        let disk = this.template.join(DISK);
        if !disk.metadata().and_then(|about| about.modified()).is_ok_and(|at| at == UNIX_EPOCH) {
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
    fn boot(&self, cache: &Cache, options: &CreateOptions) -> Result<()> {
        let Recipe { kernel, linux } = Recipe::of(cache, options)?;
        let linux = linux.context("the template has no Linux")?;
        let shape = options.shape;
        let initrd = self.machines.files.path().join("initrd");
        let kernel = kernel.context("the template has no kernel")?;
        fs::write(&initrd, Recipe::initrd(&kernel)?)?;
        fs::create_dir_all(&self.template)?;
        copy_sparse(&linux.disk.raw, &self.template.join(DISK))?.set_len(shape.disk_bytes)?;

        let mut process = self.machines.take_spare()?;
        let drive = json!({ "drive_id": "d", "path_on_host": DISK, "is_root_device": false, "cache_type": "Writeback" });
        process.call("PUT", "/drives/d", &drive)?;
        process.call("PUT", "/vsock", &json!({ "guest_cid": 3, "uds_path": process.vsock }))?;
        process.boot(shape, &kernel, Some(&initrd), false)?;
        greet(&process, Some("0"))?;
        eval(process.connect(PORT)?, linux.warm_up)?;
        // The guests that share the disk then have nothing of the boot to write back.
        run(process.connect(PORT)?, &["sync"])?;
        process.snapshot("Full", &self.template)
    }

    /// Runs `snapshot` as the machine `guest`.
    fn load(&self, guest: &str, snapshot: &Path, new_identity: bool) -> Result<()> {
        let mut process = self.machines.take_spare()?;
        process.load(snapshot, self.tracks_dirty_pages, true)?;
        phase("greet", || greet(&process, new_identity.then_some(guest)))?;
        self.machines.insert(guest, process);
        Ok(())
    }

    fn load_new(&self, snapshot: &Path) -> Result<String> {
        let guest = self.machines.new_name();
        self.load(&guest, snapshot, true)?;
        Ok(guest)
    }

    /// Pauses the guest and brings its own snapshot up to date. The machine gives that snapshot up.
    fn save(&mut self, guest: &str) -> Result<PathBuf> {
        let (kind, folder) = match self.snapshots.remove(guest) {
            Some(base) if self.tracks_dirty_pages => ("Diff", base),
            _ => ("Full", tempfile::tempdir_in(&self.machines.files)?.keep()),
        };
        self.machines.get(guest)?.snapshot(kind, &folder)?;
        Ok(folder)
    }

    /// The side, if it is Firecracker, for the steps that only that has.
    pub fn of(side: &mut dyn Side) -> Option<&mut Self> {
        (side as &mut dyn Any).downcast_mut()
    }

    /// Gives the side's next guest a disk of its own, as it needs on Firecracker if it writes files.
    pub fn copy_disk_for_next_guest(side: &mut dyn Side) -> Result<()> {
        let Some(Self { machines, template, .. }) = Self::of(side) else { return Ok(()) };
        let folder = machines.files.path().join("own");
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir(&folder)?;
        copy_sparse(&template.join(DISK), &folder.join(DISK))?;
        machines.start_ahead(Some(&folder))
    }
}

/// What Forkling has the agent do after every start. It is tried until the agent listens.
fn greet(process: &Process, new_name: Option<&str>) -> Result<()> {
    let deadline = Instant::now() + BOOT_TIME;
    loop {
        let identity = new_name
            .map(|name| Identity { hostname: format!("vm{name}"), machine_id: format!("{name:0>32}") });
        let unix_nanos = UNIX_EPOCH.elapsed()?.as_nanos().try_into()?;
        let start = Start { unix_nanos, seed: [1; 32], identity, ..Start::default() };
        match process.connect(PORT).and_then(|stream| Ok(client::start(stream, &start)?)) {
            Ok(_) => return Ok(()),
            Err(error) => ensure!(Instant::now() < deadline, error),
        }
        sleep(Duration::from_millis(1));
    }
}

impl Side for Firecracker {
    fn create(&mut self) -> Result<String> {
        self.load_new(&self.template)
    }

    fn remove(&mut self, guest: &str) -> Result<()> {
        self.machines.remove(guest);
        self.snapshots.remove(guest);
        Ok(())
    }

    fn agent(&mut self, guest: &str) -> Result<Box<dyn Stream>> {
        Ok(Box::new(self.machines.get(guest)?.connect(PORT)?))
    }

    fn pause(&mut self, guest: &str) -> Result<()> {
        if !self.tracks_dirty_pages && self.snapshots.contains_key(guest) {
            self.machines.get(guest)?.set_state("Paused")?;
        } else {
            let snapshot = self.save(guest)?;
            self.snapshots.insert(guest.to_owned(), snapshot);
        }
        self.retired.extend(self.machines.remove(guest));
        Ok(())
    }

    fn resume(&mut self, guest: &str) -> Result<()> {
        let snapshot = self.snapshots.get(guest).cloned().context("the machine has no snapshot")?;
        self.load(guest, &snapshot, false)
    }

    fn fork(&mut self, guest: &str) -> Result<String> {
        let snapshot = self.checkpoint(guest)?;
        let child = self.fork_checkpoint(&snapshot)?;
        self.snapshots.insert(child.clone(), snapshot.into());
        Ok(child)
    }

    fn checkpoint(&mut self, guest: &str) -> Result<String> {
        let snapshot = self.save(guest)?;
        self.machines.get(guest)?.set_state("Resumed")?;
        Ok(snapshot.to_string_lossy().into_owned())
    }

    fn fork_checkpoint(&mut self, checkpoint: &str) -> Result<String> {
        self.load_new(checkpoint.as_ref())
    }

    fn rollback(&mut self, guest: &str, checkpoint: &str) -> Result<()> {
        self.retired.extend(self.machines.remove(guest));
        self.load(guest, checkpoint.as_ref(), false)
    }

    fn tidy(&mut self) -> Result<()> {
        self.retired.clear();
        self.machines.start_ahead(None)
    }

    fn caches(&self) -> Result<Figures> {
        let template = self.template.join(MEMORY).metadata()?.len();
        let bytes = template + bytes_in(self.machines.files.path())?;
        Ok(Figures::from([("snapshots_mib".into(), bytes as f64 / f64::from(1 << 20))]))
    }
}
