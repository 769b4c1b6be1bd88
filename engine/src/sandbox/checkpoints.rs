//! Checkpoints that users ask for. Each is sealed at once, and made durable in the background.

use std::sync::Arc;
use std::time::Duration;

use super::{PendingSeal, Sandbox, Sandboxes, Sealed, Stage, UserCheckpoint};
use crate::storage::{CheckpointRecord, Durable, Key, Survives};
use crate::util::unix_ms;
use crate::{CheckpointInfo, CheckpointOptions, Error, ErrorKind, EventInfo, Result, Settings, check_name};

/// Beyond this many in RAM alone, whoever asks for another waits for the disk.
const MAX_UNSAVED: usize = 64;
const MAX_CHECKPOINTS: usize = 1_000_000;
/// Long enough for a guest that has just been sealed to give its next answer undisturbed.
const SAVE_DELAY: Duration = Duration::from_millis(5);
const SAVE_RETRY: Duration = Duration::from_secs(1);

impl Sandboxes {
    /// Starts the thread that makes checkpoints durable.
    pub fn start_saver(self: &Arc<Self>) -> Result<()> {
        let sandboxes = self.clone();
        let save = move || {
            if let Err(error) = sandboxes.save_checkpoints() {
                tracing::warn!("{error}");
                std::thread::sleep(SAVE_RETRY);
                sandboxes.saver.request();
            }
        };
        self.saver.start("saver", SAVE_DELAY, save).map_err(Error::failed)
    }

    pub fn stop_saver(&self) {
        self.saver.stop();
    }

    /// Keeps the present state of a running or paused sandbox.
    pub fn checkpoint(&self, sandbox: &Arc<Sandbox>, options: &CheckpointOptions) -> Result<CheckpointInfo> {
        let _open = self.gate.enter()?;
        let _operation = tracing::debug_span!("checkpoint");
        let created = self.seal_as(sandbox, options).and_then(|checkpoint| self.save(&checkpoint, options));
        created.map_err(|error| {
            error.during(format_args!("cannot checkpoint sandbox {}", sandbox.record().label()))
        })
    }

    /// Seals the sandbox, and lists the checkpoint that `options` ask for.
    fn seal_as(&self, sandbox: &Arc<Sandbox>, options: &CheckpointOptions) -> Result<Arc<UserCheckpoint>> {
        let Self { registry, storage, .. } = self;
        if let Some(name) = &options.name {
            // Other products' snapshot names have a namespace and a tag.
            name.splitn(3, ['/', ':']).try_for_each(check_name)?;
        }
        let has_room = registry.checkpoint_count() < MAX_CHECKPOINTS;
        ensure!(has_room, invalid!("a home holds at most {MAX_CHECKPOINTS} checkpoints; remove some first"));
        let project = &sandbox.record().project;
        self.team.check_stored(project, 0)?;
        if self.unsaved.lock().len() >= MAX_UNSAVED {
            self.save_checkpoints()?;
        }
        // One that replaces another gets the name only once it is durable.
        let name = options.name.clone().filter(|_| !options.replace);
        let _naming = name.as_ref().map(|_| registry.lock_names());
        if let Some(name) = &name {
            registry.check_name_is_free(project, name)?;
        }

        let mut guard = self.lock(sandbox)?;
        let of = guard.record();
        let settings = options.annotations.applied_to(of.settings.inherited())?.into();
        let deleted = self.deleted_files(project, &of.settings);
        let _held = deleted.hold();
        let (sealed, number) = if options.files_only {
            let guest = sandbox.guest().ok_or_else(|| of.refusal())?;
            // A sandbox never falls back to a checkpoint that lacks its memory.
            (Sealed { checkpoint: guest.vm.seal_files(&storage.store)?, mark: None }, 0)
        } else {
            (self.seal(&guard, Some(&of.id))?, guard.count_seal())
        };
        let durable = Durable::now(&sealed.checkpoint);
        self.ownership.claim_name(project, name.as_deref(), Key::Checkpoint(durable.id))?.keep();
        let expires_ms = options.expire_after_ms.map(|ms| ms.saturating_add(unix_ms(durable.sealed_at)));
        let record =
            CheckpointRecord { name, expires_ms, settings, ..CheckpointRecord::of_sandbox(&of, durable) };
        // It is logged once the checkpoint is durable, which may be on another thread.
        let event = Some(EventInfo { name: options.name.clone(), ..record.event("checkpoint.created") });
        let pending = PendingSeal { sealed, sandbox: Arc::downgrade(sandbox), number, event };
        let checkpoint = UserCheckpoint::new(record, Stage::Sealed(pending.into()));

        let mut lineage = storage.catalog.lineage();
        lineage.add(&checkpoint.id(), Some(of.id.as_str()));
        lineage.move_head(of.id.as_str(), &checkpoint.id());
        drop(lineage);
        deleted.share(of.id.as_str(), &checkpoint.id());
        registry.add_checkpoint(&checkpoint, None);
        Ok(checkpoint)
    }

    /// Saves it now if the caller waits, and else in the background. One that the caller hears has failed is removed.
    fn save(&self, checkpoint: &Arc<UserCheckpoint>, options: &CheckpointOptions) -> Result<CheckpointInfo> {
        if !options.wait && !options.replace {
            self.unsaved.lock().push_back(checkpoint.clone());
            self.saver.request();
            return Ok(checkpoint.info());
        }
        let saved = self.while_durable(checkpoint, || Ok(())).and_then(|()| match &options.name {
            Some(name) if options.replace => {
                let _naming = self.registry.lock_names();
                self.name_checkpoint(checkpoint, name)
            }
            _ => Ok(checkpoint.info()),
        });
        if saved.is_err() {
            self.remove_checkpoint(checkpoint)?;
        }
        saved
    }

    /// Makes every checkpoint durable, oldest first.
    pub fn save_checkpoints(&self) -> Result<()> {
        while let Some(oldest) = { self.unsaved.lock().front().cloned() } {
            match self.while_durable(&oldest, || Ok(())) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(error.during(format_args!("cannot save checkpoint {}", oldest.label())));
                }
                _ => self.unsaved.lock().retain(|waiting| !Arc::ptr_eq(waiting, &oldest)),
            }
        }
        Ok(())
    }

    /// Gives a durable checkpoint that has no name this one, and removes the checkpoint that had it. The caller
    /// holds the naming lock.
    pub fn name_checkpoint(&self, checkpoint: &UserCheckpoint, name: &str) -> Result<CheckpointInfo> {
        let Self { registry, storage, .. } = self;
        let project = &checkpoint.record().project;
        let old = registry.exact_checkpoint(project, name);
        if old.is_none() {
            registry.check_name_is_free(project, name)?;
        }
        let mut stage = checkpoint.stage.lock();
        let old_stage = old.as_ref().map(|old| old.stage.lock());
        storage.catalog.write(Survives::PowerCut, |change| {
            if let Some(old) = &old {
                change.remove_kept(old.record().checkpoint.id)?;
                change
                    .log(&old.record().event("checkpoint.removed").because("another has taken its name"))?;
            }
            change.name_kept(checkpoint.record().checkpoint.id, project, name)
        })?;
        // A record's name never changes, so the named one takes this one's place.
        *stage = Stage::Removed;
        let record =
            CheckpointRecord { name: Some(name.to_owned()), ..CheckpointRecord::clone(&checkpoint.record()) };
        let named = UserCheckpoint::new(record, Stage::Durable);
        registry.add_checkpoint(&named, old.as_deref());
        if let Some((old, mut old_stage)) = old.as_ref().zip(old_stage) {
            *old_stage = Stage::Removed;
            storage.catalog.lineage().remove(&old.id());
            self.deleted_files(project, &old.record().settings).forget(&old.id());
        }
        storage.gc.request();
        Ok(named.info())
    }

    /// Changes a checkpoint's settings, durably.
    pub fn configure_checkpoint(
        &self,
        checkpoint: &UserCheckpoint,
        change: impl FnOnce(Settings) -> Result<Settings>,
    ) -> Result<()> {
        self.while_durable(checkpoint, || {
            let before = checkpoint.record();
            let settings = change(Settings::clone(&before.settings))?.into();
            if settings != before.settings {
                let record = CheckpointRecord { settings, ..CheckpointRecord::clone(&before) };
                self.storage.catalog.write(Survives::PowerCut, |change| {
                    change.update_kept(&record)?;
                    change.log(&record.event("checkpoint.updated"))
                })?;
                *checkpoint.record.lock() = record.into();
            }
            Ok(())
        })
    }

    pub fn remove_checkpoint(&self, checkpoint: &UserCheckpoint) -> Result<()> {
        let Self { registry, storage, .. } = self;
        let mut stage = checkpoint.stage.lock();
        let id = checkpoint.record().checkpoint.id;
        let event = checkpoint.record().event("checkpoint.removed");
        match *stage {
            Stage::Removed => return Ok(()),
            Stage::Durable => {
                storage.catalog.write_freeing(|change| change.remove_kept(id).and(change.log(&event)))?
            }
            Stage::Sealed(_) => self.ownership.drop_claim(Key::Checkpoint(id)),
        }
        *stage = Stage::Removed;
        registry.remove_checkpoint(checkpoint);
        storage.catalog.lineage().remove(&checkpoint.id());
        self.deleted_files(&checkpoint.record().project, &checkpoint.record().settings)
            .forget(&checkpoint.id());
        storage.gc.request();
        Ok(())
    }
}
