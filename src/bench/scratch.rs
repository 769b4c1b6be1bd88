//! The benchmark's temporary folders, which go however it ends.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tempfile::TempDir;

/// Waits for the end of its input, and then removes its arguments. It goes into the background, so it is not a child
/// of the benchmark's. It removes again after a moment, since a guest that is dying may still add a file.
const CLEANER: &str = r#"exec 3<&0
(trap '' HUP INT TERM; read -r line <&3; rm -rf -- "$@"; sleep 2; rm -rf -- "$@") &"#;

/// Makes a folder in `parent` that only its owner can enter.
pub fn folder_in(parent: &Path) -> Result<TempDir> {
    let mut private = tempfile::Builder::new();
    private.prefix("bench-").permissions(PermissionsExt::from_mode(0o700));
    let folder = fs::create_dir_all(parent).and_then(|()| private.tempdir_in(parent));
    folder.with_context(|| format!("cannot make a scratch folder in {}", parent.display()))
}

/// On a signal, kills this process's children, removes `folders`, and then dies of that signal.
/// After an end that cannot be caught, another process removes them.
pub fn remove_when_stopped(folders: Vec<PathBuf>) -> Result<()> {
    start_cleaner(&folders).context("cannot arrange for the scratch folders' removal")?;
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    thread::spawn(move || {
        let Some(signal) = signals.forever().next() else { return };
        // The main thread runs on meanwhile, and may add a file or a child.
        for _ in 0..20 {
            kill_children();
            folders.iter().for_each(|folder| drop(fs::remove_dir_all(folder)));
            if !folders.iter().any(|folder| folder.exists()) {
                break;
            }
            sleep(Duration::from_millis(50));
        }
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    });
    Ok(())
}

fn start_cleaner(folders: &[PathBuf]) -> std::io::Result<()> {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", CLEANER, "forkling-bench-cleaner"]).args(folders).process_group(0);
    let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    // The kernel closes the pipe when this process ends.
    std::mem::forget(shell.stdin.take());
    shell.wait().map(drop)
}

fn kill_children() {
    for task in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
        let children = fs::read_to_string(task.path().join("children")).unwrap_or_default();
        for child in children.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
            let _ = kill_process(child, Signal::KILL);
        }
    }
}
