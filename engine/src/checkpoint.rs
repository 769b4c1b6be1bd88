//! Checkpoints that users ask for. Each is sealed at once, and made durable in the background.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use forkling_snapshot::Checkpoint;
use parking_lot::Mutex;

use crate::catalog::{Durable, Kept, Record, Survives};
use crate::engine::Core;
use crate::guest::Sealed;
use crate::lookup::Named;
use crate::sandbox::{Sandbox, Status, rfc3339};
use crate::settings::unix_ms;
use crate::storage::JournalMark;
use crate::types::check_name;
use crate::{CheckpointInfo, CheckpointOptions, Error, ErrorKind, Result, State};

/// Beyond this many in RAM alone, whoever asks for another waits for the disk.
const MAX_UNSAVED: usize = 64;
const MAX_CHECKPOINTS: usize = 1_000_000;

pub(crate) struct KeptCheckpoint {
    pub kept: Kept,
    /// Held while it is saved, removed or built upon. It is taken before any sandbox's turn.
    stage: Mutex<Stage>,
    /// So that listings never wait.
    is_durable: AtomicBool,
}

enum Stage {
    Sealed(Arc<Checkpoint>, Advance),
    Durable,
    Removed,
}

/// What it takes to make a seal the state that its sandbox falls back to.
pub(crate) struct Advance {
    pub sandbox: Weak<Sandbox>,
    /// Among that sandbox's seals. With 0, it never falls back to this one.
    pub number: u64,
    pub mark: Option<JournalMark>,
}

/// Stores a seal, as `kept` if a user asked for it. It also becomes what its sandbox falls back to, unless that has
/// moved past it.
pub(crate) fn make_durable(
    core: &Core,
    checkpoint: &Checkpoint,
    durable: Durable,
    Advance { sandbox, number, mark }: &Advance,
    kept: Option<&Kept>,
) -> Result<()> {
    core.collect.request();
    core.persist(checkpoint)?;
    let sandbox = sandbox.upgrade();
    let turn = sandbox.as_ref().and_then(|sandbox| core.turn(sandbox).ok());
    let turn = turn.filter(|turn| turn.private.superseded < *number);
    let moved = turn.map(|turn| (Record { checkpoint: durable, ..turn.status().record }, turn));
    if moved.is_none() && kept.is_none() {
        return Ok(());
    }
    let commit = |has_all_flushes| {
        core.catalog.write(Survives::PowerCut, |change| {
            change.add_checkpoint(checkpoint, durable.sealed_at)?;
            kept.iter().try_for_each(|kept| change.add_kept(kept))?;
            let Some((record, _)) = &moved else { return Ok(()) };
            if has_all_flushes {
                change.remove_flushed_disk(&record.id)?;
            }
            change.update_sandbox(record, None)
        })
    };
    match mark.as_ref().filter(|_| moved.is_some()) {
        Some(mark) => mark.supersede(commit)?,
        None => commit(false)?,
    }
    if let Some((record, mut turn)) = moved {
        turn.private.superseded = *number;
        turn.set(record, turn.status().guest);
    }
    core.collect.request();
    Ok(())
}

impl KeptCheckpoint {
    pub fn durable(kept: Kept) -> Arc<Self> {
        Arc::new(Self { kept, stage: Stage::Durable.into(), is_durable: true.into() })
    }

    pub fn label(&self) -> String {
        self.kept.name.clone().unwrap_or_else(|| self.kept.checkpoint.id.to_string())
    }

    pub fn info(&self) -> CheckpointInfo {
        let Kept { checkpoint, name, sandbox, template, shape, settings, expires_ms } = self.kept.clone();
        let (id, sealed_at) = (checkpoint.id.to_string(), rfc3339(checkpoint.sealed_at));
        CheckpointInfo {
            id,
            name,
            sandbox,
            template,
            shape,
            sealed_at,
            settings,
            expires_ms,
            in_bucket: false,
            durable: self.is_durable.load(Ordering::Relaxed),
        }
    }
}

impl Core {
    pub(crate) fn checkpoint(
        &self,
        sandbox: &Arc<Sandbox>,
        options: &CheckpointOptions,
    ) -> Result<CheckpointInfo> {
        let (_open, _operation) = (self.while_open()?, tracing::debug_span!("checkpoint"));
        let label = sandbox.status().record.label().to_owned();
        let sealed = || {
            // Other products' snapshot names have a namespace and a tag.
            options
                .name
                .as_deref()
                .iter()
                .flat_map(|name| name.splitn(3, ['/', ':']))
                .try_for_each(check_name)?;
            options.name.as_deref().map(|name| self.catch_up_on(name)).transpose()?;
            if self.checkpoints.read().len() >= MAX_CHECKPOINTS {
                return Err(Error::invalid(format!(
                    "a home holds at most {MAX_CHECKPOINTS} checkpoints; remove some first"
                )));
            }
            if self.unsaved.lock().len() >= MAX_UNSAVED {
                self.save_checkpoints()?;
            }
            let name = options.name.clone().filter(|_| !options.replace);
            let _naming = name.as_ref().map(|_| self.naming.lock());
            name.as_deref().map(|name| self.check_name_is_free(name)).transpose()?;
            self.seal_checkpoint(sandbox, name, options)
        };
        let saved = |entry: Arc<KeptCheckpoint>| {
            if !options.wait && !options.replace {
                self.unsaved.lock().push_back(entry.clone());
                self.save.request();
                return Ok(entry.info());
            }
            let finished = self.with_durable(&entry, || Ok(())).and_then(|()| match &options.name {
                Some(name) if options.replace => {
                    let _naming = self.naming.lock();
                    self.name_checkpoint(&entry, name)
                }
                _ => Ok(entry.info()),
            });
            finished.or_else(|error| self.remove_checkpoint(&entry).and(Err(error)))
        };
        sealed()
            .and_then(saved)
            .map_err(|error| error.during(format_args!("cannot checkpoint sandbox {label}")))
    }

    /// The state that a sandbox or checkpoint has now. A running sandbox stands still only as it does for a fork.
    pub(crate) fn present_state(&self, source: &Named) -> Result<(Arc<Checkpoint>, Kept)> {
        let sandbox = match source {
            Named::Sandbox(sandbox) => sandbox,
            Named::Checkpoint(entry) => {
                return self.with_durable(entry, || {
                    Ok((self.store.load(entry.kept.checkpoint.id)?, entry.kept.clone()))
                });
            }
        };
        let turn = self.turn(sandbox)?;
        let Status { record, guest } = turn.status();
        let (checkpoint, sealed_at) = match guest {
            Some(guest) => {
                let sealed = guest.seal_briefly(self, Some(&record.id), guest.room_to_seal(self))?;
                (sealed.checkpoint, SystemTime::now())
            }
            None if record.state == State::Paused => {
                (self.store.load(record.checkpoint.id)?, record.checkpoint.sealed_at)
            }
            None => return Err(record.refusal()),
        };
        let kept = Kept::of_record(&record, Durable { id: checkpoint.id(), sealed_at });
        Ok((checkpoint, kept))
    }

    /// Lets callers see a checkpoint that the catalog has.
    pub(crate) fn list_kept(&self, kept: Kept) -> CheckpointInfo {
        let entry = KeptCheckpoint::durable(kept);
        let info = entry.info();
        self.checkpoints.write().insert(info.id.clone(), info.name.clone(), entry);
        self.alarms.set(&info.id, info.expires_ms);
        info
    }

    /// Gives a durable checkpoint that has no name this one, and removes the checkpoint that had it. The caller
    /// holds `naming`.
    pub(crate) fn name_checkpoint(&self, entry: &KeptCheckpoint, name: &str) -> Result<CheckpointInfo> {
        let old = self.checkpoints.read().exactly(name);
        old.as_ref().map_or_else(|| self.check_name_is_free(name), |_| Ok(()))?;
        let (mut stage, mut old_stage) = (entry.stage.lock(), old.as_ref().map(|old| old.stage.lock()));
        let (id, old_id) = (entry.kept.checkpoint.id, old.as_ref().map(|old| old.kept.checkpoint.id));
        self.catalog.write(Survives::PowerCut, |change| {
            old_id.map(|old| change.remove_kept(old)).transpose()?;
            change.name_kept(id, name)
        })?;
        old_stage.iter_mut().chain([&mut stage]).for_each(|stage| **stage = Stage::Removed);
        let named = KeptCheckpoint::durable(Kept { name: Some(name.to_owned()), ..entry.kept.clone() });
        let mut checkpoints = self.checkpoints.write();
        old_id.inspect(|old| checkpoints.remove(&old.to_string(), Some(name)));
        checkpoints.insert(id.to_string(), Some(name.to_owned()), named.clone());
        drop(checkpoints);
        old_id.inspect(|old| self.forget(&old.to_string()));
        self.collect.request();
        Ok(named.info())
    }

    fn seal_checkpoint(
        &self,
        sandbox: &Arc<Sandbox>,
        name: Option<String>,
        &CheckpointOptions { files_only, expire_after_ms, .. }: &CheckpointOptions,
    ) -> Result<Arc<KeptCheckpoint>> {
        let mut turn = self.turn(sandbox)?;
        let Status { record, guest } = turn.status();
        let Sealed { checkpoint, mark } = match guest {
            Some(guest) if files_only => {
                let checkpoint =
                    guest.while_frozen(|| Ok(guest.seal_files(&self.store, &guest.worker.stop()?)))?;
                Sealed { checkpoint, mark: None }
            }
            Some(guest) => guest.seal_briefly(self, Some(&record.id), guest.room_to_seal(self))?,
            None if record.state == State::Paused && !files_only => {
                let Checkpoint { memory, disk, state, .. } = &*self.store.load(record.checkpoint.id)?;
                Sealed {
                    checkpoint: self.store.checkpoint(memory.clone(), disk.clone(), state.clone()),
                    mark: None,
                }
            }
            None => return Err(record.refusal()),
        };
        // A sandbox never falls back to a checkpoint that lacks its memory.
        turn.private.sealed += 1;
        let number = if files_only { 0 } else { turn.private.sealed };
        let durable = Durable { id: checkpoint.id(), sealed_at: SystemTime::now() };
        let (id, expires_ms) =
            (durable.id.to_string(), expire_after_ms.map(|ms| ms.saturating_add(unix_ms(durable.sealed_at))));
        let mut lineage = self.catalog.lineage();
        lineage.add(&id, Some(record.id.as_str()));
        lineage.move_head(record.id.as_str(), &id);
        drop(lineage);
        let entry = Arc::new(KeptCheckpoint {
            kept: Kept { name: name.clone(), expires_ms, ..Kept::of_record(&record, durable) },
            stage: Stage::Sealed(checkpoint, Advance { sandbox: Arc::downgrade(sandbox), number, mark })
                .into(),
            is_durable: false.into(),
        });
        self.checkpoints.write().insert(id.clone(), name, entry.clone());
        self.alarms.set(&id, expires_ms);
        Ok(entry)
    }

    /// Makes the checkpoint durable now if it is not yet, and keeps it from being removed during `work`.
    pub(crate) fn with_durable<T>(
        &self,
        entry: &KeptCheckpoint,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut stage = entry.stage.lock();
        match &*stage {
            Stage::Removed => {
                return Err(Error::new(
                    ErrorKind::NotFound,
                    format!("checkpoint {} was removed", entry.label()),
                ));
            }
            Stage::Durable => {}
            Stage::Sealed(checkpoint, advance) => {
                make_durable(self, checkpoint, entry.kept.checkpoint, advance, Some(&entry.kept))?;
                self.hot.used(checkpoint);
                *stage = Stage::Durable;
                entry.is_durable.store(true, Ordering::Relaxed);
            }
        }
        work()
    }

    /// Makes every checkpoint durable, oldest first.
    pub(crate) fn save_checkpoints(&self) -> Result<()> {
        while let Some(entry) = { self.unsaved.lock().front().cloned() } {
            match self.with_durable(&entry, || Ok(())) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(error.during(format_args!("cannot save checkpoint {}", entry.label())));
                }
                _ => self.unsaved.lock().retain(|waiting| !Arc::ptr_eq(waiting, &entry)),
            }
        }
        Ok(())
    }

    pub(crate) fn remove_checkpoint(&self, entry: &KeptCheckpoint) -> Result<()> {
        let (mut stage, Kept { checkpoint, name, .. }) = (entry.stage.lock(), &entry.kept);
        match *stage {
            Stage::Removed => return Ok(()),
            Stage::Durable => self.catalog.write_freeing(|change| change.remove_kept(checkpoint.id))?,
            Stage::Sealed(..) => {}
        }
        *stage = Stage::Removed;
        self.checkpoints.write().remove(&checkpoint.id.to_string(), name.as_deref());
        self.forget(&checkpoint.id.to_string());
        self.collect.request();
        Ok(())
    }
}
