//! Starts worker processes.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;

use forkling_snapshot::{Layer, Store, UserfaultfdSource};
use kvm_ioctls::Kvm;

use crate::confine::{Cgroup, Confinement};
use crate::cpu::{Baseline, CpuModel, HostCpu};
use crate::link::{Prepare, Wires};
use crate::{Doing, MachineSpec, Result, Worker, other};

type SpawnRequest = (UnixStream, mpsc::SyncSender<io::Result<Child>>);

/// Starts workers on this host's KVM. Dropping the launcher kills every worker it started.
pub struct Launcher {
    store: Store,
    kvm: OwnedFd,
    host: HostCpu,
    /// The processor that new guests get.
    model: CpuModel,
    paging: Option<UserfaultfdSource>,
    has_cgroups: bool,
    spawn_requests: mpsc::Sender<SpawnRequest>,
}

impl Launcher {
    /// Opens `/dev/kvm` and examines the host's processor.
    ///
    /// `program`, given `arguments`, must call [`worker_main`](crate::worker_main) and be this same build.
    /// Without `paging`, workers load their memory eagerly. With `baseline`, new guests get only its
    /// features.
    pub fn new(
        store: &Store,
        program: PathBuf,
        arguments: Vec<OsString>,
        paging: Option<UserfaultfdSource>,
        baseline: Option<Baseline>,
    ) -> Result<Self> {
        let host = HostCpu::examine(&Kvm::new().doing("open /dev/kvm")?)?;
        let model =
            baseline.map_or_else(|| Ok(host.offered()), |baseline| host.offered().reduced_to(baseline))?;
        let kvm = std::fs::File::options().read(true).write(true).open("/dev/kvm").doing("open /dev/kvm")?;

        let has_cgroups = Cgroup::is_delegated();

        // A worker dies with the thread that started it, not with the process. So one lasting thread does.
        let (spawn_requests, queue) = mpsc::channel::<SpawnRequest>();
        let spawner = move || {
            for (socket, answer) in queue {
                let mut command = Command::new(&program);
                command.arg0("forkling").args(&arguments).env_clear().current_dir("/");
                // In its own group, a worker does not get the Ctrl-C that asks the daemon to pause it.
                command.process_group(0);
                command.stdin(OwnedFd::from(socket)).stdout(Stdio::null()).stderr(Stdio::null());
                let _ = answer.send(command.spawn());
            }
        };
        thread::Builder::new().name("launcher".into()).spawn(spawner).doing("start the launcher thread")?;
        Ok(Self { store: store.clone(), kvm: kvm.into(), host, model, paging, has_cgroups, spawn_requests })
    }

    /// Whether workers get their pages through userfaultfd, rather than before the guest starts.
    pub fn is_lazy(&self) -> bool {
        self.paging.is_some()
    }

    /// The machine for a guest that is to boot.
    pub fn spec(&self, vcpus: u8, memory: u64) -> Result<MachineSpec> {
        MachineSpec { vcpus, memory, cpu: self.model.clone() }.validated()
    }

    /// The machine on which this host continues a guest that was saved on `saved`.
    pub fn adopt(&self, saved: &MachineSpec) -> Result<MachineSpec> {
        Ok(MachineSpec { vcpus: saved.vcpus, memory: saved.memory, cpu: self.host.adopt(&saved.cpu)? })
    }

    /// The nearest machine that this host has, for a guest that [`Self::adopt`] refuses. It may well crash there.
    pub fn approximate(&self, saved: &MachineSpec) -> MachineSpec {
        MachineSpec { vcpus: saved.vcpus, memory: saved.memory, cpu: self.host.approximate(&saved.cpu) }
    }

    /// Has a new worker attempt what its confinement forbids, also against the daemon and another worker.
    pub fn try_confinement(&self) -> Result<Confinement> {
        let spec = self.spec(1, MachineSpec::MIN_MEMORY)?;
        let worker = self.launch(&spec)?;
        let sibling = self.launch(&spec)?;
        let others = [rustix::process::getpid().as_raw_pid(), sibling.pid()];
        let found = worker.probe_confinement(&Layer::empty(&self.store)?, others);
        worker.kill_unless_ended();
        sibling.kill_unless_ended();
        Ok(Confinement { cgroup: self.has_cgroups, ..found? })
    }

    /// Returns a worker whose machine is built and waits for a guest.
    pub fn launch(&self, spec: &MachineSpec) -> Result<Worker> {
        let pair = || UnixStream::pair().doing("create a socket for a worker");
        let (control, their_control) = pair()?;
        let (disk, their_disk) = pair()?;
        let (wires, [their_console, their_network]) = Wires::new()?;
        let (answer, answered) = mpsc::sync_channel(1);
        let _ = self.spawn_requests.send((their_control, answer));
        let child = answered.recv().map_err(other).flatten().doing("start a worker process")?;

        let mut fds: Vec<BorrowedFd<'_>> =
            vec![self.kvm.as_fd(), their_disk.as_fd(), their_console.as_fd(), their_network.as_fd()];
        if let Some(UserfaultfdSource::Device(device)) = &self.paging {
            fds.push(device.as_fd());
        }
        let prepare = Prepare {
            spec: spec.clone(),
            msr_indices: self.host.msrs.clone(),
            lazy: self.is_lazy(),
            daemon: rustix::process::getpid().as_raw_pid(),
        };
        Worker::prepare(&self.store, child, [control, disk], wires, prepare, &fds)
    }
}
