//! A running guest: its worker and console, how it is started from a checkpoint, and how it is sealed.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use forkling_net::Link;
use forkling_protocol::{Identity, Reply, Request, Start, client};
use forkling_snapshot::{Checkpoint, Image, Store};
use forkling_vmm::{Boot, End, MachineState, Section, Sections, Stopped, Worker};
use parking_lot::Mutex;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::catalog::Record;
use crate::console::ConsoleLog;
use crate::engine::Core;
use crate::monitor::Activity;
use crate::runtime::{Runtime, Task};
use crate::{Error, Recipe, Result, SandboxId, Shape, State, Traffic};

const SECTION: &str = "sandbox";
/// Stands in place of the machine's sections where only the disk was kept.
const FILES_ONLY: &str = "files-only";
const VERSION: u32 = 1;

/// Ample for a busy guest on the emulated host, whose pages all come from disk.
const GREETING_TIME: Duration = Duration::from_secs(120);
/// A guest's clock is behind by as long as its greeting took to reach it. After this long it is set again.
const STALE_GREETING: Duration = Duration::from_millis(100);

/// Ample for 64 GiB on the emulated host.
pub(crate) const BOOT_TIME: Duration = Duration::from_secs(600);

/// How many cold pages are left for seals to compare. A guest that was sealed while it ran is likely to be
/// again, with somebody waiting. A pause waits far longer for the disk.
const SPARED_AT_A_SEAL: usize = 64;
const SPARED_AT_A_START: usize = 1024;

/// The engine's part of a checkpoint's state.
#[derive(Serialize, Deserialize)]
struct Saved {
    /// Whose identity the guest's memory holds. A template's is nobody's.
    owner: Option<SandboxId>,
    has_agent: bool,
}

pub(crate) struct Guest {
    pub worker: Arc<Worker>,
    pub console: Arc<ConsoleLog>,
    pub link: Arc<Link>,
    pub has_agent: bool,
    /// The part of its processor time that has been booked.
    pub charged: Mutex<Duration>,
    pub activity: Mutex<Activity>,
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
    let sections: Vec<Section> = postcard::from_bytes(state)
        .map_err(|error| Error::failed(format!("the checkpoint's state cannot be read: {error}")))?;
    let is_files_only = sections.iter().any(|section| section.name == FILES_ONLY);
    let mut sections = Sections::new(sections);
    let saved = sections.take(SECTION, VERSION).map_err(Error::failed)?;
    if is_files_only {
        return sections.take(FILES_ONLY, VERSION).map(|()| (saved, None)).map_err(Error::failed);
    }
    let mut machine = MachineState::from_sections(sections)?;
    machine.spec = core.runtime.pool.launcher.adopt(&machine.spec)?;
    Ok((saved, Some(machine)))
}

/// A checkpoint that boots Linux on `disk`.
pub(crate) fn files_only(store: &Store, disk: Image) -> Arc<Checkpoint> {
    let saved = Saved { owner: None, has_agent: true };
    let sections = vec![Section::encode(FILES_ONLY, VERSION, &()), Section::encode(SECTION, VERSION, &saved)];
    store.checkpoint(
        Image::zeros(0),
        disk,
        postcard::to_stdvec(&sections).expect("plain data always encodes"),
    )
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
                let identity = (owner.as_ref() != Some(id)).then(|| identity(id.as_str()));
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
            None => {
                meanwhile(guest)?;
                guest.boot_linux(Recipe::default_kernel(&core.cache)?, checkpoint.disk.clone(), id.as_str())
            }
        };
        let started = |guest: Arc<Self>| {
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

    /// Runs `work` while the guest's disk is whole by itself. It has no journal, so at other times it is not.
    pub fn while_frozen<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.has_agent {
            return Err(Error::invalid("a probe guest has no files"));
        }
        let freeze = |frozen| {
            let done = client::perform(self.agent(Some(GREETING_TIME))?, Request::Freeze { frozen });
            done.map_err(|error| Error::failed(format!("its agent did not get the disk ready: {error}")))
        };
        let result = freeze(true).and_then(|()| work());
        if self.worker.has_exited() { result } else { freeze(false).and(result) }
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

    pub fn seal(
        &self,
        store: &Store,
        stopped: &mut Stopped<'_>,
        owner: Option<&SandboxId>,
        files_only: bool,
    ) -> Result<Arc<Checkpoint>> {
        let (mut sections, memory, disk) = if files_only {
            (vec![Section::encode(FILES_ONLY, VERSION, &())], Image::zeros(0), stopped.seal_disk())
        } else {
            stopped.seal().map(|(machine, memory, disk)| (machine.into_sections(), memory, disk))?
        };
        sections.push(Section::encode(
            SECTION,
            VERSION,
            &Saved { owner: owner.cloned(), has_agent: self.has_agent },
        ));
        Ok(store.checkpoint(memory, disk, postcard::to_stdvec(&sections).expect("plain data always encodes")))
    }

    /// Seals a guest that is to run on, and lets it.
    pub fn seal_briefly(&self, core: &Core, owner: Option<&SandboxId>) -> Result<Arc<Checkpoint>> {
        let checkpoint = self.seal(&core.store, &mut self.worker.stop_briefly()?, owner, false)?;
        core.runtime.follow_up(&self.worker, Task::MarkColdPages { spared: SPARED_AT_A_SEAL });
        Ok(checkpoint)
    }

    /// Notes that it is being given a request. What the first one uses is made ready for later starts.
    pub fn note_request(&self, runtime: &Runtime) {
        self.note_activity();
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
        let state = if matches!(end, End::Failed(_)) { State::Interrupted } else { State::Exited };
        let tail = self.console.tail();
        let tail = String::from_utf8_lossy(&tail);
        let last = |marker: &str| {
            let line = tail.rsplit_once(marker)?.1.lines().next()?;
            Some(line.trim().chars().take(300).collect::<String>())
        };
        let reason = match (state, last("Kernel panic - not syncing:"), last("forkling-agent:")) {
            (State::Exited, Some(panic), _) => format!("the guest's kernel panicked: {panic}"),
            (State::Exited, None, Some(failure)) => format!("the guest's agent failed: {failure}"),
            _ => end.to_string(),
        };
        (state, reason)
    }
}
