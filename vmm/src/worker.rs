//! The daemon's handle on one worker, and the two threads that serve it: the pager and the disk.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use forkling_snapshot::{
    Draft, Handles, Image, Layer, MapOp, Memory, MemoryStats, Plan, Sealed, Store, Userfaultfd,
};
use parking_lot::Mutex;
use tracing::{Span, debug_span};

use crate::error::{Doing, Error, Result};
use crate::link::{DiskServer, Prepare, Reply, Request};
use crate::process::Process;
use crate::{Boot, Confinement, End, MachineSpec, MachineState};

const STACK_SIZE: usize = 512 * 1024;

/// Dropping it kills the worker. The rest of the teardown happens on the worker's own threads.
pub struct Worker {
    spec: MachineSpec,
    shared: Arc<Shared>,
    console: Arc<UnixStream>,
    network: Arc<OwnedFd>,
}

struct Shared {
    process: Process,
    memory: Memory,
    disk: DiskServer,
    /// Taken, and left as `None`, once the worker has ended.
    watchers: Mutex<Option<Vec<Watcher>>>,
}

type Watcher = Box<dyn FnOnce() + Send>;

fn memfds(plan: &Plan) -> Result<Vec<BorrowedFd<'_>>> {
    Ok(plan.layers.iter().map(Layer::memfd).collect::<Result<_, _>>()?)
}

impl Worker {
    pub(crate) fn prepare(
        store: &Store,
        child: Child,
        [control, disk, console]: [UnixStream; 3],
        network: OwnedFd,
        prepare: Prepare,
        fds: &[BorrowedFd<'_>],
    ) -> Result<Self> {
        let process = Process::new(child, control, &prepare.spec)?;
        let (Reply::Prepared { address, tracks_writes }, handles) = process.call(&prepare, fds)? else {
            return Err(process.nonsense());
        };
        let mut handles = handles.into_iter();
        let (Some(pagemap), Some(mem), userfaultfd) = (handles.next(), handles.next(), handles.next()) else {
            return Err(process.nonsense());
        };
        let userfaultfd = userfaultfd.map(|fd| Userfaultfd { fd, tracks_writes });
        let memory = Memory::new(
            store,
            process.pid,
            prepare.spec.memory,
            Handles { address, pagemap, mem, userfaultfd },
        );
        let shared = Arc::new(Shared {
            process,
            memory,
            disk: DiskServer::new(store),
            watchers: Some(Vec::new()).into(),
        });
        let worker = Self { spec: prepare.spec, shared, console: console.into(), network: network.into() };
        if prepare.lazy {
            worker.serve("pager", |shared| Ok(shared.memory.serve(shared.process.pidfd.as_fd())?))?;
        }
        worker.serve("disk", move |shared| shared.disk.serve(&disk))?;
        Ok(worker)
    }

    /// Runs `work` until the worker is gone. If it fails, the guest never gets its page or its answer.
    fn serve(&self, name: &str, work: impl Fn(&Shared) -> Result<()> + Send + 'static) -> Result<()> {
        let shared = self.shared.clone();
        let spawned = thread::Builder::new().name(name.into()).stack_size(STACK_SIZE).spawn(move || {
            // A worker that is dying fails the pager too, and knows better why.
            if let Err(error) = work(&shared)
                && !shared.memory.is_gone()
            {
                shared.process.kill(End::Failed(error.to_string()));
            }
            shared.process.wait();
            let watchers = shared.watchers.lock().take();
            watchers.into_iter().flatten().for_each(|watcher| watcher());
        });
        spawned.map(drop).doing("start a thread for a worker")
    }

    pub fn spec(&self) -> &MachineSpec {
        &self.spec
    }

    pub fn pid(&self) -> i32 {
        self.shared.process.pid.as_raw_pid()
    }

    /// The far end of the guest's serial port. It reaches its end when the worker does.
    pub fn console(&self) -> &Arc<UnixStream> {
        &self.console
    }

    /// The far end of the guest's network card, with one frame in each message.
    pub fn network(&self) -> &Arc<OwnedFd> {
        &self.network
    }

    pub fn memory_stats(&self) -> Result<MemoryStats> {
        Ok(self.shared.memory.stats()?)
    }

    /// Why the guest is waiting for a page from a bucket that fails, if it is.
    pub fn waiting(&self) -> Option<String> {
        self.shared.memory.patience.cause().or_else(|| self.shared.disk.patience.cause())
    }

    /// A guest that waits for a page cannot be stopped until it has it.
    fn check_not_waiting(&self) -> Result<()> {
        self.waiting().map_or(Ok(()), |cause| Err(Error::Waiting(cause)))
    }

    /// What its threads have used, the guest's own time included. It stops rising when the worker ends.
    pub fn cpu_time(&self) -> Duration {
        self.shared.process.clock.read()
    }

    /// Whether one of its threads has work at this instant, though perhaps no processor.
    pub fn is_runnable(&self) -> bool {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.pid())).into_iter().flatten().flatten();
        threads
            .filter_map(|thread| std::fs::read_to_string(thread.path().join("stat")).ok())
            .any(|stat| stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with(['R', 'D'])))
    }

    /// How long the guest has had no stream from the host and no TCP connection to the outside.
    pub fn time_without_connections(&self) -> Result<Duration> {
        let Shared { process, disk, .. } = &*self.shared;
        match disk.unblocked(|| process.call(&Request::Silence, &[]))? {
            (Reply::Silence(time), _) => Ok(time),
            _ => Err(process.nonsense()),
        }
    }

    pub fn boot(&self, boot: Boot, disk: Image) -> Result<()> {
        let Boot { kernel, initrd, command_line } = boot;
        let request = Request::Boot { initrd: initrd.into(), command_line, disk_size: disk.size() };
        self.shared.disk.insert(disk);
        self.shared.process.perform(&request, &[kernel.as_fd()])
    }

    /// Starts a saved guest, sharing the images' pages until it writes them.
    /// `meanwhile` runs while the worker restores it, and may [`Self::connect`].
    pub fn restore(
        &self,
        state: MachineState,
        memory: &Image,
        disk: &Image,
        meanwhile: impl FnOnce(),
    ) -> Result<()> {
        let Shared { process, memory: guest, disk: guest_disk, .. } = &*self.shared;
        let _phase = debug_span!("restore");
        guest_disk.insert(disk.clone());
        let mut plan = guest.load(memory)?;
        if !guest.is_lazy() {
            process.perform(&Request::Map(std::mem::take(&mut plan.ops)), &memfds(&plan)?)?;
            guest.patch(&plan)?;
        }
        let request = Request::Restore { ops: std::mem::take(&mut plan.ops), sections: state.sections };
        match process.call_with(&request, &memfds(&plan)?, meanwhile)? {
            (Reply::Done, _) => Ok(()),
            _ => Err(process.nonsense()),
        }
    }

    /// Stops the guest. It runs again when the result is dropped.
    pub fn stop(&self) -> Result<Stopped<'_>> {
        self.check_not_waiting()?;
        self.stop_with(Draft::default())
    }

    /// The same for a guest that is to run on: what can be copied before the stop, is.
    pub fn stop_briefly(&self) -> Result<Stopped<'_>> {
        self.check_not_waiting()?;
        let mut draft = Draft::default();
        self.shared.memory.precopy(&mut draft)?;
        self.stop_with(draft)
    }

    fn stop_with(&self, mut draft: Draft) -> Result<Stopped<'_>> {
        let (_standing, _phase) = (debug_span!("stopped"), debug_span!("stop"));
        let (Reply::Stopped { sections, released }, _) =
            self.shared.disk.unblocked(|| self.shared.process.call(&Request::Stop, &[]))?
        else {
            return Err(self.shared.process.nonsense());
        };
        self.shared.memory.released(&released, &mut draft);
        Ok(Stopped {
            worker: self,
            state: MachineState { spec: self.spec.clone(), sections },
            draft,
            sealed: None,
            _standing,
        })
    }

    /// A stream to a vsock port of the guest. It ends at once if nothing listens there, or the worker is gone.
    pub fn connect(&self, port: u32) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair().doing("create a socket to a guest")?;
        self.shared.process.offer(&Request::Connect(port), &[theirs.as_fd()]);
        Ok(ours)
    }

    pub(crate) fn try_to_get_out(&self, others: [i32; 2]) -> Result<Confinement> {
        let Shared { process, memory, .. } = &*self.shared;
        let layer = memory.seal(Draft::default())?.layer;
        match process.call(&Request::Try(others), &[layer.memfd()?])? {
            (Reply::Tried(found), _) => Ok(found),
            _ => Err(process.nonsense()),
        }
    }

    /// Stops all its threads for good, which is far less work for the host than ending it.
    pub fn halt(&self) {
        // This fails only if the worker is already gone.
        let _ = rustix::process::pidfd_send_signal(&self.shared.process.pidfd, rustix::process::Signal::STOP);
    }

    /// Ends the worker without waiting for it to go.
    pub fn kill(&self) {
        self.shared.process.kill(End::Failed("the sandbox was stopped".into()));
    }

    /// Ends the worker and waits for it to go. Returns its own reason, if it had one.
    pub fn kill_unless_ended(&self) -> Option<End> {
        let ended = self.has_exited();
        if !ended {
            self.kill();
        }
        Some(self.wait()).filter(|_| ended)
    }

    /// Has `watcher` called on another thread when the worker is gone. Returns false if it already is.
    pub fn when_ended(&self, watcher: impl FnOnce() + Send + 'static) -> bool {
        self.shared.watchers.lock().as_mut().map(|watchers| watchers.push(Box::new(watcher))).is_some()
    }

    /// True from before the worker's streams close, so whoever saw one close can learn why.
    pub fn has_exited(&self) -> bool {
        let Shared { process, memory, .. } = &*self.shared;
        process.end.get().is_some() || process.has_spoken_unasked() || memory.is_gone()
    }

    /// Waits until the worker process is gone, and says why it is.
    pub fn wait(&self) -> End {
        self.shared.process.wait()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A guest that stands still. Dropping this lets it run on, unless its worker was killed meanwhile.
pub struct Stopped<'a> {
    worker: &'a Worker,
    state: MachineState,
    draft: Draft,
    sealed: Option<Sealed>,
    _standing: Span,
}

impl Stopped<'_> {
    /// Captures the machine's state, its memory and its disk. On failure the guest has lost nothing.
    pub fn seal(&mut self) -> Result<(MachineState, Image, Image)> {
        let Shared { process, memory, disk, .. } = &*self.worker.shared;
        let _phase = debug_span!("seal");
        let sealed = memory.seal(std::mem::take(&mut self.draft));
        // Once the worker is reaped, its number may name some other process, whose memory was read.
        if memory.is_gone() {
            return Err(Error::Ended(process.wait()));
        }
        let sealed = self.sealed.insert(sealed?);
        Ok((self.state.clone(), sealed.image.clone(), disk.seal()))
    }

    /// Captures the disk alone.
    pub fn seal_disk(&self) -> Image {
        self.worker.shared.disk.seal()
    }

    fn run_on(&self) -> Result<()> {
        let Shared { process, memory, .. } = &*self.worker.shared;
        let mut unawaited = Vec::new();
        if let Some(sealed) = &self.sealed {
            let _phase = debug_span!("settle");
            memory.settle(sealed, |plan| {
                // The pager must not act before a new mapping is made. Nothing has to wait for the rest.
                if plan.ops.iter().any(|op| matches!(op, MapOp::Map { .. })) {
                    return process.perform(&Request::Map(plan.ops.clone()), &memfds(plan)?);
                }
                unawaited.clone_from(&plan.ops);
                Ok(())
            })?;
        }
        process.post(&Request::Start(unawaited), &[])
    }
}

impl Drop for Stopped<'_> {
    fn drop(&mut self) {
        let process = &self.worker.shared.process;
        if process.end.get().is_none()
            && let Err(error) = self.run_on()
        {
            process.kill(End::Failed(error.to_string()));
        }
    }
}
