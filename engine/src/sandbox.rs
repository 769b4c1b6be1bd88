//! One sandbox's state.
//!
//! ```text
//!  create, fork ──▶ running ── pause ──▶ paused
//!                    │   ▲ ◀── resume, or any use ──┘
//!   the guest ends,  │   │
//!   or its worker    ▼   │ resume alone: its last recovery point, or its newest disk
//!   or daemon dies  exited, interrupted
//! ```

use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use forkling_snapshot::Checkpoint;
use parking_lot::{Mutex, MutexGuard};

use crate::catalog::{Durable, Record};
use crate::guest::Guest;
use crate::merges::NextMerge;
use crate::{DurablePoint, Error, ErrorKind, Result, SandboxId, SandboxInfo, Settings, Shape, State};

pub(crate) struct Sandbox {
    /// Held for a whole operation, so that operations never interleave.
    turn: Mutex<Private>,
    /// Held only for an instant, so that listings never wait. Changed only by whoever has the turn.
    status: Mutex<Status>,
    /// The latest guest from before it has answered, so that a removal need not wait for one that never does.
    pub latest_guest: Mutex<Weak<Guest>>,
    pub merge: Mutex<NextMerge>,
}

#[derive(Default)]
pub(crate) struct Private {
    removed: bool,
    /// Counts the sandbox's checkpoints as they are sealed.
    pub sealed: u64,
    /// Checkpoints up to this count are behind the one that the sandbox falls back to.
    pub superseded: u64,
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
    pub private: MutexGuard<'a, Private>,
}

impl Sandbox {
    pub fn new(record: Record) -> Arc<Self> {
        Arc::new(Self {
            turn: Mutex::default(),
            status: Status { record, guest: None }.into(),
            latest_guest: Mutex::default(),
            merge: Mutex::default(),
        })
    }

    pub fn status(&self) -> Status {
        self.status.lock().clone()
    }

    pub fn is_running(&self) -> bool {
        self.status.lock().guest.is_some()
    }

    pub fn guest(&self) -> Option<Arc<Guest>> {
        self.status.lock().guest.clone()
    }

    /// Whether `guest` is still the sandbox's.
    pub fn runs(&self, guest: &Arc<Guest>) -> bool {
        self.guest().is_some_and(|own| Arc::ptr_eq(&own, guest))
    }

    pub fn take_turn(self: &Arc<Self>) -> Result<Turn<'_>> {
        self.turn_with(self.turn.lock())
    }

    pub fn take_turn_within(self: &Arc<Self>, time: Duration) -> Option<Result<Turn<'_>>> {
        self.turn.try_lock_for(time).map(|private| self.turn_with(private))
    }

    fn turn_with<'a>(self: &'a Arc<Self>, private: MutexGuard<'a, Private>) -> Result<Turn<'a>> {
        if private.removed {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("sandbox {} was removed", self.status().record.label()),
            ));
        }
        Ok(Turn { sandbox: self, private })
    }
}

impl Turn<'_> {
    pub fn status(&self) -> Status {
        self.sandbox.status()
    }

    pub fn set(&self, record: Record, guest: Option<Arc<Guest>>) {
        *self.sandbox.status.lock() = Status { record, guest };
    }

    /// Notes that the sandbox now stands at its durable checkpoint, whatever others are still being saved.
    pub fn supersede_checkpoints(&mut self) {
        self.private.superseded = self.private.sealed;
    }

    pub fn mark_removed(&mut self) {
        self.private.removed = true;
        self.sandbox.status.lock().guest = None;
    }
}

pub(crate) fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

impl Record {
    /// For a guest that neither the catalog nor a listing knows, and that ends with its daemon.
    pub fn hidden(checkpoint: &Checkpoint, shape: Shape, settings: Settings) -> Self {
        Self {
            id: SandboxId::random(),
            name: None,
            template: String::new(),
            shape,
            parent: None,
            created_at: SystemTime::now(),
            state: State::Running,
            reason: None,
            checkpoint: Durable { id: checkpoint.id(), sealed_at: SystemTime::now() },
            settings: settings.into(),
        }
    }

    /// What to call the sandbox in a message.
    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(self.id.as_str())
    }

    pub fn info(&self) -> SandboxInfo {
        let Self { id, name, template, shape, parent, created_at, state, reason, checkpoint, settings } =
            self.clone();
        let checkpoint =
            DurablePoint { id: checkpoint.id.to_string(), sealed_at: rfc3339(checkpoint.sealed_at) };
        let created_at = rfc3339(created_at);
        SandboxInfo {
            id,
            name,
            state,
            reason,
            template,
            shape,
            parent,
            created_at,
            checkpoint,
            settings,
            expires_ms: self.expires_ms(),
            in_bucket: false,
            daemon: None,
            worker: None,
            other_side: None,
        }
    }

    pub fn with_settings(&self, change: impl FnOnce(&mut Settings)) -> Result<Self> {
        let mut settings = Settings::clone(&self.settings);
        change(&mut settings);
        settings.check().map(|()| Self { settings: settings.into(), ..self.clone() })
    }

    /// Why a sandbox that is not running cannot be used.
    pub fn refusal(&self) -> Error {
        if self.state == State::Paused {
            let why = self.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            return Error::conflict(format!("sandbox {} is paused{why}", self.label()));
        }
        let SandboxInfo { state, reason, checkpoint, .. } = self.info();
        Error::conflict(format!(
            "sandbox {label} is {state}: {reason}; `forkling resume {label}` takes it back to its state of \
             {time}, and `forkling resume --reboot {label}` boots its newest disk",
            label = self.label(),
            state = state.as_str(),
            reason = reason.unwrap_or_default(),
            time = checkpoint.sealed_at,
        ))
    }
}
