//! The sandboxes and checkpoints that callers can see, by id and by name.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard, RwLock};

use super::deadlines::Deadlines;
use super::directory::Directory;
use super::{Guest, Sandbox, Stage, Status, UserCheckpoint};
use crate::storage::{Catalog, CheckpointRecord, Key, SandboxRecord};
use crate::{CheckpointInfo, DEFAULT_TAG, Error, Project, Result, SandboxId};

#[derive(Default)]
pub(crate) struct Registry {
    sandboxes: RwLock<Directory<Sandbox>>,
    checkpoints: RwLock<Directory<UserCheckpoint>>,
    /// Every sandbox that runs, and some that no longer do.
    started: Mutex<HashMap<SandboxId, Weak<Sandbox>>>,
    naming: Mutex<()>,
    pub deadlines: Deadlines,
}

/// A sandbox that runs, and the guest that it had when it was listed.
pub(crate) type Running = (Arc<Sandbox>, Arc<Guest>);

/// What a reference from a user stands for.
pub(crate) enum Named {
    Sandbox(Arc<Sandbox>),
    Checkpoint(Arc<UserCheckpoint>),
}

impl Named {
    pub fn id(&self) -> String {
        match self {
            Self::Sandbox(sandbox) => sandbox.record().id.to_string(),
            Self::Checkpoint(checkpoint) => checkpoint.id(),
        }
    }

    pub fn key(&self) -> Key {
        match self {
            Self::Sandbox(_) => Key::Sandbox(self.id()),
            Self::Checkpoint(checkpoint) => Key::Checkpoint(checkpoint.record().checkpoint.id),
        }
    }
}

/// E2B's SDKs know a checkpoint as `NAME:default` or `ID:default`.
pub(crate) fn untagged(reference: &str) -> &str {
    reference.strip_suffix(DEFAULT_TAG).and_then(|rest| rest.strip_suffix(':')).unwrap_or(reference)
}

impl Registry {
    pub fn load(catalog: &Catalog) -> Result<Self> {
        let registry = Self::default();
        for record in catalog.kept()? {
            registry.add_durable_checkpoint(record);
        }
        for record in catalog.sandboxes()? {
            registry.add_stopped(record);
        }
        Ok(registry)
    }

    /// Lists a sandbox that the catalog has, and that does not run here.
    pub fn add_stopped(&self, record: SandboxRecord) {
        let due = record.due_ms();
        let id = record.id.clone();
        self.add_sandbox(&Sandbox::new(record));
        self.deadlines.set(id.as_str(), due);
    }

    pub(super) fn add_sandbox(&self, sandbox: &Arc<Sandbox>) {
        let SandboxRecord { id, project, name, .. } = sandbox.record();
        self.sandboxes.write().insert(&project, id.to_string(), name.as_deref(), sandbox.clone());
    }

    pub(super) fn note_started(&self, id: &SandboxId, sandbox: &Arc<Sandbox>) {
        self.started.lock().insert(id.clone(), Arc::downgrade(sandbox));
    }

    pub(super) fn remove_sandbox(&self, SandboxRecord { id, name, .. }: &SandboxRecord) {
        self.sandboxes.write().remove(id.as_str(), name.as_deref());
        self.deadlines.set(id.as_str(), None);
    }

    /// Empties the list of sandboxes, and returns what it held.
    pub(super) fn take_sandboxes(&self) -> Vec<Arc<Sandbox>> {
        std::mem::take(&mut *self.sandboxes.write()).all()
    }

    /// Lists a checkpoint that the catalog has.
    pub fn add_durable_checkpoint(&self, record: CheckpointRecord) -> CheckpointInfo {
        let checkpoint = UserCheckpoint::new(record, Stage::Durable);
        self.add_checkpoint(&checkpoint, None);
        checkpoint.info()
    }

    /// Lists `checkpoint`, and at the same instant takes `replaced` off the list.
    pub(super) fn add_checkpoint(&self, checkpoint: &Arc<UserCheckpoint>, replaced: Option<&UserCheckpoint>) {
        let mut checkpoints = self.checkpoints.write();
        if let Some(replaced) = replaced {
            checkpoints.remove(&replaced.id(), replaced.record().name.as_deref());
            self.deadlines.set(&replaced.id(), None);
        }
        checkpoints.insert(
            &checkpoint.record().project,
            checkpoint.id(),
            checkpoint.record().name.as_deref(),
            checkpoint.clone(),
        );
        self.deadlines.set(&checkpoint.id(), checkpoint.record().expires_ms);
    }

    pub(super) fn remove_checkpoint(&self, checkpoint: &UserCheckpoint) {
        self.checkpoints.write().remove(&checkpoint.id(), checkpoint.record().name.as_deref());
        self.deadlines.set(&checkpoint.id(), None);
    }

    pub fn sandboxes(&self) -> Vec<Arc<Sandbox>> {
        self.sandboxes.read().all()
    }

    /// Every sandbox's, oldest first.
    pub fn statuses(&self) -> Vec<Status> {
        let mut statuses: Vec<_> = self.sandboxes().iter().map(|sandbox| sandbox.status()).collect();
        statuses.sort_by_key(|status| status.record.created_at);
        statuses
    }

    pub fn running(&self) -> Vec<Running> {
        let mut running = Vec::new();
        self.started.lock().retain(|_, sandbox| {
            let Some(sandbox) = sandbox.upgrade() else { return false };
            let Some(guest) = sandbox.guest() else { return false };
            running.push((sandbox, guest));
            true
        });
        running
    }

    /// Oldest first.
    pub fn checkpoints(&self) -> Vec<Arc<UserCheckpoint>> {
        let mut all = self.checkpoints.read().all();
        all.sort_by_cached_key(|checkpoint| checkpoint.record().checkpoint.sealed_at);
        all
    }

    pub(super) fn sandbox_count(&self) -> usize {
        self.sandboxes.read().len()
    }

    pub(super) fn checkpoint_count(&self) -> usize {
        self.checkpoints.read().len()
    }

    pub fn sandbox_by_id(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.sandboxes.read().by_id(id)
    }

    pub fn checkpoint_by_id(&self, id: &str) -> Option<Arc<UserCheckpoint>> {
        self.checkpoints.read().by_id(id)
    }

    /// The project that has the sandbox or checkpoint with this id.
    pub fn project_of(&self, id: &str) -> Option<Project> {
        let of_sandbox = self.sandbox_by_id(id).map(|sandbox| sandbox.record().project);
        of_sandbox.or_else(|| Some(self.checkpoint_by_id(id)?.record().project.clone()))
    }

    /// By its whole id or its name.
    pub fn exact_sandbox(&self, project: &Project, reference: &str) -> Option<Arc<Sandbox>> {
        self.sandboxes.read().exactly(project, reference)
    }

    /// By its whole id or its name.
    pub fn exact_checkpoint(&self, project: &Project, reference: &str) -> Option<Arc<UserCheckpoint>> {
        self.checkpoints.read().exactly(project, reference)
    }

    /// By its id, its name or the start of its id.
    pub fn find_sandbox(&self, project: &Project, reference: &str) -> Result<Arc<Sandbox>> {
        self.sandboxes.read().find(project, reference)?.ok_or_else(|| Error::no_sandbox(reference))
    }

    /// The same, with or without the default tag.
    pub fn find_checkpoint(&self, project: &Project, reference: &str) -> Result<Arc<UserCheckpoint>> {
        if let Some(found) = self.tagged_checkpoint(project, reference) {
            return Ok(found);
        }
        self.checkpoints.read().find(project, reference)?.ok_or_else(|| {
            Error::not_found(format!("there is no checkpoint {reference:?}; `forkling tree` lists them"))
        })
    }

    fn tagged_checkpoint(&self, project: &Project, reference: &str) -> Option<Arc<UserCheckpoint>> {
        self.exact_checkpoint(project, reference)
            .or_else(|| self.exact_checkpoint(project, untagged(reference)))
    }

    /// A sandbox or a checkpoint, by its whole id or its name.
    pub fn exactly(&self, project: &Project, reference: &str) -> Option<Named> {
        let sandbox = self.exact_sandbox(project, reference).map(Named::Sandbox);
        sandbox.or_else(|| self.tagged_checkpoint(project, reference).map(Named::Checkpoint))
    }

    /// The same, or else by the start of its id.
    pub fn find(&self, project: &Project, reference: &str) -> Result<Named> {
        if let Some(found) = self.exactly(project, reference) {
            return Ok(found);
        }
        let sandbox = self.sandboxes.read().find(project, reference)?;
        let checkpoint = self.checkpoints.read().find(project, reference)?;
        match (sandbox, checkpoint) {
            (Some(sandbox), None) => Ok(Named::Sandbox(sandbox)),
            (None, Some(checkpoint)) => Ok(Named::Checkpoint(checkpoint)),
            (None, None) => Err(Error::no_sandbox(reference)),
            (Some(_), Some(_)) => {
                Err(invalid!("{reference:?} starts the ids of a sandbox and a checkpoint; type more of it"))
            }
        }
    }

    /// To be held from finding a name free to taking it. It is taken before any sandbox's or checkpoint's lock.
    pub fn lock_names(&self) -> MutexGuard<'_, ()> {
        self.naming.lock()
    }

    /// Sandboxes and checkpoints share their names.
    pub fn check_name_is_free(&self, project: &Project, name: &str) -> Result<()> {
        let kind = if self.exact_sandbox(project, name).is_some() {
            "sandbox"
        } else if self.exact_checkpoint(project, name).is_some() {
            "checkpoint"
        } else {
            return Ok(());
        };
        Err(conflict!("the name {name} belongs to a {kind}; remove it or choose another name"))
    }
}
