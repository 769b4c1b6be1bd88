//! From a template's files to its warm checkpoint: a boot, the start command and the ready check.

use std::net::Shutdown;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use forkling_image::Image as DefaultDisk;
use forkling_protocol::{Command, client};
use forkling_snapshot::Checkpoint;
use forkling_sources::{Config, dockerfile};

use super::command::{Ending, connect};
use super::{Builder, Stage, agent, defaults};
use crate::runtime::{Vm, files_only};
use crate::storage::{Blueprint, Launch};
use crate::{BuildOptions, Error, Recipe, Result, Traffic, format_size};

const READY_SECONDS: u64 = 300;
const BETWEEN_CHECKS: Duration = Duration::from_millis(250);
/// What a start command gets when there is no ready check.
const GRACE: Duration = Duration::from_secs(1);

/// What a build has made, not yet durable.
pub(super) struct Product {
    pub blueprint: Blueprint,
    pub warm: Arc<Checkpoint>,
    pub files: Option<Arc<Checkpoint>>,
}

impl Launch {
    /// `sets_command` says that the build's own Dockerfile has an ENTRYPOINT or CMD.
    pub(super) fn overridden(
        mut self,
        options: &BuildOptions,
        config: &Config,
        sets_command: bool,
    ) -> Result<Self> {
        let argv = |script: &String| match script.trim() {
            "" => Vec::new(),
            _ => dockerfile::Command::Shell(script.clone()).argv(&config.shell),
        };
        let own = [&config.entrypoint[..], &config.cmd].concat();
        if options.start_image_command && own.is_empty() {
            return Err(invalid!("the image has no ENTRYPOINT or CMD to start"));
        }
        let own = (sets_command || options.start_image_command).then_some(own);
        if let Some(start) = options.start_command.as_ref().map(argv).or(own) {
            self.start = start;
            self.ready.clear();
        }
        self.ready = options.ready_command.as_ref().map_or(self.ready, argv);
        self.ready_seconds = options.ready_timeout_seconds.or(self.ready_seconds);
        Ok(self)
    }
}

impl Builder<'_> {
    pub(super) fn finish(&mut self, stage: Stage) -> Result<Product> {
        let Stage { files, config, launch, sets_command, .. } = stage;
        let launch = launch.overridden(&self.options, &config, sets_command)?;
        self.shape.disk_bytes = files.disk.size();
        // A guest of its own, so that nothing of the steps stays in the template's memory.
        self.end_guest();
        let guest = self.guest_at(&files)?;
        client::set_defaults(agent(&guest)?, &defaults(&config))?;
        let files = Some(guest.seal_files(&self.storage.store)?);
        let warm = self.launch(&guest, &config, &launch)?;
        Ok(Product { blueprint: Blueprint { shape: self.shape, config, launch }, warm, files })
    }

    /// Boots a built template's `files` in this builder's shape, and returns the checkpoint that sandboxes start from.
    pub fn reshape(&mut self, files: &Checkpoint, blueprint: &Blueprint) -> Result<Arc<Checkpoint>> {
        let least = files.disk.size();
        ensure!(self.shape.disk_bytes >= least, invalid!("its disk needs at least {}", format_size(least)));
        self.runtime.check_linux()?;
        let files = files_only(&self.storage.store, files.disk.grown(self.shape.disk_bytes), true);
        let warm = self.start(&files, &Traffic::default()).and_then(|guest| {
            self.launch(&guest, &blueprint.config, &blueprint.launch).map_err(|error| guest.abandon(error))
        });
        self.cancel.check().and(warm)
    }

    pub(super) fn launch(&self, guest: &Vm, config: &Config, launch: &Launch) -> Result<Arc<Checkpoint>> {
        // The steps may well have replaced or removed Python.
        if let Some(image) = launch.warm_up.as_deref().and_then(DefaultDisk::from_name) {
            guest.warm_up(Recipe::warm_up(image)).unwrap_or_else(|error| self.note(error));
        }
        let command = |argv: &[String]| Command {
            argv: argv.to_vec(),
            env: launch.env.clone(),
            user: config.user.clone(),
            ..Command::default()
        };
        let mut stream = None;
        if let Some(last) = launch.start.last() {
            let is_script = !config.shell.is_empty() && launch.start.starts_with(&config.shell);
            let shown = if is_script { last.clone() } else { launch.start.join(" ") };
            self.note(format_args!("start: {shown}"));
            stream = Some(connect(guest, &command(&launch.start))?);
        }
        let job = stream.as_ref().map(|stream| client::spawn(stream, command(&launch.start))).transpose();
        let job = job.map_err(|error| Error::from(error).during("the start command"))?;
        let (ended, endings) = mpsc::channel();
        thread::scope(|scope| {
            if let Some(job) = job {
                let ended = &ended;
                let follow = move || _ = ended.send(self.follow(job, true));
                thread::Builder::new().spawn_scoped(scope, follow).map_err(Error::failed)?;
            }
            // A command that ends well may have left a server behind, or be a shell with no input.
            let check = |end: Result<Ending>| end?.check("the start command");
            let wait = |time| endings.recv_timeout(time).map_or(Ok(()), check);
            let ready = if !launch.ready.is_empty() {
                self.await_ready(guest, command(&launch.ready), launch.ready_seconds, &wait)
            } else if stream.is_some() {
                wait(GRACE)
            } else {
                Ok(())
            };
            if let Some(stream) = &stream {
                let _ = stream.shutdown(Shutdown::Both);
            }
            ready
        })?;
        self.runtime.seal_template(&self.storage.store, guest)
    }

    /// `wait` passes the time, and fails if the start command does.
    fn await_ready(
        &self,
        guest: &Vm,
        mut check: Command,
        seconds: Option<u64>,
        wait: &dyn Fn(Duration) -> Result<()>,
    ) -> Result<()> {
        let began = Instant::now();
        let seconds = seconds.unwrap_or(READY_SECONDS);
        let left = || Duration::from_secs(seconds).saturating_sub(began.elapsed());
        let mut last = None;
        loop {
            check.timeout_ms = Some(left().max(GRACE).as_millis().try_into().unwrap_or(u64::MAX));
            let ending =
                self.execute(guest, &check, false).map_err(|error| error.during("the ready check"))?;
            let Err(error) = ending.check("the ready check") else {
                self.note("ready");
                return wait(Duration::ZERO);
            };
            // An attempt that the deadline cut short says less than the one before it.
            let error = last.take().filter(|_| ending.exit.timed_out).unwrap_or(error);
            wait(BETWEEN_CHECKS)?;
            ensure!(!left().is_zero(), error.during(format_args!("not ready after {seconds} s")));
            last = Some(error);
        }
    }
}
