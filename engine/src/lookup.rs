//! From what a user typed to a sandbox or a checkpoint, as it is now in the bucket if there is one.

use std::sync::Arc;

use crate::checkpoint::KeptCheckpoint;
use crate::directory::Directory;
use crate::engine::Core;
use crate::sandbox::Sandbox;
use crate::{DEFAULT_TAG, Error, Result};

pub(crate) enum Named {
    Sandbox(Arc<Sandbox>),
    Checkpoint(Arc<KeptCheckpoint>),
}

/// E2B's SDKs know a checkpoint as `NAME:default` or `ID:default`.
fn untagged(reference: &str) -> &str {
    reference.rsplit_once(':').filter(|(_, tag)| *tag == DEFAULT_TAG).map_or(reference, |(bare, _)| bare)
}

/// The checkpoint with this very id or name, or else with it but for the default tag.
fn exact_checkpoint(all: &Directory<KeptCheckpoint>, reference: &str) -> Option<Arc<KeptCheckpoint>> {
    all.exactly(reference).or_else(|| all.exactly(untagged(reference)))
}

impl Core {
    /// Refuses a sandbox that another daemon is running.
    pub fn find(&self, reference: &str) -> Result<Arc<Sandbox>> {
        let sandbox = self.catch_up_on(reference).and_then(|()| self.sandbox_here(reference))?;
        self.check_not_elsewhere(&sandbox.status().record).map(|()| sandbox)
    }

    /// While the store fails, this gives what was last known.
    pub fn find_to_show(&self, reference: &str) -> Result<Arc<Sandbox>> {
        let is_in_touch = self.shared.as_ref().is_some_and(|shared| shared.is_in_touch());
        let caught_up = if is_in_touch { self.catch_up_on(reference) } else { Ok(()) };
        self.sandbox_here(reference).or_else(|error| caught_up.and(Err(error)))
    }

    fn sandbox_here(&self, reference: &str) -> Result<Arc<Sandbox>> {
        self.sandboxes.read().find(reference)?.ok_or_else(|| Error::no_sandbox(reference))
    }

    pub fn find_checkpoint(&self, reference: &str) -> Result<Arc<KeptCheckpoint>> {
        self.catch_up_on(untagged(reference))?;
        let checkpoints = self.checkpoints.read();
        if let Some(found) = exact_checkpoint(&checkpoints, reference) {
            return Ok(found);
        }
        checkpoints.find(reference)?.ok_or_else(|| {
            let message = format!("there is no checkpoint {reference:?}; `forkling tree` lists them");
            Error::new(crate::ErrorKind::NotFound, message)
        })
    }

    /// Refuses a sandbox that another daemon is running.
    pub fn find_either(&self, reference: &str) -> Result<Named> {
        let found = self.look_up(reference)?;
        if let Named::Sandbox(sandbox) = &found {
            self.check_not_elsewhere(&sandbox.status().record)?;
        }
        Ok(found)
    }

    pub fn look_up(&self, reference: &str) -> Result<Named> {
        self.catch_up_on(untagged(reference)).and_then(|()| self.find_here(reference))
    }

    /// Does not ask the store.
    pub fn find_here(&self, reference: &str) -> Result<Named> {
        let (sandboxes, checkpoints) = (self.sandboxes.read(), self.checkpoints.read());
        let exact = sandboxes.exactly(reference).map(Named::Sandbox);
        if let Some(found) =
            exact.or_else(|| exact_checkpoint(&checkpoints, reference).map(Named::Checkpoint))
        {
            return Ok(found);
        }
        match (sandboxes.find(reference)?, checkpoints.find(reference)?) {
            (Some(sandbox), None) => Ok(Named::Sandbox(sandbox)),
            (None, Some(checkpoint)) => Ok(Named::Checkpoint(checkpoint)),
            (None, None) => Err(Error::no_sandbox(reference)),
            _ => Err(Error::invalid(format!(
                "{reference:?} starts the ids of a sandbox and a checkpoint; type more of it"
            ))),
        }
    }

    /// Sandboxes and checkpoints share their names. The caller holds `naming`.
    pub fn check_name_is_free(&self, name: &str) -> Result<()> {
        let taken = self.sandboxes.read().exactly(name).map(|_| "sandbox");
        match taken.or_else(|| self.checkpoints.read().exactly(name).map(|_| "checkpoint")) {
            Some(kind) => Err(Error::conflict(format!(
                "the name {name} belongs to a {kind}; remove it or choose another name"
            ))),
            None => Ok(()),
        }
    }
}

impl crate::Engine {
    /// Whether the sandbox is paused without its memory, so that a resume would boot it.
    pub fn is_paused_without_memory(&self, sandbox: &str) -> Result<bool> {
        let record = self.0.find(sandbox)?.status().record;
        if record.state != crate::State::Paused {
            return Ok(false);
        }
        Ok(self.0.store.load(record.checkpoint.id)?.memory.size() == 0)
    }
}
