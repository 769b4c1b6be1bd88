//! One running virtual machine: its worker, console, network link and agent.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use forkling_net::{Link, Policy};
use forkling_protocol::{Capacity, FailureKind, Identity, Reply, Request, Start, client};
use forkling_snapshot::{Checkpoint, Image, Store};
use forkling_vmm::{Boot, End, MachineState, Stopped, Worker};
use parking_lot::Mutex;

use super::console::ConsoleLog;
use super::surroundings::Hold;
use super::{Attachment, Saved, SealTarget, adapter, files_only};
use crate::host::probe_file;
use crate::util::random_bytes;
use crate::{Error, ErrorKind, Recipe, Result, SandboxId};

/// Ample for 64 GiB on the emulated host.
pub(crate) const BOOT_TIME: Duration = Duration::from_secs(600);
/// What a boot and its seal take at most, page structures aside.
pub(crate) const BOOT_MEMORY: u64 = 768 << 20;

/// Ample for a busy guest on the emulated host, whose pages all come from disk.
const GREETING_TIME: Duration = Duration::from_secs(120);
/// A guest's clock is behind by as long as its greeting took to reach it. After this long it is set again.
const STALE_GREETING: Duration = Duration::from_millis(100);

/// Dropping it ends the guest.
pub(crate) struct Vm {
    pub worker: Arc<Worker>,
    pub console: Arc<ConsoleLog>,
    pub link: Arc<Link>,
    /// False for the probe guest.
    pub has_agent: bool,
    pub(super) mounts: Vec<Attachment>,
    /// The certificate that the guest is to trust.
    pub(super) authority: Mutex<Option<String>>,
    /// Known once the agent has answered.
    pub(super) agent_version: OnceLock<u32>,
}

fn identity(hostname: &str) -> Identity {
    // Made from the name, which is random, so that it stays the same when the sandbox boots anew.
    let machine_id = hex::encode(&blake3::hash(hostname.as_bytes()).as_bytes()[..16]);
    Identity { hostname: hostname.to_owned(), machine_id }
}

impl Vm {
    /// Runs a saved machine, and returns once its agent answers. With `hostname`, it becomes a new sandbox.
    /// `meanwhile` is called while the worker restores it.
    pub(super) fn restore(
        &self,
        machine: MachineState,
        checkpoint: &Checkpoint,
        hostname: Option<&str>,
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut greeting = Ok(None);
        let mut mounting = Ok(Vec::new());
        let mut sent_at = Instant::now();
        self.worker.restore(machine, &checkpoint.memory, &checkpoint.disk, || {
            // Before the greeting, whose hooks may use them.
            mounting = self.request_mounts();
            sent_at = Instant::now();
            greeting = self
                .send_greeting(hostname, Some(&checkpoint.disk))
                .and_then(|stream| meanwhile().map(|()| stream));
        })?;
        let greeting = greeting?;
        self.serve_mounts(mounting?)?;
        self.await_greeting(greeting)?;
        if sent_at.elapsed() > STALE_GREETING {
            self.await_greeting(self.send_greeting(None, Some(&checkpoint.disk))?)?;
        }
        Ok(())
    }

    /// Boots `kernel`, or else the probe guest. Returns once the agent, if there is one, answers.
    pub fn boot(&self, kernel: Option<&Path>, disk: Image, hostname: &str) -> Result<()> {
        let initrd = kernel.filter(|_| self.has_agent).map(Recipe::initrd).transpose()?.unwrap_or_default();
        let kernel =
            kernel.map_or_else(probe_file, |path| File::open(path).map_err(Error::on_file("open", path)))?;
        self.worker
            .boot(Boot { kernel, initrd, command_line: Recipe::COMMAND_LINE.to_owned() }, disk.clone())?;
        // The greeting starts the guest's boot programs, which may use its mounts.
        self.once_listening(|| self.serve_mounts(self.request_mounts()?))?;
        self.once_listening(|| {
            let greeting = self.send_greeting(Some(hostname), Some(&disk))?;
            greeting.iter().try_for_each(|it| it.set_read_timeout(Some(BOOT_TIME))).map_err(Error::failed)?;
            self.await_greeting(greeting)
        })
    }

    /// A guest that boots refuses connections until its agent listens.
    fn once_listening(&self, ask: impl Fn() -> Result<()>) -> Result<()> {
        let deadline = Instant::now() + BOOT_TIME;
        while let Err(error) = ask() {
            if error.kind() == ErrorKind::Invalid || self.worker.has_exited() || Instant::now() > deadline {
                return Err(error);
            }
            sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    fn request_mounts(&self) -> Result<Vec<UnixStream>> {
        self.mounts.iter().map(|mount| mount.request(&self.worker)).collect()
    }

    fn serve_mounts(&self, streams: Vec<UnixStream>) -> Result<()> {
        self.mounts.iter().zip(streams).try_for_each(|(mount, stream)| {
            mount
                .serve(stream, GREETING_TIME)
                .map_err(|error| error.during(format_args!("cannot mount {}", mount.point.path)))
        })
    }

    /// To be held from before the guest is stopped until it is sealed.
    pub fn hold_mounts(&self) -> Option<Hold> {
        if self.mounts.is_empty() { None } else { Hold::new(&self.worker) }
    }

    /// Refuses the proxy's authority for an agent that would not install it.
    pub fn check_authority(&self, is_needed: bool) -> Result<()> {
        let advice = "build its template again, or use `forkling resume --reboot`";
        let refusal = || conflict!("the agent that it booted with has no secrets or header rules; {advice}");
        if is_needed && self.agent_version.get() == Some(&1) { Err(refusal()) } else { Ok(()) }
    }

    /// Changes the rules of a guest that runs.
    pub fn set_policy(&self, policy: Policy, authority: Option<String>) -> Result<()> {
        self.link.set_policy(policy);
        let is_new = std::mem::replace(&mut *self.authority.lock(), authority.clone()) != authority;
        if is_new { self.await_greeting(self.send_greeting(None, None)?) } else { Ok(()) }
    }

    /// A stream to the agent that gives up after `timeout` of silence.
    pub fn agent(&self, timeout: Option<Duration>) -> Result<UnixStream> {
        let mut stream = self.worker.connect(forkling_protocol::PORT)?;
        if self.agent_version.get() == Some(&1) {
            stream = adapter::for_version_1(stream, Arc::downgrade(&self.worker)).map_err(Error::failed)?;
        }
        stream.set_read_timeout(timeout).map_err(Error::failed)?;
        Ok(stream)
    }

    /// Has the agent, if there is one, set the clock, reseed the kernel, take on `hostname` and take up new room.
    fn send_greeting(&self, hostname: Option<&str>, disk: Option<&Image>) -> Result<Option<UnixStream>> {
        if !self.has_agent {
            return Ok(None);
        }
        let mut stream = self.agent(Some(GREETING_TIME))?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let start = Start {
            unix_nanos: now.as_nanos().try_into().unwrap_or(u64::MAX),
            seed: random_bytes(),
            identity: hostname.map(identity),
            capacity: disk
                .map(|disk| Capacity { memory: self.worker.spec().memory_ranges(), disk_bytes: disk.size() }),
            mounts: self.mounts.iter().map(|mount| mount.point.clone()).collect(),
            authority: self.authority.lock().clone(),
        };
        // If this fails, so does the wait for the answer.
        let _ = client::send(&mut stream, Request::Start(start));
        Ok(Some(stream))
    }

    fn await_greeting(&self, greeting: Option<UnixStream>) -> Result<()> {
        let Some(mut stream) = greeting else { return Ok(()) };
        let _phase = tracing::debug_span!("greet");
        let cause = match client::receive(&mut stream, |_| {}) {
            Ok(Reply::Started(started)) => {
                self.agent_version.get_or_init(|| started.version);
                return self.check_authority(self.authority.lock().is_some());
            }
            Ok(_) => forkling_protocol::Error::Unexpected,
            Err(error) => error,
        };
        Err(failed!("its agent did not answer: {cause}"))
    }

    /// Succeeds if the guest has taken up all that its machine has, and could take up more disk, or with `memory` more of both.
    pub fn check_growth(&self, memory: bool) -> Result<()> {
        ensure!(self.has_agent, invalid!("a probe guest keeps its size"));
        client::perform(self.agent(Some(BOOT_TIME))?, Request::Growth { memory }).map_err(|error| match error {
            forkling_protocol::Error::Failed(failure) if failure.kind == FailureKind::Unsupported => conflict!(
                "the kernel or the agent that it booted with cannot do that; `forkling resume --reboot` gives it the present ones"
            ),
            other => failed!("its guest has not taken up all its memory and disk: {other}"),
        })
    }

    /// Runs Python that leaves in memory what the first commands will need.
    pub fn warm_up(&self, code: &str) -> Result<()> {
        // Without the sync, every sandbox would write out the same cached blocks, and store them.
        let code = format!("{code}\n__import__('os').sync()");
        let cause =
            match client::eval(self.agent(Some(BOOT_TIME))?, &code, |_| {}).map(|outcome| outcome.error) {
                Ok(None) => return Ok(()),
                Ok(Some(exception)) => format!("{}: {}", exception.name, exception.value),
                Err(error) => error.to_string(),
            };
        Err(failed!("its Python did not start: {cause}"))
    }

    /// Turns what the stopped guest has written into a checkpoint. `owner` is whose identity its memory holds.
    pub fn seal(
        &self,
        store: &Store,
        stopped: &mut Stopped<'_>,
        target: &SealTarget,
        owner: Option<&SandboxId>,
    ) -> Result<Arc<Checkpoint>> {
        let (machine, memory, disk) = stopped.seal(target.destination)?;
        let state = Saved { owner: owner.cloned(), has_agent: self.has_agent }.encode(Some(machine));
        Ok(store.checkpoint(memory, disk, state))
    }

    /// Seals the disk alone, with all that the guest has written to its files. The guest runs on.
    pub fn seal_files(&self, store: &Store) -> Result<Arc<Checkpoint>> {
        self.while_frozen(|| Ok(files_only(store, self.worker.stop()?.seal_disk(), self.has_agent)))
    }

    /// Runs `work` while the disk has all that the guest has written to its files.
    pub fn while_frozen<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        ensure!(self.has_agent, invalid!("a probe guest has no files"));
        let freeze = |frozen| {
            let done = client::perform(self.agent(Some(GREETING_TIME))?, Request::Freeze { frozen });
            done.map_err(|error| failed!("its agent did not get the disk ready: {error}"))
        };
        let result = freeze(true).and_then(|()| work());
        if self.worker.has_exited() { result } else { freeze(false).and(result) }
    }

    /// Ends a guest that failed with `error`. If it had ended by itself, that is the better explanation.
    pub fn abandon(&self, error: Error) -> Error {
        let end = self.worker.kill_unless_ended();
        self.console.keep_for(end.map_or(error, |end| Error::failed(self.explain(&end))))
    }

    /// Why the guest ended, in its own words if it had any.
    pub fn explain(&self, end: &End) -> String {
        let last_words = if matches!(end, End::Failed(_)) { None } else { self.last_words() };
        last_words.unwrap_or_else(|| end.to_string())
    }

    /// What its kernel or its agent said if it gave up. Both then ask for a reset.
    pub fn last_words(&self) -> Option<String> {
        let tail = self.console.tail();
        let tail = String::from_utf8_lossy(&tail);
        let last = |marker: &str, lead: &str| {
            let line = tail.rsplit_once(marker)?.1.lines().next()?;
            Some(format!("{lead}: {:.300}", line.trim()))
        };
        last("Kernel panic - not syncing:", "the guest's kernel panicked")
            .or_else(|| last("forkling-agent:", "the guest's agent failed"))
    }
}
