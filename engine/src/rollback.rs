//! Takes a sandbox to a checkpoint, under its own id.

use std::sync::Arc;

use crate::catalog::{Record, Survives};
use crate::checkpoint::KeptCheckpoint;
use crate::engine::Core;
use crate::guest::Guest;
use crate::runtime::Source;
use crate::sandbox::{Sandbox, Status};
use crate::{Engine, Error, Result, SandboxInfo, State};

impl Engine {
    /// Replaces a sandbox's state, whatever it is, with that of any checkpoint of the same template and shape, and
    /// runs it. It keeps its id, name and settings, and every checkpoint stays. If this fails, nothing has changed.
    pub fn rollback(&self, sandbox: &str, checkpoint: &str) -> Result<SandboxInfo> {
        let core = &self.0;
        let (sandbox, entry) = (core.find(sandbox)?, core.find_checkpoint(checkpoint)?);
        let (_open, _operation) = (core.while_open()?, tracing::debug_span!("rollback"));
        core.with_durable(&entry, || core.rollback(&sandbox, &entry)).map(|info| core.placed(info)).map_err(
            |error| {
                error.during(format_args!("cannot roll sandbox {} back", sandbox.status().record.label()))
            },
        )
    }
}

impl Core {
    fn rollback(&self, sandbox: &Arc<Sandbox>, entry: &KeptCheckpoint) -> Result<SandboxInfo> {
        let mut turn = self.turn(sandbox)?;
        let (Status { record: before, guest: old }, kept) = (turn.status(), &entry.kept);
        if (&kept.template, kept.shape) != (&before.template, before.shape) {
            return Err(Error::invalid(format!(
                "it is from {} with {}, and checkpoint {} from {} with {}; fork the checkpoint instead",
                before.template,
                before.shape,
                entry.label(),
                kept.template,
                kept.shape
            )));
        }
        self.check_budget(before.id.as_str())?;
        let _room = self.reserve_starts(1)?;
        let record =
            Record { state: State::Running, reason: None, checkpoint: kept.checkpoint, ..before.clone() };
        let _claim = old.is_none().then(|| self.claim_to_run(&record)).transpose()?;
        let checkpoint = self.store.load(kept.checkpoint.id)?;
        let guest = Guest::start(self, &checkpoint, &record, |guest| {
            *sandbox.latest_guest.lock() = Arc::downgrade(guest);
            Ok(())
        })?;

        // Nobody hears from the new guest before this. Going back to what it would fall back to anyway promises nothing new.
        let is_news = before.state != State::Running || before.checkpoint.id != kept.checkpoint.id;
        let console = old.as_ref().map(|old| old.console.tail());
        let commit = |has_flushed_disk| {
            let survives = if is_news || has_flushed_disk { Survives::PowerCut } else { Survives::Crash };
            let recorded = self.catalog.write(survives, |change| {
                change.remove_flushed_disk(&record.id)?;
                change.update_sandbox(&record, console.as_deref())
            });
            recorded.inspect_err(|_| drop(self.record(&before, None)))
        };
        match old.as_ref().and_then(|old| old.journal.get()) {
            Some(journal) => journal.close(commit)?,
            None => commit(false)?,
        }
        self.catalog.lineage().move_head(record.id.as_str(), &kept.checkpoint.id.to_string());
        turn.supersede_checkpoints();
        self.runtime.want_standby(guest.worker.spec(), &checkpoint, Source::Stored);
        self.install(&mut turn, record.clone(), guest);
        if let Some(old) = old {
            self.runtime.retire(old.worker.clone());
            self.charge(&record.id, &old);
        }
        self.hot.used(&checkpoint);
        self.collect.request();
        Ok(record.info())
    }
}
