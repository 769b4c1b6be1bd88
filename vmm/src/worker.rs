//! The daemon's handle on one worker, and the two threads that serve it: the pager and the disk.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use forkling_snapshot::{Handles, Image, Layer, Memory, Plan, Store, Timing, Userfaultfd};
use parking_lot::Mutex;
use tracing::debug_span;

use crate::link::{DiskServer, Flusher, Prepare, Reply, Request, Wires};
use crate::process::Process;
use crate::{Boot, Confinement, Doing, End, Error, MachineSpec, MachineState, Result, other};

const STACK_SIZE: usize = 512 * 1024;

/// What the kernel holds for a worker: its VM, its threads and its page tables.
const KERNEL_BYTES: u64 = 2 << 20;

/// One run of a guest in a worker. Dropping it kills the worker, and the rest of the teardown happens on the
/// worker's own threads.
///
/// [`Stopped::park`](crate::Stopped::park) passes the worker on to a new value. To the old one it has then ended.
pub struct Worker {
    spec: MachineSpec,
    pub(crate) shared: Arc<Shared>,
    wires: Wires,
    /// Whether it was parked, and so holds a guest that has run.
    is_parked: bool,
    /// The process's processor time when the guest started.
    cpu_before: OnceLock<Duration>,
    /// Set, to this run's processor time, when the worker is passed on.
    handed_over: OnceLock<Duration>,
}

pub(crate) struct Shared {
    pub process: Process,
    pub memory: Memory,
    pub disk: DiskServer,
    /// Taken, and left as `None`, once the worker has ended.
    watchers: Mutex<Option<Vec<Watcher>>>,
}

type Watcher = Box<dyn FnOnce() + Send>;

fn stopped() -> End {
    End::Failed("the sandbox was stopped".into())
}

impl Shared {
    /// Calls a worker whose guest may be running, and so may be waiting for its disk.
    pub fn ask(&self, request: &Request) -> Result<Reply> {
        let (reply, _) = self.disk.unblocked(|| self.process.call(request, &[]))?;
        Ok(reply)
    }

    pub fn map(&self, plan: &Plan) -> Result<()> {
        let memfds: Vec<_> = plan.layers.iter().map(Layer::memfd).collect::<Result<_, _>>()?;
        self.process.call_expecting_done(&Request::Map(plan.ops.clone()), &memfds)
    }
}

impl Worker {
    pub(crate) fn prepare(
        store: &Store,
        child: Child,
        [control, disk]: [UnixStream; 2],
        wires: Wires,
        prepare: Prepare,
        fds: &[BorrowedFd<'_>],
    ) -> Result<Self> {
        let process = Process::new(child, control, &prepare.spec)?;
        let (Reply::Prepared { address, tracks_writes }, handles) = process.call(&prepare, fds)? else {
            return Err(process.unexpected_reply());
        };
        let mut handles = handles.into_iter();
        let (Some(pagemap), Some(mem), userfaultfd) = (handles.next(), handles.next(), handles.next()) else {
            return Err(process.unexpected_reply());
        };
        let userfaultfd = userfaultfd.map(|fd| Userfaultfd { fd, tracks_writes });
        let handles = Handles { address, pagemap, mem, userfaultfd };
        let memory = Memory::new(store, process.id.clone(), prepare.spec.memory, handles);
        let watchers = Mutex::new(Some(Vec::new()));
        let shared = Arc::new(Shared { process, memory, disk: DiskServer::new(store), watchers });
        let worker = Self::new(prepare.spec, shared, wires, false);
        if prepare.lazy {
            worker.serve("pager", |shared| Ok(shared.memory.serve(shared.process.pidfd.as_fd())?))?;
        }
        worker.serve("disk", move |shared| shared.disk.serve(&disk))?;
        Ok(worker)
    }

    fn new(spec: MachineSpec, shared: Arc<Shared>, wires: Wires, is_parked: bool) -> Self {
        Self { spec, shared, wires, is_parked, cpu_before: OnceLock::new(), handed_over: OnceLock::new() }
    }

    /// Ends this run of a stopped guest, and returns the value for the next.
    pub(crate) fn hand_over(&self) -> Result<Self> {
        let (wires, [console, network]) = Wires::new()?;
        // First, so that whoever sees a stream close learns that the run is over.
        let used = self.cpu_time();
        self.handed_over.get_or_init(|| used);
        self.unhalt();
        let next = Self::new(self.spec.clone(), self.shared.clone(), wires, true);
        if let Some(watchers) = &mut *self.shared.watchers.lock() {
            watchers.clear();
        }
        self.shared.process.post(&Request::Park, &[console.as_fd(), network.as_fd()])?;
        Ok(next)
    }

    pub(crate) fn is_handed_over(&self) -> bool {
        self.handed_over.get().is_some()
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

    /// The machine that the worker has built.
    pub fn spec(&self) -> &MachineSpec {
        &self.spec
    }

    /// The worker's process id. It may name another process once the worker has ended.
    pub fn pid(&self) -> i32 {
        self.shared.process.pid.as_raw_pid()
    }

    /// The far end of the guest's serial port. It reaches its end when the worker does.
    pub fn console(&self) -> &Arc<UnixStream> {
        &self.wires.console
    }

    /// The far end of the guest's network card, with one frame in each message.
    pub fn network(&self) -> &Arc<OwnedFd> {
        &self.wires.network
    }

    /// The guest's memory, to measure it and to learn from it.
    pub fn memory(&self) -> &Memory {
        &self.shared.memory
    }

    /// About how much RAM the host would get back if the worker ended, apart from layers.
    pub fn own_bytes(&self) -> u64 {
        self.shared.memory.private_bytes() + KERNEL_BYTES
    }

    /// The most that its next seal can add to the store, of memory and disk together.
    pub fn unsealed_bytes(&self) -> u64 {
        self.shared.memory.private_bytes() + self.shared.disk.written_bytes()
    }

    /// Has `flusher` serve the guest's flushes for the rest of this run, and those that it has asked for already.
    pub fn flush_through(&self, flusher: Arc<dyn Flusher>) {
        self.shared.disk.set_flusher(flusher);
    }

    /// Flushes what a guest that has ended left in its disk's cache.
    pub fn flush_leftovers(&self) {
        if !self.shared.disk.is_flushed() {
            self.shared.disk.flush();
        }
    }

    /// The disk as a guest that has ended left it.
    pub fn final_disk(&self) -> Image {
        self.shared.disk.seal()
    }

    /// From now on, a window of zeros that the guest touches gets a huge page, if the host has them.
    pub fn allow_huge_pages(&self) {
        // A worker that does not hear this has ended.
        let _ = self.shared.process.post(&Request::HugePages, &[]);
    }

    /// Says whether the kernel is to kill this worker before any other when memory runs out.
    pub fn set_expendable(&self, expendable: bool) {
        let score = if expendable { "1000" } else { crate::confine::OOM_SCORE };
        // Where this is refused, the kernel only chooses less well.
        self.shared.process.id.with(|pid| std::fs::write(format!("/proc/{pid}/oom_score_adj"), score).ok());
    }

    /// Spares later seals the pages that the guest has stopped writing, unless there are at most `spared`.
    pub fn mark_cold_pages(&self, spared: usize) -> Result<()> {
        self.check_not_waiting()?;
        Ok(self.shared.memory.mark_cold_pages(spared)?)
    }

    /// Why the guest is waiting for a page from a bucket that fails, if it is.
    pub fn waiting(&self) -> Option<String> {
        self.shared.memory.retry.cause().or_else(|| self.shared.disk.retry.cause())
    }

    /// A guest that waits for a page cannot be stopped until it has it.
    pub(crate) fn check_not_waiting(&self) -> Result<()> {
        self.waiting().map_or(Ok(()), |cause| Err(Error::Waiting(cause)))
    }

    /// What its threads have used, the guest's own time included. It stops rising when the worker ends.
    pub fn cpu_time(&self) -> Duration {
        let before = self.cpu_before.get().copied().unwrap_or_default();
        let so_far = || self.shared.process.clock.read().saturating_sub(before);
        self.handed_over.get().copied().unwrap_or_else(so_far)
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
        match self.shared.ask(&Request::IdleTime)? {
            Reply::IdleTime(time) => Ok(time),
            _ => Err(self.shared.process.unexpected_reply()),
        }
    }

    /// Boots a kernel on `disk`, in a worker that has not run. Returns without waiting for the guest.
    pub fn boot(&self, boot: Boot, disk: Image) -> Result<()> {
        let Boot { kernel, initrd, command_line } = boot;
        let request = Request::Boot { initrd: initrd.into(), command_line, disk_size: disk.size() };
        self.shared.disk.insert(disk);
        self.shared.process.call_expecting_done(&request, &[kernel.as_fd()])
    }

    /// Makes this worker, which has not run, a standby for `memory` and for images that descend from it.
    pub fn stand_by(&self, memory: &Image) -> Result<()> {
        let runs = self.shared.memory.load(memory, Timing::Ahead, |plan| self.shared.map(plan))?;
        self.shared.process.call_expecting_done(&Request::Prefault(runs), &[])
    }

    /// Turns to images with the same contents as the last seal's, while the guest does not run. If this fails,
    /// it must not run again.
    pub fn adopt(&self, memory: &Image, disk: &Image) -> Result<()> {
        self.shared.memory.adopt(memory);
        self.shared.disk.insert(disk.clone());
        self.shared.memory.settle(|plan| self.shared.map(plan))
    }

    /// Whether this worker was parked with exactly `memory`.
    pub fn is_parked_with(&self, memory: &Image) -> bool {
        self.is_parked && self.shared.memory.holds(memory)
    }

    /// Starts a saved guest, sharing the images' pages until it writes them. A parked worker takes only the
    /// guest that it was parked with. `meanwhile` runs while the worker restores it, and may [`Self::connect`].
    pub fn restore(
        &self,
        state: MachineState,
        memory: &Image,
        disk: &Image,
        meanwhile: impl FnOnce(),
    ) -> Result<()> {
        let Shared { process, memory: guest, disk: guest_disk, .. } = &*self.shared;
        let _phase = debug_span!("restore");
        self.unhalt();
        self.cpu_before.get_or_init(|| process.clock.read());
        guest_disk.insert(disk.clone());
        let prefault = if !self.is_parked {
            guest.load(memory, Timing::Now, |plan| self.shared.map(plan))?
        } else if guest.holds(memory) {
            Vec::new()
        } else {
            return Err(other("it holds other memory")).doing("resume a guest in its parked worker");
        };
        let request = Request::Restore { prefault, sections: state.sections, disk_size: disk.size() };
        match process.call_with(&request, &[], meanwhile)? {
            (Reply::Done, _) => Ok(()),
            _ => Err(process.unexpected_reply()),
        }
    }

    /// A stream to a vsock port of the guest. It ends at once if nothing listens there, or the worker is gone.
    pub fn connect(&self, port: u32) -> Result<UnixStream> {
        self.open_stream(port, false)
    }

    /// The same for a stream that stays open for as long as the guest runs, and so does not show that it is in use.
    pub fn connect_in_background(&self, port: u32) -> Result<UnixStream> {
        self.open_stream(port, true)
    }

    fn open_stream(&self, port: u32, is_background: bool) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair().doing("create a socket to a guest")?;
        if !self.is_handed_over() {
            self.shared.process.post_unchecked(&Request::Connect { port, is_background }, &[theirs.as_fd()]);
        }
        Ok(ours)
    }

    pub(crate) fn probe_confinement(&self, layer: &Layer, others: [i32; 2]) -> Result<Confinement> {
        let process = &self.shared.process;
        match process.call(&Request::ProbeConfinement(others), &[layer.memfd()?])? {
            (Reply::Probed(found), _) => Ok(found),
            _ => Err(process.unexpected_reply()),
        }
    }

    /// Stops all its threads at once, until [`Self::unhalt`]. That is far less work for the host than ending it.
    /// It can still be stopped and sealed, and runs only for as long as it takes to answer.
    pub fn halt(&self) {
        if !self.is_handed_over() {
            self.shared.process.set_halted(true);
        }
    }

    /// Lets its threads run again after [`Self::halt`].
    pub fn unhalt(&self) {
        self.shared.process.set_halted(false);
    }

    /// Ends the worker without waiting for it to go.
    pub fn kill(&self) {
        if !self.is_handed_over() {
            self.shared.process.kill(stopped());
        }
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
        let Some(watchers) = &mut *self.shared.watchers.lock() else { return false };
        watchers.push(Box::new(watcher));
        true
    }

    /// True from before the worker's streams close, so whoever saw one close can learn why.
    pub fn has_exited(&self) -> bool {
        let Shared { process, memory, .. } = &*self.shared;
        self.is_handed_over()
            || process.end.get().is_some()
            || process.has_unsolicited_message()
            || memory.is_gone()
    }

    /// Whether the worker is gone and has been seen to. Unlike [`Self::has_exited`], it makes no system call.
    pub fn is_reaped(&self) -> bool {
        self.shared.watchers.lock().is_none()
    }

    /// Waits until the worker process is gone, and says why it is.
    pub fn wait(&self) -> End {
        if self.is_handed_over() { stopped() } else { self.shared.process.wait() }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}
