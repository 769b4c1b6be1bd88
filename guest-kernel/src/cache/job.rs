//! One build in progress: it holds the shelf's lock, a scratch folder and a log.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use super::error::Error;
use super::shelf::Shelf;
use super::tools::command;

const TAIL_LINES: usize = 15;

/// Runs a tool, and ends its whole process group once standard input closes. That happens when the
/// step is over or this process dies, however it dies. The watcher is forked twice so that a tool
/// that waits for all its children does not wait for it.
const SUPERVISOR: &str = r#"exec 3<&0 </dev/null
( (read -r _ <&3; kill -TERM 0) >/dev/null 2>&1 & )
exec "$@" 2>&1 3<&-"#;

/// How far a build has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Progress {
    /// What is being done, such as "compiling the kernel".
    pub step: &'static str,
    /// The share of the whole build's time that has passed, from 0 to 1. It never falls.
    pub fraction: f64,
}

/// One run of a tool, whose progress is judged by how much it has printed.
pub struct Step {
    /// What the step does, for [`Progress::step`] and for errors.
    pub name: &'static str,
    /// The part of the whole build that this step takes.
    pub span: Range<f64>,
    /// About how many lines the tool prints.
    pub lines: u32,
}

/// One build in progress. Dropping it removes its scratch folder and releases the lock. The log stays.
pub struct Job<'a> {
    shelf: &'a Shelf,
    progress: &'a dyn Fn(Progress),
    scratch: PathBuf,
    /// Opened by the first step, so that a job with nothing to do keeps the last build's log.
    log: Option<File>,
    _lock: File,
}

impl<'a> Job<'a> {
    /// Waits for any other build on this shelf, which may have made what the caller wants.
    pub fn start(shelf: &'a Shelf, progress: &'a dyn Fn(Progress)) -> Result<Self, Error> {
        fs::create_dir_all(&shelf.folder).map_err(Error::io("create", &shelf.folder))?;
        let path = shelf.folder.join("lock");
        let lock = File::create(&path).map_err(Error::io("create", &path))?;
        match lock.try_lock() {
            Ok(()) => Ok(()),
            Err(TryLockError::WouldBlock) => {
                progress(Progress { step: "waiting for another build", fraction: 0.0 });
                lock.lock()
            }
            Err(TryLockError::Error(error)) => Err(error),
        }
        .map_err(Error::io("lock", &path))?;

        let scratch =
            std::path::absolute(shelf.folder.join("scratch")).map_err(Error::io("find", &shelf.folder))?;
        // A build that was killed leaves its folder behind.
        let _ = fs::remove_dir_all(&scratch);
        fs::create_dir(&scratch).map_err(Error::io("create", &scratch))?;
        Ok(Self { shelf, progress, scratch, log: None, _lock: lock })
    }

    /// The folder that tools run in.
    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    /// Makes a file in the scratch folder.
    pub fn write(&self, name: &str, contents: &str) -> Result<(), Error> {
        let path = self.scratch.join(name);
        fs::write(&path, contents).map_err(Error::io("write", &path))
    }

    /// Runs a program, given with its arguments, and logs what it prints.
    pub fn run(&mut self, step: Step, arguments: &[impl AsRef<OsStr>]) -> Result<(), Error> {
        let log_path = self.shelf.folder.join("build.log");
        let log = match &mut self.log {
            Some(log) => log,
            unopened => unopened.insert(File::create(&log_path).map_err(Error::io("create", &log_path))?),
        };
        let report = |done: f64| {
            let fraction = (step.span.start + (step.span.end - step.span.start) * done).min(step.span.end);
            (self.progress)(Progress { step: step.name, fraction });
        };
        report(0.0);

        let mut shell = command("/bin/sh");
        shell.args(["-c", SUPERVISOR, "sh"]).args(arguments).current_dir(&self.scratch).process_group(0);
        let spawned = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.map_err(Error::io("run", Path::new("/bin/sh")))?;
        let stdin_guard = child.stdin.take();
        let output = BufReader::new(child.stdout.take().expect("standard output is piped"));

        let mut tail = VecDeque::new();
        let mut count = 0.0;
        let logged: io::Result<()> = output.split(b'\n').try_for_each(|line| {
            let line = format!("{}\n", String::from_utf8_lossy(&line?));
            log.write_all(line.as_bytes())?;
            tail.push_back(line);
            if tail.len() > TAIL_LINES {
                tail.pop_front();
            }
            count += 1.0;
            report(count / f64::from(step.lines));
            Ok(())
        });
        // After a failure to log, the tool is ended before the wait rather than after it.
        let _stdin_guard = stdin_guard.filter(|_| logged.is_ok());
        let status = child.wait().map_err(Error::io("wait for", Path::new("/bin/sh")))?;
        logged.map_err(Error::io("write", &log_path))?;
        if status.success() {
            return Ok(());
        }
        let tail = String::from_iter(tail).trim_end().to_owned();
        Err(Error::Step { step: step.name, status, log: log_path, tail })
    }

    /// Moves `built`, a file in the scratch folder, onto the shelf as the latest build.
    pub fn publish(self, built: &str, name: &str) -> Result<PathBuf, Error> {
        self.install(built, &self.shelf.folder.join(name))?;
        self.select(name)
    }

    /// Moves `built`, a folder of files in the scratch folder, onto the shelf. Call it before publishing what needs it.
    pub fn publish_folder(&self, built: &str, name: &Path) -> Result<(), Error> {
        let to = self.shelf.folder.join(name);
        fs::create_dir_all(&to).map_err(Error::io("create", &to))?;
        let from = self.scratch.join(built);
        for entry in fs::read_dir(&from).map_err(Error::io("read", &from))? {
            let entry = entry.map_err(Error::io("read", &from))?;
            self.install(entry.path(), &to.join(entry.file_name()))?;
        }
        Ok(())
    }

    /// Makes a build that is on the shelf the latest.
    pub fn select(self, name: &str) -> Result<PathBuf, Error> {
        self.write("latest", name)?;
        self.install("latest", &self.shelf.pointer)?;
        (self.progress)(Progress { step: "done", fraction: 1.0 });
        Ok(self.shelf.folder.join(name))
    }

    /// Syncs first, so that a crash cannot leave half a file under the final name.
    fn install(&self, built: impl AsRef<Path>, to: &Path) -> Result<(), Error> {
        let from = self.scratch.join(built);
        File::open(&from).and_then(|file| file.sync_all()).map_err(Error::io("sync", &from))?;
        fs::rename(&from, to).map_err(Error::io("create", to))
    }
}

impl Drop for Job<'_> {
    /// Where a file system discards each block as it is freed, deleting a kernel's tree takes minutes. So a process
    /// of its own does that, and may outlive this one.
    fn drop(&mut self) {
        let trash = self.scratch.with_file_name("trash");
        if fs::rename(&self.scratch, &trash).is_err() {
            let _ = fs::remove_dir_all(&self.scratch);
        }
        let mut shell = command("sh");
        shell.args(["-c", r#"rm -rf "$1" &"#, "sh"]).arg(trash).current_dir("/").process_group(0);
        let _ = shell.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
    }
}
