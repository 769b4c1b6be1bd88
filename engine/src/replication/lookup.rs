//! From what a user typed to a sandbox or a checkpoint, as it is now in the bucket if there is one.

use std::sync::Arc;

use super::Replicator;
use crate::Result;
use crate::sandbox::{Named, Sandbox, UserCheckpoint, untagged};

impl Replicator {
    /// Refuses a sandbox that another daemon is running.
    pub fn find_sandbox(&self, reference: &str) -> Result<Arc<Sandbox>> {
        self.pull(reference)?;
        let sandbox = self.sandboxes.registry.find_sandbox(reference)?;
        self.sandboxes.ownership.check_not_elsewhere(&sandbox.record())?;
        Ok(sandbox)
    }

    /// While the store fails, this gives what was last known.
    pub fn find_to_show(&self, reference: &str) -> Result<Arc<Sandbox>> {
        let is_in_touch = self.sandboxes.ownership.check_in_touch().is_ok();
        let pulled = if is_in_touch { self.pull(reference) } else { Ok(()) };
        self.sandboxes.registry.find_sandbox(reference).or_else(|error| pulled.and(Err(error)))
    }

    pub fn find_checkpoint(&self, reference: &str) -> Result<Arc<UserCheckpoint>> {
        self.pull(untagged(reference))?;
        self.sandboxes.registry.find_checkpoint(reference)
    }

    /// A sandbox or a checkpoint. Refuses a sandbox that another daemon is running.
    pub fn find(&self, reference: &str) -> Result<Named> {
        let found = self.find_anywhere(reference)?;
        if let Named::Sandbox(sandbox) = &found {
            self.sandboxes.ownership.check_not_elsewhere(&sandbox.record())?;
        }
        Ok(found)
    }

    /// The same, wherever it runs.
    pub fn find_anywhere(&self, reference: &str) -> Result<Named> {
        self.pull(untagged(reference))?;
        self.sandboxes.registry.find(reference)
    }
}
