//! One build's guest, log and use of the cache.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forkling_snapshot::{Checkpoint, CheckpointId};
use serde::Serialize;

use super::stage::Stage;
use crate::cancel::Entered;
use crate::catalog::{Record, Survives};
use crate::engine::Core;
use crate::guest::{BOOT_TIME, Guest};
use crate::template::BOOT_MEMORY;
use crate::{BuildOptions, Cancel, LogLine, Result, Settings, Shape};

pub(crate) struct Builder<'a> {
    pub(super) core: &'a Core,
    pub(super) shape: Shape,
    pub(super) options: BuildOptions,
    pub(super) cancel: Cancel,
    log: &'a (dyn Fn(LogLine) + Sync),
    steps_begun: usize,
    /// Whether the present step runs although it is cached.
    pub(super) force: bool,
    /// At most one runs at a time.
    guest: Option<Arc<Guest>>,
    /// The checkpoint that the guest's disk equals, if another step may use that guest.
    guest_is_at: Option<CheckpointId>,
    _entered: Entered<'a>,
}

impl<'a> Builder<'a> {
    /// The caller keeps the engine open meanwhile, so that a shutdown finds this build.
    pub fn new(core: &'a Core, shape: Shape, cancel: &Cancel, log: &'a (dyn Fn(LogLine) + Sync)) -> Self {
        let _entered = core.jobs.enter(cancel);
        let (options, cancel) = (BuildOptions::default(), cancel.clone());
        Self {
            core,
            shape,
            options,
            cancel,
            log,
            steps_begun: 0,
            force: false,
            guest: None,
            guest_is_at: None,
            _entered,
        }
    }

    pub(super) fn say(&self, is_output: bool, text: String) {
        (self.log)(LogLine { step: self.steps_begun.saturating_sub(1), is_output, text });
    }

    pub(super) fn note(&self, text: impl std::fmt::Display) {
        self.say(false, format!("  {text}"));
    }

    /// Does `work` as one step of the log. Its failure names the step.
    pub(super) fn titled<T>(&mut self, title: &str, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.cancel.check()?;
        self.steps_begun += 1;
        self.say(false, title.to_owned());
        work(self).map_err(|error| {
            self.guest.as_ref().inspect(|guest| self.note_denials(guest));
            self.guest.take().map_or(error.clone(), |guest| guest.abandon(error)).during(title)
        })
    }

    /// A step that failed for want of the network seldom says so.
    fn note_denials(&self, guest: &Guest) {
        let console = guest.console.tail();
        let console = String::from_utf8_lossy(&console);
        let own = console.lines().filter_map(|line| line.strip_prefix("forkling: ")?.split_once(' '));
        own.rev().take(3).for_each(|(_, text)| self.note(text));
    }

    /// Starts a guest as any sandbox's is started, but tells neither the catalog nor the listings.
    pub(super) fn start(&mut self, checkpoint: &Checkpoint, settings: Settings) -> Result<Arc<Guest>> {
        self.end_guest();
        let _room = self.core.reserve_memory(self.shape.memory_bytes.min(BOOT_MEMORY))?;
        let record = Record::hidden(checkpoint, self.shape, settings);
        let guest = Guest::start(self.core, checkpoint, &record, |guest| self.cancel.watch(guest))?;
        Ok(self.guest.insert(guest).clone())
    }

    /// A guest whose disk is `files`.
    pub(super) fn guest_at(&mut self, files: &Checkpoint) -> Result<Arc<Guest>> {
        if let Some(guest) = self.guest.clone().filter(|_| self.guest_is_at == Some(files.id())) {
            return Ok(guest);
        }
        self.core.check_linux()?;
        self.start(files, Settings::default()).inspect(|_| self.guest_is_at = Some(files.id()))
    }

    pub(super) fn end_guest(&mut self) {
        self.guest_is_at = None;
        self.guest.take().map(|guest| guest.worker.kill_unless_ended());
    }

    pub(super) fn seal_files(&self, guest: &Guest) -> Result<Arc<Checkpoint>> {
        guest.while_frozen(|| Ok(guest.seal_files(&self.core.store, &guest.worker.stop()?)))
    }

    /// Takes the stage to the disk that `work` makes of it, or that the cache has for the same `inputs`.
    ///
    /// A key names the very checkpoint before it, so a step that runs anew makes all later ones run too.
    pub(super) fn change(
        &mut self,
        stage: &mut Stage,
        inputs: &impl Serialize,
        work: impl FnOnce(&mut Self, &Checkpoint) -> Result<Arc<Guest>>,
    ) -> Result<()> {
        let core = self.core;
        let inputs = serde_json::to_vec(&(&stage.origin, inputs)).expect("plain data always encodes");
        let key = blake3::hash(&inputs).to_string();
        let cached = core.catalog.step(&key)?.filter(|_| !self.force && !self.options.no_cache);
        let files = if let Some(files) = cached.and_then(|id| core.store.load(id).ok()) {
            core.catalog.write(Survives::Crash, |change| change.touch_step(&key))?;
            self.note("CACHED");
            files
        } else {
            let guest = work(self, &stage.files)?;
            let files = self.seal_files(&guest)?;
            self.guest_is_at = Some(files.id());
            core.persist(&files)?;
            core.catalog.write(Survives::PowerCut, |change| {
                change.add_checkpoint(&files, SystemTime::now())?;
                change.put_step(&key, files.id())
            })?;
            files
        };
        (stage.origin, stage.files) = (files.id().to_string(), files);
        Ok(())
    }
}

impl Drop for Builder<'_> {
    fn drop(&mut self) {
        self.end_guest();
    }
}

/// A stream for a request that runs nothing of the user's, and so must not stall.
pub(super) fn agent(guest: &Guest) -> Result<UnixStream> {
    const PATIENCE: Option<Duration> = Some(BOOT_TIME);
    let stream = guest.agent(PATIENCE)?;
    stream.set_write_timeout(PATIENCE).map_err(crate::Error::failed).map(|()| stream)
}
