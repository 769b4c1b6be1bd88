//! A home for one command, which goes with it however the command ends.

use std::path::{Path, PathBuf};
use std::{fs, thread};

use anyhow::Result;
use forkling_engine::Home;
use forkling_server::Status;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::session::POLL;

/// Dropping it ends its daemon without ceremony and deletes it.
pub struct ScratchHome(PathBuf);

impl ScratchHome {
    /// From here on, a signal to stop deletes it and ends the process.
    pub fn new(prefix: &str) -> Result<Self> {
        let home = Self(tempfile::Builder::new().prefix(prefix).tempdir()?.keep());
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
        let on_signal = Self(home.0.clone());
        thread::spawn(move || {
            let signal = signals.forever().next().unwrap_or(SIGINT);
            drop(on_signal);
            std::process::exit(128 + signal);
        });
        Ok(home)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for ScratchHome {
    fn drop(&mut self) {
        if let Ok(home) = Home::new(&self.0)
            && let Some(pid) = Status::of(&home).and_then(|status| Pid::from_raw(status.pid.try_into().ok()?))
            && kill_process(pid, Signal::KILL).is_ok()
        {
            while home.is_locked() {
                thread::sleep(POLL);
            }
        }
        let _ = fs::remove_dir_all(&self.0);
    }
}
