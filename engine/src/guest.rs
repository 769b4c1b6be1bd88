//! A running guest: its worker and console, how it is started from a checkpoint, and how it is sealed.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forkling_protocol::{Identity, Start, client};
use forkling_snapshot::{Checkpoint, Store};
use forkling_vmm::{End, MachineState, Section, Sections, Stopped, Worker};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::console::ConsoleLog;
use crate::engine::Core;
use crate::{Error, Result, SandboxId, State};

const SECTION: &str = "sandbox";
const VERSION: u32 = 1;

/// Ample for a busy guest on the emulated host, whose pages all come from disk.
const GREETING_TIME: Duration = Duration::from_secs(120);

/// The engine's part of a checkpoint's state.
#[derive(Serialize, Deserialize)]
struct Saved {
    /// Whose identity the guest's memory holds. A template's is nobody's.
    owner: Option<SandboxId>,
    has_agent: bool,
}

pub(crate) struct Guest {
    pub worker: Worker,
    pub console: Arc<ConsoleLog>,
    pub has_agent: bool,
}

pub(crate) fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // Requests of up to 256 bytes are never cut short or interrupted.
    getrandom(&mut bytes, GetRandomFlags::empty()).expect("the kernel has getrandom");
    bytes
}

pub(crate) fn identity(hostname: &str) -> Identity {
    Identity { hostname: hostname.to_owned(), machine_id: hex::encode(random_bytes::<16>()) }
}

/// Decodes a checkpoint's state, and fits the machine to this host.
fn decode(core: &Core, checkpoint: &Checkpoint) -> Result<(Saved, MachineState)> {
    let sections = postcard::from_bytes(&checkpoint.state).map_err(|error| {
        Error::failed(format!("the state in checkpoint {} cannot be read: {error}", checkpoint.id()))
    })?;
    let mut sections = Sections::new(sections);
    let saved = sections.take(SECTION, VERSION).map_err(Error::failed)?;
    let mut machine = MachineState::from_sections(sections)?;
    machine.spec = core.pool.launcher.adopt(&machine.spec)?;
    Ok((saved, machine))
}

impl Guest {
    /// Succeeds if this host could start the checkpoint.
    pub fn check(core: &Core, checkpoint: &Checkpoint) -> Result<()> {
        decode(core, checkpoint).map(drop)
    }

    /// Runs `checkpoint` as the sandbox `id`, and returns once the guest may be given commands.
    /// `announce` gets the guest before it runs.
    pub fn start(
        core: &Core,
        checkpoint: &Checkpoint,
        id: &SandboxId,

        announce: impl FnOnce(&Arc<Self>),
    ) -> Result<Arc<Self>> {
        let (Saved { owner, has_agent }, machine) = decode(core, checkpoint)?;
        let worker = core.pool.take(&machine.spec)?;
        let guest = Arc::new(Self { console: core.consoles.watch(&worker)?, worker, has_agent });
        announce(&guest);
        let identity = (owner.as_ref() != Some(id)).then(|| identity(id.as_str()));
        let started =
            guest.worker.restore(machine, &checkpoint.memory, &checkpoint.disk).map_err(Error::from);
        started.and_then(|()| guest.greet(identity)).map_err(|error| guest.abandon(error))?;
        core.pool.expect(guest.worker.spec());
        Ok(guest)
    }

    /// A stream to the agent that gives up after `patience` of silence.
    pub fn agent(&self, patience: Option<Duration>) -> Result<UnixStream> {
        let stream = self.worker.connect(forkling_protocol::PORT)?;
        stream.set_read_timeout(patience).map_err(Error::failed)?;
        Ok(stream)
    }

    /// Has the agent, if there is one, set the clock, reseed the kernel and take on `identity`.
    pub fn greet(&self, identity: Option<Identity>) -> Result<()> {
        if !self.has_agent {
            return Ok(());
        }
        let _phase = tracing::debug_span!("greet");
        let stream = self.agent(Some(GREETING_TIME))?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let start = Start {
            unix_nanos: now.as_nanos().try_into().unwrap_or(u64::MAX),
            seed: random_bytes(),
            identity,
        };
        client::start(stream, &start)
            .map(drop)
            .map_err(|error| Error::failed(format!("its agent did not answer: {error}")))
    }

    pub fn seal(
        &self,
        store: &Store,
        stopped: &mut Stopped<'_>,
        owner: Option<&SandboxId>,
    ) -> Result<Arc<Checkpoint>> {
        let (machine, memory, disk) = stopped.seal()?;
        let mut sections = machine.into_sections();
        sections.push(Section::encode(
            SECTION,
            VERSION,
            &Saved { owner: owner.cloned(), has_agent: self.has_agent },
        ));
        Ok(store.checkpoint(memory, disk, postcard::to_stdvec(&sections).expect("plain data always encodes")))
    }

    /// Ends a guest that failed with `error`. If it had ended by itself, that is the better explanation.
    pub fn abandon(&self, error: Error) -> Error {
        match self.worker.kill_unless_ended() {
            Some(end) => Error::failed(self.explain(&end).1),
            None => error,
        }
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
