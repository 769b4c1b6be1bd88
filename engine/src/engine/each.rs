//! Tries several commands from one state, each in a fork of its own.

use std::cmp::Reverse;
use std::io::{self, ErrorKind, Read, Write};
use std::num::NonZero;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use forkling_protocol::{Command, client};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use utoipa::ToSchema;

use super::Engine;
use crate::compare::{Selection, View, compare};
use crate::sandbox::Named;
use crate::util::on_threads;
use crate::{
    Cancel, CheckpointOptions, DiffOptions, Error, FileChange, ForkOptions, Result, SandboxId, Settings,
};

const MAX_COMMANDS: usize = 4096;
const MAX_PATCHES: usize = 256 << 20;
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
    /// Runs in the fork of each command that exits with 0. The last line that it prints is the score.
    pub score: Option<String>,
    /// Keeps the fork with the highest score. Of equals, it keeps the first.
    pub keep_best: bool,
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
    /// Why it has no exit code, no files or no score, such as a guest that crashed.
    pub error: Option<String>,
    /// The last 64 KiB of each.
    pub stdout: String,
    /// The end of its standard error.
    pub stderr: String,
    /// How long it ran.
    pub seconds: f64,
    /// The files that it changed, if a diff was asked for.
    pub files: Option<Vec<FileChange>>,
    /// With a diff that has `patches` and `relative`, its change as `git apply` takes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patch: Option<String>,
    /// What the scoring command said of it.
    #[serde(default)]
    pub score: Option<f64>,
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
    before: Option<(View, Selection)>,
    /// The place of the first command that is known to have succeeded.
    winner: AtomicUsize,
    patch_bytes: AtomicUsize,
    /// The highest score so far, with its command's place and its fork.
    best: Mutex<Option<(f64, Reverse<usize>, SandboxId)>>,
}

impl Engine {
    /// Runs each command in its own fork of the state that a sandbox or checkpoint has now, and removes the forks.
    pub fn each(&self, source: &str, options: &EachOptions, cancel: &Cancel) -> Result<Vec<Trial>> {
        let _actor = self.act();
        let count = options.commands.len();
        let is_in_range = (1..=MAX_COMMANDS).contains(&count);
        ensure!(is_in_range, invalid!("give 1 to {MAX_COMMANDS} commands, not {count}"));
        ensure!(
            !options.keep_best || options.score.is_some(),
            invalid!("keeping the best needs a scoring command")
        );
        ensure!(!(options.keep_best && options.keep_first), invalid!("keep the first or the best, not both"));
        let selection = options.diff.as_ref().map(DiffOptions::selection).transpose()?;
        let found = self.replicator.find(&self.project, source)?;
        self.sandboxes.check_budget(&found.id())?;
        let _job = self.runtime.jobs.enter(cancel);
        let trials = match &found {
            Named::Checkpoint(checkpoint) => self.try_all(&checkpoint.id(), options, selection, cancel),
            Named::Sandbox(sandbox) => {
                let checkpoint = self.sandboxes.checkpoint(sandbox, &CheckpointOptions::default())?.id;
                let trials = self.try_all(&checkpoint, options, selection, cancel);
                // One that cannot be removed is listed, and is no reason to withhold the results.
                let _ = self.remove(&checkpoint);
                trials
            }
        };
        trials.map_err(|error| error.during(format_args!("cannot try commands in {source}")))
    }

    /// `selection` is where to look for changed files.
    fn try_all(
        &self,
        checkpoint: &str,
        options: &EachOptions,
        selection: Option<Selection>,
        cancel: &Cancel,
    ) -> Result<Vec<Trial>> {
        let before =
            selection.map(|it| self.view(checkpoint, &it.roots).map(|view| (view, it))).transpose()?;
        let (winner, best) = (usize::MAX.into(), Mutex::default());
        let search =
            Search { engine: self, options, cancel, checkpoint, before, winner, best, patch_bytes: 0.into() };
        let threads = options.parallel.or(thread::available_parallelism().ok()).map_or(1, NonZero::get);
        let places = Vec::from_iter(0..options.commands.len());
        self.trying.lock().push(checkpoint.to_owned());
        let mut trials = on_threads(threads, &places, |place| search.attempt(*place));
        let mut trying = self.trying.lock();
        trying
            .iter()
            .position(|other| other == checkpoint)
            .into_iter()
            .for_each(|own| _ = trying.swap_remove(own));
        drop(trying);
        let outcome = cancel.check();
        let mut winner = search.winner.into_inner();
        if let Some((_, Reverse(place), fork)) = search.best.into_inner() {
            (winner, trials[place].kept) = (place, Some(fork));
        }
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
        let _actor = self.engine.act();
        let source = self.engine.replicator.find(&self.engine.project, self.checkpoint);
        let fork = match source.and_then(|source| self.engine.fork_here(&source, ForkOptions::default())) {
            Ok(mut forks) => forks.remove(0).id,
            Err(error) => return Trial { error: Some(error.to_string()), ..trial },
        };
        let ran = self.run(&fork, &mut trial, &is_wanted);
        let claim = |trial: &mut Trial| {
            let has_succeeded =
                trial.exit_code == Some(0) && trial.score.is_some() == self.options.score.is_some();
            if self.options.keep_first && has_succeeded {
                self.winner.fetch_min(place, Relaxed);
                trial.kept = Some(fork.clone());
            }
        };
        claim(&mut trial);
        let outcome = ran.and_then(|()| self.note_changes(&fork, &mut trial));
        // After the diff, which is not to show what the scoring command writes.
        let outcome = outcome.and_then(|()| self.score(&fork, &mut trial, &is_wanted));
        claim(&mut trial);
        if let Some(error) = outcome.err().filter(|_| trial.exit_code.is_some() || is_wanted()) {
            // A connection that breaks does not say why.
            let stopped = self.engine.configure(fork.as_str(), |_| ()).ok().and_then(|info| info.reason);
            trial.error = Some(stopped.unwrap_or_else(|| error.to_string()));
        }
        let loser = match trial.score.filter(|_| self.options.keep_best) {
            Some(score) => self.compete((score, Reverse(place), fork)),
            None => trial.kept.is_none().then_some(fork),
        };
        if let Some(fork) = loser
            && let Err(error) = self.engine.remove(fork.as_str())
        {
            trial.error.get_or_insert(format!("the fork {fork} was not removed: {error}"));
        }
        trial
    }

    /// Gives the fork that is no longer the best, if any.
    fn compete(&self, entry: (f64, Reverse<usize>, SandboxId)) -> Option<SandboxId> {
        let mut best = self.best.lock();
        let wins = best.as_ref().is_none_or(|best| (entry.0, entry.1) > (best.0, best.1));
        if wins { best.replace(entry).map(|(.., fork)| fork) } else { Some(entry.2) }
    }

    fn score(
        &self,
        fork: &SandboxId,
        trial: &mut Trial,
        is_wanted: &(dyn Fn() -> bool + Sync),
    ) -> Result<()> {
        let Some(command) = self.options.score.clone().filter(|_| trial.exit_code == Some(0)) else {
            return Ok(());
        };
        let mut scoring = Trial { command, ..Trial::default() };
        self.run(fork, &mut scoring, is_wanted)?;
        let last_line = |text: &str| text.trim().lines().next_back().unwrap_or_default().trim().to_owned();
        // Its exit code does not count: `grep -c` and test runners fail for a poor result.
        let said = last_line(&scoring.stdout);
        let score =
            said.parse().ok().filter(|score: &f64| score.is_finite() && scoring.exit_code != Some(124));
        trial.score = Some(score.ok_or_else(|| {
            let (code, complaint) = (scoring.exit_code.unwrap_or_default(), last_line(&scoring.stderr));
            invalid!("the scoring command ended with {said:.80?} and exit code {code}, not with a number {complaint:.200}")
        })?);
        if self.options.keep_best || self.options.keep_first {
            let output = [&*trial.stdout, &trial.stderr].concat();
            let output =
                output[output.ceil_char_boundary(output.len().saturating_sub(Settings::MAX_OUTPUT))..].into();
            self.engine.configure(fork.as_str(), |it| (it.score, it.output) = (trial.score, Some(output)))?;
        }
        Ok(())
    }

    fn run(&self, fork: &SandboxId, trial: &mut Trial, is_wanted: &(dyn Fn() -> bool + Sync)) -> Result<()> {
        let EachOptions { timeout_ms, user, workdir: cwd, .. } = self.options.clone();
        let argv = ["/bin/sh", "-c", &trial.command].map(str::to_owned).to_vec();
        let stream = self.engine.connect(fork.as_str())?;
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

    fn note_changes(&self, fork: &SandboxId, trial: &mut Trial) -> Result<()> {
        if let (Some((before, selection)), Some(options)) = (&self.before, &self.options.diff) {
            let diff =
                compare(before, &self.engine.view(fork.as_str(), &selection.roots)?, options, selection)?;
            let patches = diff.files.iter().flat_map(|file| &file.patch).chain(&diff.patch);
            let len = patches.map(String::len).sum();
            let fits = len == 0 || self.patch_bytes.fetch_add(len, Relaxed) + len <= MAX_PATCHES;
            ensure!(fits, invalid!("the patches of all commands may take 256 MiB; exclude some files"));
            (trial.files, trial.patch) = (Some(diff.files), diff.patch);
        }
        Ok(())
    }
}
