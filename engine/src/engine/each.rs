//! Tries several commands from one state, each in a fork of its own.

use std::io::{self, ErrorKind, Read, Write};
use std::num::NonZero;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use forkling_protocol::{Command, client};
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use utoipa::ToSchema;

use super::Engine;
use crate::compare::{View, compare};
use crate::sandbox::Named;
use crate::util::on_threads;
use crate::{Cancel, CheckpointOptions, DiffOptions, Error, FileChange, Result, SandboxId};

const MAX_COMMANDS: usize = 4096;
const MAX_OUTPUT: usize = 64 << 10;
/// How soon a command that is no longer wanted ends.
const POLL: Duration = Duration::from_millis(100);

/// The commands to try, each in a fork of its own.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema, SmartDefault)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EachOptions {
    /// For `sh -c`.
    pub commands: Vec<String>,
    /// How many run at a time. By default one for each of the host's processors.
    #[schema(value_type = Option<usize>, minimum = 1)]
    pub parallel: Option<NonZero<usize>>,
    /// Keeps the fork of the first command, in the order given, that exits with 0, and gives up on those after it.
    pub keep_first: bool,
    /// After this long, a command is killed.
    pub timeout_ms: Option<u64>,
    /// Who runs them; by default root.
    pub user: Option<String>,
    /// Where they run.
    pub workdir: Option<String>,
    /// Where to look for changed files, if at all.
    #[default(Some(DiffOptions::default()))]
    pub diff: Option<DiffOptions>,
}

/// What came of one command. With neither an exit code nor an error, it was given up because an earlier one succeeded.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Trial {
    /// The command.
    pub command: String,
    /// 128+N for a signal, and 124 for the time-out.
    pub exit_code: Option<u8>,
    /// Why it has no exit code or no files, such as a guest that crashed.
    pub error: Option<String>,
    /// The last 64 KiB of each.
    pub stdout: String,
    /// The end of its standard error.
    pub stderr: String,
    /// How long it ran.
    pub seconds: f64,
    /// The files that it changed, if a diff was asked for.
    pub files: Option<Vec<FileChange>>,
    /// Its fork, if that was kept.
    pub kept: Option<SandboxId>,
}

/// A stream that fails once its answer is no longer wanted.
struct Wanted<'a>(UnixStream, &'a (dyn Fn() -> bool + Sync));

impl Wanted<'_> {
    fn retry(&mut self, mut call: impl FnMut(&mut UnixStream) -> io::Result<usize>) -> io::Result<usize> {
        while self.1() {
            match call(&mut self.0) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                other => return other,
            }
        }
        Err(ErrorKind::ConnectionAborted.into())
    }
}

impl Read for Wanted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(|stream| stream.read(buffer))
    }
}

impl Write for Wanted<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Search<'a> {
    engine: &'a Engine,
    options: &'a EachOptions,
    cancel: &'a Cancel,
    checkpoint: &'a str,
    /// The checkpoint's files, and where they were looked for.
    before: Option<(View, Vec<String>)>,
    /// The place of the first command that is known to have succeeded.
    winner: AtomicUsize,
}

impl Engine {
    /// Runs each command in its own fork of the state that a sandbox or checkpoint has now, and removes the forks.
    pub fn each(&self, source: &str, options: &EachOptions, cancel: &Cancel) -> Result<Vec<Trial>> {
        let _actor = self.act();
        let count = options.commands.len();
        let is_in_range = (1..=MAX_COMMANDS).contains(&count);
        ensure!(is_in_range, invalid!("give 1 to {MAX_COMMANDS} commands, not {count}"));
        let roots = options.diff.as_ref().map(DiffOptions::roots).transpose()?;
        let found = self.replicator.find(&self.project, source)?;
        self.sandboxes.check_budget(&found.id())?;
        let _job = self.runtime.jobs.enter(cancel);
        let trials = match &found {
            Named::Checkpoint(checkpoint) => self.try_all(&checkpoint.id(), options, roots, cancel),
            Named::Sandbox(sandbox) => {
                let checkpoint = self.sandboxes.checkpoint(sandbox, &CheckpointOptions::default())?.id;
                let trials = self.try_all(&checkpoint, options, roots, cancel);
                // One that cannot be removed is listed, and is no reason to withhold the results.
                let _ = self.remove(&checkpoint);
                trials
            }
        };
        trials.map_err(|error| error.during(format_args!("cannot try commands in {source}")))
    }

    /// `roots` are where to look for changed files.
    fn try_all(
        &self,
        checkpoint: &str,
        options: &EachOptions,
        roots: Option<Vec<String>>,
        cancel: &Cancel,
    ) -> Result<Vec<Trial>> {
        let before =
            roots.map(|roots| self.view(checkpoint, &roots).map(|view| (view, roots))).transpose()?;
        let search = Search { engine: self, options, cancel, checkpoint, before, winner: usize::MAX.into() };
        let threads = options.parallel.or(thread::available_parallelism().ok()).map_or(1, NonZero::get);
        let places = Vec::from_iter(0..options.commands.len());
        let mut trials = on_threads(threads, &places, |place| search.attempt(*place));
        let outcome = cancel.check();
        let winner = search.winner.into_inner();
        for (place, trial) in trials.iter_mut().enumerate() {
            if let Some(fork) = trial.kept.take_if(|_| place != winner || outcome.is_err()) {
                let _ = self.remove(fork.as_str());
            }
        }
        outcome.map(|()| trials)
    }

    fn view(&self, reference: &str, roots: &[String]) -> Result<View> {
        View::of(&self.sandboxes, &self.replicator.find(&self.project, reference)?, roots)
    }
}

impl Search<'_> {
    fn attempt(&self, place: usize) -> Trial {
        let mut trial = Trial { command: self.options.commands[place].clone(), ..Trial::default() };
        let is_wanted = || place < self.winner.load(Relaxed) && self.cancel.check().is_ok();
        if !is_wanted() {
            return trial;
        }
        let fork = match self.engine.fork(self.checkpoint, 1) {
            Ok(mut forks) => forks.remove(0).id,
            Err(error) => return Trial { error: Some(error.to_string()), ..trial },
        };
        let ran = self.run(fork.as_str(), &mut trial, &is_wanted);
        if self.options.keep_first && trial.exit_code == Some(0) {
            self.winner.fetch_min(place, Relaxed);
            trial.kept = Some(fork.clone());
        }
        let outcome = ran.and_then(|()| self.changes(fork.as_str())).map(|files| trial.files = files);
        if let Some(error) = outcome.err().filter(|_| trial.exit_code.is_some() || is_wanted()) {
            // A connection that breaks does not say why.
            let stopped = self.engine.configure(fork.as_str(), |_| ()).ok().and_then(|info| info.reason);
            trial.error = Some(stopped.unwrap_or_else(|| error.to_string()));
        }
        if trial.kept.is_none()
            && let Err(error) = self.engine.remove(fork.as_str())
        {
            trial.error.get_or_insert(format!("its fork {fork} was not removed: {error}"));
        }
        trial
    }

    fn run(&self, fork: &str, trial: &mut Trial, is_wanted: &(dyn Fn() -> bool + Sync)) -> Result<()> {
        let EachOptions { timeout_ms, user, workdir: cwd, .. } = self.options.clone();
        let argv = ["/bin/sh", "-c", &trial.command].map(str::to_owned).to_vec();
        let stream = self.engine.connect(fork)?;
        let began = Instant::now();
        stream.set_read_timeout(Some(POLL)).map_err(Error::failed)?;
        stream.set_write_timeout(Some(POLL)).map_err(Error::failed)?;
        let command = Command { argv, timeout_ms, user, cwd, ..Command::default() };
        let mut output = client::Output::new(MAX_OUTPUT);
        let exit = client::run(Wanted(stream, is_wanted), command, |event| output.add(event));
        [trial.stdout, trial.stderr] = output.text();
        trial.seconds = began.elapsed().as_secs_f64();
        trial.exit_code = Some(exit?.shell_code().ok_or(forkling_protocol::Error::Unexpected)?);
        Ok(())
    }

    fn changes(&self, fork: &str) -> Result<Option<Vec<FileChange>>> {
        let (Some((before, roots)), Some(options)) = (&self.before, &self.options.diff) else {
            return Ok(None);
        };
        Ok(Some(compare(before, &self.engine.view(fork, roots)?, options.patches)?.files))
    }
}
