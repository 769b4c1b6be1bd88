//! A running guest: its worker and console, and how it is started from a checkpoint.

mod seal;
mod state;

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use forkling_net::Link;
use forkling_protocol::{Identity, Reply, Request, Start, client};
use forkling_snapshot::{Checkpoint, Image};
use forkling_vmm::{Boot, End, MachineState, Worker};
use parking_lot::Mutex;
use rustix::rand::{GetRandomFlags, getrandom};
pub(crate) use seal::Sealed;
pub(crate) use state::{Saved, files_only};

use crate::catalog::Record;
use crate::console::ConsoleLog;
use crate::engine::Core;
use crate::monitor::Activity;
use crate::policy::Progress;
use crate::runtime::{Runtime, Task};
use crate::storage::{Compaction, DiskJournal};
use crate::template::probe_file;
use crate::{Error, Recipe, Result, Settings, Shape, State, Traffic};

/// Ample for a busy guest on the emulated host, whose pages all come from disk.
const GREETING_TIME: Duration = Duration::from_secs(120);
/// A guest's clock is behind by as long as its greeting took to reach it. After this long it is set again.
const STALE_GREETING: Duration = Duration::from_millis(100);

/// Ample for 64 GiB on the emulated host.
pub(crate) const BOOT_TIME: Duration = Duration::from_secs(600);

/// How many cold pages are left for a pause to compare, which waits far longer for the disk.
const SPARED_AT_A_START: usize = 1024;

pub(crate) struct Guest {
    pub worker: Arc<Worker>,
    pub console: Arc<ConsoleLog>,
    pub link: Arc<Link>,
    pub has_agent: bool,
    /// The part of its processor time that has been booked.
    pub charged: Mutex<Duration>,
    pub activity: Mutex<Activity>,
    pub progress: Mutex<Progress>,
    /// Set once it is a sandbox's guest.
    pub journal: OnceLock<Arc<DiskJournal>>,
    /// What its next seal turns to, if that is done by then.
    compaction: Mutex<Option<Arc<Compaction>>>,
    /// Whether it has been given a request since it started.
    was_asked: AtomicBool,
}

pub(crate) fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // Requests of up to 256 bytes are never cut short or interrupted.
    getrandom(&mut bytes, GetRandomFlags::empty()).expect("the kernel has getrandom");
    bytes
}

pub(crate) fn identity(hostname: &str) -> Identity {
    // Made from the name, which is random, so that it stays the same when the sandbox boots anew.
    let machine_id = hex::encode(&blake3::hash(hostname.as_bytes()).as_bytes()[..16]);
    Identity { hostname: hostname.to_owned(), machine_id }
}

/// Decodes a checkpoint's state, and fits the machine, if one was kept, to this host.
fn decode(core: &Core, state: &[u8]) -> Result<(Saved, Option<MachineState>)> {
    let (saved, mut machine) = Saved::decode(state)?;
    if let Some(machine) = &mut machine {
        machine.spec = core.runtime.pool.launcher.adopt(&machine.spec)?;
    }
    Ok((saved, machine))
}

fn await_greeting(mut stream: UnixStream) -> Result<()> {
    let _phase = tracing::debug_span!("greet");
    match client::receive(&mut stream, |_| {}) {
        Ok(Reply::Started(_)) => Ok(()),
        other => Err(Error::failed(format!(
            "its agent did not answer: {}",
            other.err().unwrap_or(forkling_protocol::Error::Unexpected)
        ))),
    }
}

impl Guest {
    /// A worker that has yet to boot or restore, with its console and network watched.
    pub fn new(core: &Core, worker: Worker, has_agent: bool, traffic: &Traffic) -> Result<Self> {
        let console = core.consoles.watch(&worker)?;
        let log = console.clone();
        let link =
            core.network.attach(worker.network().clone(), traffic.narrowing()?, move |line| log.note(line));
        let link =
            link.map_err(|error| Error::failed(format!("cannot connect a guest to the network: {error}")))?;
        Ok(Self {
            worker: worker.into(),
            console,
            link,
            has_agent,
            charged: Mutex::default(),
            activity: Mutex::default(),
            progress: Mutex::default(),
            journal: OnceLock::new(),
            compaction: Mutex::default(),
            was_asked: AtomicBool::new(false),
        })
    }

    /// Succeeds if this host could start the checkpoint.
    pub fn check(core: &Core, checkpoint: &Checkpoint) -> Result<()> {
        decode(core, &checkpoint.state).map(drop)
    }

    /// The same for a state from outside, which must also be the machine that its sizes and its shape claim.
    pub fn check_foreign(core: &Core, state: &[u8], [memory, disk]: [u64; 2], shape: Shape) -> Result<()> {
        let (_, machine) = decode(core, state).map_err(Error::invalid)?;
        let is_alike = machine.map_or(memory == 0, |MachineState { spec, .. }| {
            (spec.vcpus().into(), spec.memory(), memory)
                == (shape.cpus, shape.memory_bytes, shape.memory_bytes)
        });
        (is_alike && disk == shape.disk_bytes).then_some(()).ok_or_else(|| {
            Error::invalid(format!("its machine does not have {shape}, as its description says"))
        })
    }

    /// Runs `checkpoint` as the sandbox `id`, and returns once the guest may be given commands.
    /// `meanwhile` is called while the guest starts, unless that fails first. It is called again if a cached
    /// worker fails, and another takes its place.
    pub fn start(
        core: &Core,
        checkpoint: &Checkpoint,
        record: &Record,
        meanwhile: impl FnMut(&Arc<Self>) -> Result<()>,
    ) -> Result<Arc<Self>> {
        Self::launch(core, checkpoint, record, true, meanwhile)
    }

    /// Runs a copy that is only to be read. It has no network and keeps its identity, so no hook changes its files.
    pub fn start_hidden(
        core: &Core,
        checkpoint: &Checkpoint,
        shape: Shape,
        meanwhile: impl FnMut(&Arc<Self>) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let mut settings = Settings::default();
        settings.traffic.deny_out.push(Traffic::EVERYWHERE.to_owned());
        Self::launch(core, checkpoint, &Record::hidden(checkpoint, shape, settings), false, meanwhile)
    }

    fn launch(
        core: &Core,
        checkpoint: &Checkpoint,
        record: &Record,
        takes_identity: bool,
        mut meanwhile: impl FnMut(&Arc<Self>) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let (runtime, _starting) = (&core.runtime, core.runtime.starting());
        let (Saved { owner, has_agent }, machine) = decode(core, &checkpoint.state)?;
        let spec = match &machine {
            Some(machine) => machine.spec.clone(),
            None => runtime.pool.spec(record.shape)?,
        };
        let id = &record.id;
        let new = |worker| Self::new(core, worker, has_agent, &record.settings.traffic).map(Arc::new);
        let mut run = |guest: &Arc<Self>| match machine.clone() {
            Some(machine) => {
                let identity = (takes_identity && owner.as_ref() != Some(id)).then(|| identity(id.as_str()));
                let (mut begun, mut sent_at) = (Ok(None), Instant::now());
                guest.worker.restore(machine, &checkpoint.memory, &checkpoint.disk, || {
                    sent_at = Instant::now();
                    begun = guest
                        .send_greeting(identity)
                        .and_then(|greeting| meanwhile(guest).map(|()| greeting));
                })?;
                begun?.map_or(Ok(()), await_greeting)?;
                if sent_at.elapsed() > STALE_GREETING {
                    guest.send_greeting(None)?.map_or(Ok(()), await_greeting)?;
                }
                Ok(())
            }
            None if !has_agent => {
                meanwhile(guest).and_then(|()| guest.boot_probe(probe_file()?, checkpoint.disk.clone()))
            }
            None => {
                meanwhile(guest)?;
                guest.boot_linux(Recipe::default_kernel(&core.cache)?, checkpoint.disk.clone(), id.as_str())
            }
        };
        let started = |guest: Arc<Self>| {
            *guest.compaction.lock() = core.storage.compactor.inherit(checkpoint);
            if checkpoint.id() != record.checkpoint.id {
                guest.progress.lock().note_activity();
            }
            runtime.pool.expect(&spec);
            runtime.follow_up(&guest.worker, Task::MarkColdPages { spared: SPARED_AT_A_START });
            Ok(guest)
        };
        if let Some(worker) = runtime.claim(id, &spec, checkpoint) {
            let guest = new(worker)?;
            match run(&guest) {
                Ok(()) => return started(guest),
                Err(error) if guest.worker.has_exited() => tracing::debug!("a cached worker failed: {error}"),
                Err(error) => return Err(guest.abandon(error)),
            }
        }
        let guest = new(runtime.pool.take(&spec)?)?;
        run(&guest).map_err(|error| guest.abandon(error))?;
        started(guest)
    }

    /// Returns once the agent answers.
    pub fn boot_linux(&self, kernel: File, disk: Image, hostname: &str) -> Result<()> {
        self.worker.boot(
            Boot { kernel, initrd: Recipe::initrd(), command_line: Recipe::COMMAND_LINE.to_owned() },
            disk,
        )?;
        // The guest refuses connections until the agent listens.
        let deadline = Instant::now() + BOOT_TIME;
        while let Err(error) = self.send_greeting(Some(identity(hostname)))?.map_or(Ok(()), await_greeting) {
            if self.worker.has_exited() || Instant::now() > deadline {
                return Err(error);
            }
            sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    pub fn boot_probe(&self, kernel: File, disk: Image) -> Result<()> {
        let command_line = Recipe::COMMAND_LINE.to_owned();
        Ok(self.worker.boot(Boot { kernel, initrd: Vec::new(), command_line }, disk)?)
    }

    /// A stream to the agent that gives up after `patience` of silence.
    pub fn agent(&self, patience: Option<Duration>) -> Result<UnixStream> {
        let stream = self.worker.connect(forkling_protocol::PORT)?;
        stream.set_read_timeout(patience).map_err(Error::failed)?;
        Ok(stream)
    }

    /// Has the agent, if there is one, set the clock, reseed the kernel and take on `identity`.
    fn send_greeting(&self, identity: Option<Identity>) -> Result<Option<UnixStream>> {
        if !self.has_agent {
            return Ok(None);
        }
        let mut stream = self.agent(Some(GREETING_TIME))?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let start = Start {
            unix_nanos: now.as_nanos().try_into().unwrap_or(u64::MAX),
            seed: random_bytes(),
            identity,
        };
        // If this fails, so does the wait for the answer.
        let _ = client::send(&mut stream, Request::Start(start));
        Ok(Some(stream))
    }

    /// Notes that it is being given a request. What the first one uses is made ready for later starts.
    pub fn note_request(&self, runtime: &Runtime) {
        self.note_activity();
        self.progress.lock().note_activity();
        runtime.watch_growth(&self.worker);
        if !self.was_asked.swap(true, Ordering::Relaxed) {
            runtime.follow_up(&self.worker, Task::Learn);
        }
    }

    /// Ends a guest that failed with `error`. If it had ended by itself, that is the better explanation.
    pub fn abandon(&self, error: Error) -> Error {
        let end = self.worker.kill_unless_ended();
        self.console.keep_for(end.map_or(error, |end| Error::failed(self.explain(&end).1)))
    }

    /// The state that a sandbox is left in by `end`, and the reason.
    pub fn explain(&self, end: &End) -> (State, String) {
        match end {
            End::Failed(_) => (State::Interrupted, end.to_string()),
            _ => (State::Exited, self.last_words().unwrap_or_else(|| end.to_string())),
        }
    }

    /// What its kernel or its agent said if it gave up. Both then ask for a reset.
    pub fn last_words(&self) -> Option<String> {
        let tail = self.console.tail();
        let tail = String::from_utf8_lossy(&tail);
        let last = |marker: &str| {
            let line = tail.rsplit_once(marker)?.1.lines().next()?;
            Some(line.trim().chars().take(300).collect::<String>())
        };
        let panic =
            last("Kernel panic - not syncing:").map(|panic| format!("the guest's kernel panicked: {panic}"));
        panic
            .or_else(|| last("forkling-agent:").map(|failure| format!("the guest's agent failed: {failure}")))
    }
}
