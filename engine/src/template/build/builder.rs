//! One build's guest, log and use of the cache.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use forkling_snapshot::{Checkpoint, CheckpointId};
use serde::Serialize;

use super::Stage;
use crate::runtime::{BOOT_MEMORY, BOOT_TIME, Runtime, Surroundings, Vm, VmOptions};
use crate::storage::{Storage, Survives};
use crate::template::{Log, Templates};
use crate::{BuildOptions, Cancel, LogLine, Project, Result, SandboxId, Shape, Traffic};

pub(crate) struct Builder<'a> {
    pub(super) templates: &'a Templates,
    pub(super) project: &'a Project,
    pub(super) runtime: &'a Runtime,
    pub(super) storage: &'a Storage,
    pub(super) shape: Shape,
    pub(super) options: BuildOptions,
    /// The build counts as a job for as long as this lives.
    pub(super) cancel: Arc<Cancel>,
    log: Log<'a>,
    steps_begun: usize,
    /// Whether the present step runs although it is cached.
    pub(super) force: bool,
    /// At most one runs at a time.
    guest: Option<Arc<Vm>>,
    /// The checkpoint that the guest's disk equals, if another step may use that guest.
    guest_is_at: Option<CheckpointId>,
}

impl<'a> Builder<'a> {
    /// The caller keeps the engine open meanwhile, so that a shutdown finds this build.
    pub fn new(
        templates: &'a Templates,
        project: &'a Project,
        shape: Shape,
        cancel: &Cancel,
        log: Log<'a>,
    ) -> Self {
        let runtime = &*templates.sandboxes.runtime;
        Self {
            templates,
            project,
            runtime,
            storage: &templates.sandboxes.storage,
            shape,
            options: BuildOptions::default(),
            cancel: runtime.jobs.enter(cancel),
            log,
            steps_begun: 0,
            force: false,
            guest: None,
            guest_is_at: None,
        }
    }

    pub(super) fn say(&self, is_output: bool, text: String) {
        (self.log)(LogLine { step: self.steps_begun.saturating_sub(1), is_output, text });
    }

    pub(super) fn downloads(&self) -> PathBuf {
        self.templates.home.downloads_of(self.project)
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
            let Some(guest) = self.guest.take() else { return error.during(title) };
            self.note_denials(&guest);
            guest.abandon(error).during(title)
        })
    }

    /// A step that failed for want of the network seldom says so.
    fn note_denials(&self, guest: &Vm) {
        let console = guest.console.tail();
        let console = String::from_utf8_lossy(&console);
        let own = console.lines().filter_map(|line| line.strip_prefix("forkling: ")?.split_once(' '));
        own.rev().take(3).for_each(|(_, text)| self.note(text));
    }

    /// Starts a guest as any sandbox's is started, but tells neither the catalog nor the listings.
    pub(super) fn start(&mut self, checkpoint: &Checkpoint, traffic: &Traffic) -> Result<Arc<Vm>> {
        self.start_as(
            checkpoint,
            VmOptions {
                id: Some(&SandboxId::random()),
                surroundings: Surroundings::limited_by(traffic)?,
                ..VmOptions::hidden(self.shape)
            },
        )
    }

    /// A copy that runs only to make its disk whole. Its processes must not act on the world meanwhile.
    pub(super) fn start_offline(&mut self, checkpoint: &Checkpoint) -> Result<Arc<Vm>> {
        self.start_as(checkpoint, VmOptions::hidden(self.shape))
    }

    fn start_as(&mut self, checkpoint: &Checkpoint, options: VmOptions<'_>) -> Result<Arc<Vm>> {
        self.end_guest();
        let _reservation =
            self.templates.sandboxes.reserve_memory(self.shape.memory_bytes.min(BOOT_MEMORY))?;
        let guest = self.runtime.start(checkpoint, options, |guest| self.cancel.watch(guest))?;
        Ok(self.guest.insert(guest).clone())
    }

    /// A guest whose disk is `files`.
    pub(super) fn guest_at(&mut self, files: &Checkpoint) -> Result<Arc<Vm>> {
        if let Some(guest) = self.guest.clone().filter(|_| self.guest_is_at == Some(files.id())) {
            return Ok(guest);
        }
        self.runtime.check_linux()?;
        let guest = self.start(files, &Traffic::default())?;
        self.guest_is_at = Some(files.id());
        Ok(guest)
    }

    /// A stream to its agent.
    pub(super) fn agent_at(&mut self, files: &Checkpoint) -> Result<UnixStream> {
        agent(&*self.guest_at(files)?)
    }

    pub(super) fn end_guest(&mut self) {
        self.guest_is_at = None;
        if let Some(guest) = self.guest.take() {
            guest.worker.kill_unless_ended();
        }
    }

    /// Takes the stage to the disk that `work` makes of it, or that the cache has for the same `inputs`.
    ///
    /// A key names the very checkpoint before it, so a step that runs anew makes all later ones run too.
    pub(super) fn change(
        &mut self,
        stage: &mut Stage,
        inputs: &impl Serialize,
        work: impl FnOnce(&mut Self, &Checkpoint) -> Result<()>,
    ) -> Result<()> {
        let storage = self.storage;
        let inputs = serde_json::to_vec(&(self.project.qualify(&stage.origin), inputs))
            .expect("plain data always encodes");
        let key = blake3::hash(&inputs).to_string();
        let cached = storage.catalog.step(&key)?.filter(|_| !self.force && !self.options.no_cache);
        let files = if let Some(files) = cached.and_then(|id| storage.store.load(id).ok()) {
            storage.catalog.write(Survives::Crash, |change| change.touch_step(&key))?;
            self.note("CACHED");
            files
        } else {
            work(self, &stage.files)?;
            let files = self.guest_at(&stage.files)?.seal_files(&self.storage.store)?;
            self.guest_is_at = Some(files.id());
            storage.persist(&files)?;
            storage.catalog.write(Survives::PowerCut, |change| {
                change.add_checkpoint(&files, SystemTime::now())?;
                change.put_step(&key, files.id())
            })?;
            files
        };
        stage.origin = files.id().to_string();
        stage.files = files;
        Ok(())
    }
}

impl Drop for Builder<'_> {
    fn drop(&mut self) {
        self.end_guest();
    }
}

/// A stream for a request that runs nothing of the user's, and so must not stall.
pub(super) fn agent(guest: &Vm) -> Result<UnixStream> {
    let stream = guest.agent(Some(BOOT_TIME))?;
    stream.set_write_timeout(Some(BOOT_TIME)).map_err(crate::Error::failed)?;
    Ok(stream)
}
