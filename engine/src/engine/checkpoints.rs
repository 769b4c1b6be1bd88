//! The calls on checkpoints.

use super::Engine;
use crate::storage::Key;
use crate::{CheckpointInfo, CheckpointOptions, Result, SandboxInfo};

impl Engine {
    /// Keeps the present state of a running or paused sandbox. Returns once it is sealed, unless asked to wait.
    pub fn checkpoint(&self, sandbox: &str, options: CheckpointOptions) -> Result<CheckpointInfo> {
        let _actor = self.act();
        let sandbox = self.replicator.find_sandbox(&self.project, sandbox)?;
        if let Some(name) = &options.name {
            self.replicator.pull_exactly(&self.project, name)?;
        }
        let info = self.sandboxes.checkpoint(&sandbox, &options)?;
        if options.wait || options.replace {
            // The sandbox too, since it now falls back to this checkpoint.
            let is_own = |key: &Key| key.is_of(&info.id) || key.is_of(info.sandbox.as_str());
            let is_wanted = |key: &Key| is_own(key) || options.replace && matches!(key, Key::Checkpoint(_));
            self.replicator.push(format_args!("checkpoint {} is durable", info.id), is_wanted)?;
        }
        Ok(self.sandboxes.ownership.annotate_checkpoint(info))
    }

    /// Replaces a sandbox's state, whatever it is, with that of any checkpoint of the same template and shape, and
    /// runs it. It keeps its id, name and settings, and every checkpoint stays. If this fails, nothing has changed.
    pub fn rollback(&self, sandbox: &str, checkpoint: &str) -> Result<SandboxInfo> {
        let _actor = self.act();
        let sandbox = self.replicator.find_sandbox(&self.project, sandbox)?;
        let checkpoint = self.replicator.find_checkpoint(&self.project, checkpoint)?;
        let _open = self.sandboxes.gate.enter()?;
        let _operation = tracing::debug_span!("rollback");
        let roll_back = || self.sandboxes.roll_back(&sandbox, &checkpoint);
        let info = self.sandboxes.while_durable(&checkpoint, roll_back).map_err(|error| {
            error.during(format_args!("cannot roll sandbox {} back", sandbox.record().label()))
        })?;
        Ok(self.with_owner(info))
    }

    /// Every checkpoint that was asked for, oldest first.
    pub fn checkpoints(&self) -> Vec<CheckpointInfo> {
        let mut all = self.sandboxes.registry.checkpoints();
        all.retain(|checkpoint| checkpoint.record().project == self.project);
        let here =
            all.iter().map(|checkpoint| self.sandboxes.ownership.annotate_checkpoint(checkpoint.info()));
        let mut heard = self.replicator.heard_checkpoints(&self.project);
        heard.retain(|info| self.sandboxes.registry.checkpoint_by_id(&info.id).is_none());
        let mut all = Vec::from_iter(here.chain(heard));
        all.sort_by(|a, b| a.sealed_at.cmp(&b.sealed_at));
        all
    }

    /// All that is known of a checkpoint.
    pub fn inspect_checkpoint(&self, reference: &str) -> Result<CheckpointInfo> {
        let checkpoint = self.replicator.find_checkpoint(&self.project, reference)?;
        // While the store fails, this gives what was last known.
        let _ = self
            .sandboxes
            .ownership
            .check_in_touch()
            .and_then(|()| self.replicator.pull_annotations(&checkpoint));
        Ok(self.sandboxes.ownership.annotate_checkpoint(checkpoint.info()))
    }

    /// The checkpoint with exactly this id or name.
    pub fn kept_checkpoint(&self, reference: &str) -> Option<CheckpointInfo> {
        let checkpoint = self.sandboxes.registry.exact_checkpoint(&self.project, reference)?;
        Some(self.sandboxes.ownership.annotate_checkpoint(checkpoint.info()))
    }
}
