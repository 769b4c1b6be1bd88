//! What follows every boot and restore: the clock, the kernel's randomness, the identity, and the guest's own hooks.
//!
//! This is on the path of every resume and fork, so nothing here but a hook waits for the disk.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use forkling_protocol::{Command, Exit, Identity, Start};
use parking_lot::Mutex;
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::answer::{Context, Result};
use crate::child::{Children, command_presets};
use crate::outlet::Outlets;
use crate::{etc, sys, users};

const MAX_HOSTNAME: usize = 64;

/// How long a new identity stays in the cache. Left to the kernel, it would reach the disk after half a minute,
/// and cost a quiet sandbox a second recovery point.
const SYNC_DELAY: Duration = Duration::from_secs(2);

pub struct Machine {
    random: File,
    identity: Mutex<Option<Identity>>,
    sync_at: Mutex<Option<Instant>>,
}

impl Machine {
    pub fn new() -> Result<Self> {
        let random = File::open("/dev/urandom").context("cannot open /dev/urandom")?;
        let machine = Self { random, identity: Mutex::default(), sync_at: Mutex::default() };
        machine.repair_etc();
        Ok(machine)
    }

    /// Returns whether the guest had another identity until now, and so is a copy.
    pub fn start(&self, start: &Start) -> Result<bool> {
        let seconds = start.unix_nanos / 1_000_000_000;
        let nanos = start.unix_nanos % 1_000_000_000;
        let now = Timespec { tv_sec: seconds.cast_signed(), tv_nsec: nanos.cast_signed() };
        clock_settime(ClockId::Realtime, now).context("cannot set the clock")?;
        sys::reseed(&self.random, start.seed).context("cannot reseed the kernel")?;
        let Some(mut identity) = start.identity.clone() else { return Ok(false) };

        identity.hostname.truncate(identity.hostname.floor_char_boundary(MAX_HOSTNAME));
        rustix::system::sethostname(identity.hostname.as_bytes()).context("cannot set the host name")?;
        let old = self.identity.lock().replace(identity.clone());
        let is_copy = old.is_some();
        let old_hostname = old.map_or_else(etc::stored_hostname, |old| old.hostname);
        warn(etc::write_identity(&identity, &old_hostname));
        *self.sync_at.lock() = Some(Instant::now() + SYNC_DELAY);
        Ok(is_copy)
    }

    pub fn identity(&self) -> Option<Identity> {
        self.identity.lock().clone()
    }

    /// Puts the agent's lines back after a boot, or after an image's files have replaced them.
    pub fn repair_etc(&self) {
        warn(etc::prepare());
        if let Some(identity) = self.identity() {
            warn(etc::write_identity(&identity, &identity.hostname));
        }
    }

    /// How long it is until [`Self::take_due_sync`] gives true, if it is going to.
    pub fn time_to_sync(&self) -> Option<Duration> {
        self.sync_at.lock().map(|time| time.saturating_duration_since(Instant::now()))
    }

    /// Whether the caller is now to run [`etc::sync`].
    pub fn take_due_sync(&self) -> bool {
        self.sync_at.lock().take_if(|time| *time <= Instant::now()).is_some()
    }
}

/// A guest whose disk is full or read-only can still be forked.
fn warn(written: std::io::Result<()>) {
    if let Err(error) = written {
        eprintln!("forkling-agent warns: cannot write its lines in /etc: {error}");
    }
}

/// The guest's own programs for the moment when it has become a new sandbox.
const HOOKS: &str = "/etc/forkling/after-fork.d";

/// How long commands wait for all of them together.
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// Runs the hooks in the order of their names. Once the time is up, the rest start without a wait.
pub fn run_after_fork(children: &Children) {
    let Ok(entries) = fs::read_dir(HOOKS) else { return };
    let mut programs: Vec<PathBuf> =
        entries.flatten().map(|entry| entry.path()).filter(|path| is_program(path)).collect();
    programs.sort();
    let deadline = Instant::now() + TIME_LIMIT;
    for program in programs {
        let name = program.display();
        match run(children, &program, deadline) {
            Ok(Some(Exit { code: Some(0), .. })) => {}
            Ok(Some(_)) => eprintln!("forkling-agent warns: {name} failed"),
            Ok(None) => eprintln!("forkling-agent warns: {name} is still running"),
            Err(error) => eprintln!("forkling-agent warns: {error}"),
        }
    }
}

fn is_program(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
}

fn run(children: &Children, program: &Path, deadline: Instant) -> Result<Option<Exit>> {
    let command = Command { argv: vec![program.display().to_string()], ..Command::default() };
    let console = || File::options().write(true).open("/dev/console").context("cannot open the console");
    let stdio = [Stdio::null(), console()?.into(), console()?.into()];
    let child = children.spawn(&command, &users::find(None)?, stdio, command_presets())?;
    while child.exit().is_none() && Instant::now() < deadline {
        Outlets::default().wait(&[child.exited.as_fd()], Some(deadline));
    }
    Ok(child.exit())
}
