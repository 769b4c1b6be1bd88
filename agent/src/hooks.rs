//! The guest's own programs for a boot, and for the moment when it has become a new sandbox.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use forkling_protocol::{Command, Exit};

use crate::answer::{Context, Result};
use crate::child::{Children, command_presets};
use crate::outlet::Outlets;
use crate::users;

/// A folder of programs.
pub struct Hooks {
    folder: &'static str,
    /// How long commands wait for all of them together.
    time_limit: Duration,
}

pub const BOOT: Hooks = Hooks { folder: "/etc/forkling/boot.d", time_limit: Duration::from_secs(480) };
pub const AFTER_FORK: Hooks =
    Hooks { folder: "/etc/forkling/after-fork.d", time_limit: Duration::from_secs(10) };

impl Hooks {
    /// Runs them in the order of their names. Once the time is up, the rest start without a wait.
    pub fn run(&self, children: &Children) {
        let Ok(entries) = fs::read_dir(self.folder) else { return };
        let mut programs: Vec<PathBuf> =
            entries.flatten().map(|entry| entry.path()).filter(|path| is_program(path)).collect();
        programs.sort();
        let deadline = Instant::now() + self.time_limit;
        for program in programs {
            let name = program.display();
            match run_one(children, &program, deadline) {
                Ok(Some(Exit { code: Some(0), .. })) => {}
                Ok(Some(_)) => eprintln!("forkling-agent warns: {name} failed"),
                Ok(None) => eprintln!("forkling-agent warns: {name} is still running"),
                Err(error) => eprintln!("forkling-agent warns: {error}"),
            }
        }
    }
}

fn is_program(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
}

fn run_one(children: &Children, program: &Path, deadline: Instant) -> Result<Option<Exit>> {
    let command = Command { argv: vec![program.display().to_string()], ..Command::default() };
    let console = || File::options().write(true).open("/dev/console").context("cannot open the console");
    let stdio = [Stdio::null(), console()?.into(), console()?.into()];
    let child = children.spawn(&command, &users::find(None)?, stdio, command_presets())?;
    while child.exit().is_none() && Instant::now() < deadline {
        Outlets::default().wait(&[child.exited.as_fd()], Some(deadline));
    }
    Ok(child.exit())
}
