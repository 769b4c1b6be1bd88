//! One sandbox's state, and the list of them all.
//!
//! ```text
//!  create, fork ──▶ running ── pause ──▶ paused
//!                    │   ▲ ◀── resume, or any use ──┘
//!   the guest ends,  │   │
//!   or its worker    ▼   │ resume alone, back to the last durable checkpoint
//!   or daemon dies  exited, interrupted
//! ```

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::{Mutex, MutexGuard};

use crate::catalog::Record;
use crate::guest::Guest;
use crate::{DurablePoint, Error, ErrorKind, Result, SandboxId, SandboxInfo};

pub(crate) struct Sandbox {
    /// Held for a whole operation, so that operations never interleave. True once the sandbox is removed.
    turn: Mutex<bool>,
    /// Held only for an instant, so that listings never wait. Changed only by whoever has the turn.
    status: Mutex<Status>,
}

#[derive(Clone)]
pub(crate) struct Status {
    pub record: Record,
    /// Present exactly while the state is `Running`.
    pub guest: Option<Arc<Guest>>,
}

/// The right to change a sandbox.
pub(crate) struct Turn<'a> {
    pub sandbox: &'a Arc<Sandbox>,
    removed: MutexGuard<'a, bool>,
}

impl Sandbox {
    pub fn new(record: Record) -> Arc<Self> {
        Arc::new(Self { turn: false.into(), status: Status { record, guest: None }.into() })
    }

    pub fn status(&self) -> Status {
        self.status.lock().clone()
    }

    pub fn take_turn(self: &Arc<Self>) -> Result<Turn<'_>> {
        let removed = self.turn.lock();
        if *removed {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("sandbox {} was removed", self.status().record.label()),
            ));
        }
        Ok(Turn { sandbox: self, removed })
    }
}

impl Turn<'_> {
    pub fn status(&self) -> Status {
        self.sandbox.status()
    }

    pub fn set(&self, record: Record, guest: Option<Arc<Guest>>) {
        *self.sandbox.status.lock() = Status { record, guest };
    }

    pub fn mark_removed(&mut self) {
        *self.removed = true;
        self.sandbox.status.lock().guest = None;
    }
}

fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

impl Record {
    /// What to call the sandbox in a message.
    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(self.id.as_str())
    }

    pub fn info(&self) -> SandboxInfo {
        let Self { id, name, template, shape, parent, created_at, state, reason, checkpoint } = self.clone();
        let checkpoint =
            DurablePoint { id: checkpoint.id.to_string(), sealed_at: rfc3339(checkpoint.sealed_at) };
        let created_at = rfc3339(created_at);
        SandboxInfo { id, name, state, reason, template, shape, parent, created_at, checkpoint, worker: None }
    }

    /// Why a sandbox that has exited or was interrupted cannot be used.
    pub fn refusal(&self) -> Error {
        let SandboxInfo { state, reason, checkpoint, .. } = self.info();
        Error::conflict(format!(
            "sandbox {label} is {state}: {reason}; `forkling resume {label}` takes it back to its checkpoint of \
             {time}, without what it did since",
            label = self.label(),
            state = state.as_str(),
            reason = reason.unwrap_or_default(),
            time = checkpoint.sealed_at,
        ))
    }
}

#[derive(Default)]
pub(crate) struct Sandboxes {
    by_id: BTreeMap<String, Arc<Sandbox>>,
    by_name: HashMap<String, SandboxId>,
}

impl Sandboxes {
    pub fn insert(&mut self, sandbox: Arc<Sandbox>) {
        let Record { id, name, .. } = sandbox.status().record;
        self.by_name.extend(name.map(|name| (name, id.clone())));
        self.by_id.insert(id.0, sandbox);
    }

    pub fn remove(&mut self, record: &Record) {
        self.by_id.remove(record.id.as_str());
        record.name.as_ref().map(|name| self.by_name.remove(name));
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.by_id.values().cloned().collect()
    }

    pub fn named(&self, name: &str) -> Option<Arc<Sandbox>> {
        self.by_id.get(self.by_name.get(name)?.as_str()).cloned()
    }

    /// Finds a sandbox by its id, else by its name, else by the start of its id.
    pub fn find(&self, reference: &str) -> Result<Arc<Sandbox>> {
        if let Some(found) = self.by_id.get(reference).cloned().or_else(|| self.named(reference)) {
            return Ok(found);
        }
        let from = self.by_id.range(reference.to_owned()..);
        let mut matches = from.take_while(|(id, _)| !reference.is_empty() && id.starts_with(reference));
        match (matches.next(), matches.next()) {
            (Some((_, found)), None) => Ok(found.clone()),
            (Some((first, _)), Some((second, _))) => Err(Error::invalid(format!(
                "{reference:?} starts several ids, such as {first} and {second}; type more of it"
            ))),
            (None, _) => Err(Error::no_sandbox(reference)),
        }
    }
}
