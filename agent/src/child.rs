//! Starts processes and reaps them all, orphans included.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::sync::{Arc, OnceLock};

use forkling_protocol::{Command, Error, Exit, FailureKind};
use parking_lot::{Condvar, Mutex};
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{WaitId, WaitIdOptions, WaitOptions, wait, waitid};

use crate::answer::{Context, Result, failure};
use crate::cgroup::{Lane, Lanes};
use crate::users::User;
use crate::{defaults, sys};

pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// For interpreters, and for commands on the default disks: text is UTF-8, and plots need no display.
pub const PRESETS: Presets = &[("LANG", "C.UTF-8"), ("MPLBACKEND", "Agg")];

/// The leader of a session and process group of its own.
pub struct Child {
    pub pid: u32,
    /// Becomes readable, and stays so, once `exit` is known.
    pub exited: OwnedFd,
    exit: OnceLock<Exit>,
    /// Given up when it exits, so that a late kill cannot hit the next command in that lane.
    lane: Mutex<Option<Arc<Lane>>>,
}

impl Child {
    pub fn exit(&self) -> Option<Exit> {
        self.exit.get().copied()
    }

    /// `SIGKILL` also reaches whatever it started that has left the group, as `timeout` and `setsid` do.
    pub fn signal_group(&self, signal: i32) -> io::Result<()> {
        // Held throughout, or the leader's death would give the lane up before the rest is killed.
        let lane = self.lane.lock();
        let sent = sys::kill(-self.pid.cast_signed(), signal);
        if let Some(lane) = lane.as_ref().filter(|_| signal == libc::SIGKILL) {
            lane.kill();
        }
        sent
    }
}

/// Variables that a process has unless the image or the command says otherwise.
type Presets = &'static [(&'static str, &'static str)];

/// The presets of a user's command. As in Docker, an image decides its own locale and its programs' settings.
pub fn command_presets() -> Presets {
    if defaults::is_custom_disk() { &[] } else { PRESETS }
}

pub struct Children {
    cgroup: Lanes,
    /// Held while spawning and while reaping, so that no exit comes before its entry, and so that
    /// the standard library can itself reap a child whose exec failed.
    living: Mutex<BTreeMap<u32, Arc<Child>>>,
    spawned: Condvar,
}

impl Children {
    pub fn new(cgroup: Lanes) -> Self {
        Self { cgroup, living: Mutex::default(), spawned: Condvar::new() }
    }

    /// Starts a user's command, or one of the agent's own programs, such as an interpreter.
    pub fn spawn(&self, spec: &Command, user: &User, stdio: [Stdio; 3], env: Presets) -> Result<Arc<Child>> {
        let program = or_plain_shell(spec.argv.first().unwrap_or(&user.shell), spec.argv.is_empty());
        let mut command = process::Command::new(program);
        match spec.argv.split_first() {
            Some((_, arguments)) => command.args(arguments),
            // The dash makes it a login shell.
            None => command.arg0(format!("-{}", program.rsplit('/').next().unwrap_or(program))),
        };
        command.env_clear().env("PATH", PATH).envs(env.iter().copied());
        command.env("HOME", &user.home).env("SHELL", &user.shell);
        command.env("USER", &user.name).env("LOGNAME", &user.name);
        command.envs(&defaults::get().env);
        command.envs(spec.terminal.map(|_| ("TERM", "xterm-256color"))).envs(&spec.env);
        let [stdin, stdout, stderr] = stdio;
        command.stdin(stdin).stdout(stdout).stderr(stderr);

        let home = || if Path::new(&user.home).is_dir() { &user.home } else { "/" }.to_owned();
        let mut cwd = PathBuf::from(defaults::workdir().unwrap_or_else(home));
        cwd.extend(&spec.cwd);
        let lane = self.cgroup.take()?;
        let folder = CString::new(cwd.as_os_str().as_encoded_bytes()).context("bad working folder")?;
        sys::prepare(&mut command, lane.clone(), user, folder, spec.terminal.is_some());

        let exited = eventfd(0, EventfdFlags::CLOEXEC).context("cannot create an event")?;
        let mut living = self.living.lock();
        let pid = command.spawn().map_err(|error| explain(&error, program, &cwd, user))?.id();
        let child = Arc::new(Child { pid, exited, exit: OnceLock::new(), lane: Mutex::new(Some(lane)) });
        living.insert(pid, child.clone());
        self.spawned.notify_one();
        Ok(child)
    }

    pub fn reap(&self) -> ! {
        loop {
            let _ = waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            let mut living = self.living.lock();
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    let code = status.exit_status().and_then(|code| code.try_into().ok());
                    let signal = status.terminating_signal().and_then(|signal| signal.try_into().ok());
                    // A process that asks to be traced by its parent reports stops here too.
                    if !status.stopped()
                        && let Some(child) = living.remove(&pid.as_raw_pid().cast_unsigned())
                    {
                        *child.lane.lock() = None;
                        child.exit.get_or_init(|| Exit { code, signal, timed_out: false });
                        let _ = rustix::io::write(&child.exited, &1u64.to_ne_bytes());
                    }
                }
                Ok(None) => {}
                // Without children there are no descendants, so no orphan can turn up either.
                Err(_) => self.spawned.wait(&mut living),
            }
        }
    }
}

/// E2B's SDKs run every command with /bin/bash, which small images lack.
fn or_plain_shell(program: &str, is_login_shell: bool) -> &str {
    let is_shell = is_login_shell || program == "/bin/bash";
    if is_shell && !Path::new(program).exists() { "/bin/sh" } else { program }
}

fn explain(error: &io::Error, program: &str, cwd: &Path, user: &User) -> Error {
    use FailureKind::{Invalid, NotExecutable, Other, ProgramNotFound};
    let cannot_run = format!("cannot run {program}: {error}");
    let cannot_work = |reason: &str| failure(Invalid, format!("cannot work in {}: {reason}", cwd.display()));
    match error.raw_os_error().unwrap_or(0) {
        sys::BAD_CWD if cwd.is_dir() => cannot_work(&format!("{} may not enter it", user.name)),
        sys::BAD_CWD => cannot_work("no such folder"),
        libc::ENOENT if program.contains('/') && cwd.join(program).exists() => {
            failure(NotExecutable, format!("{program}: its interpreter is missing"))
        }
        libc::ENOENT | libc::ENOTDIR => {
            failure(ProgramNotFound, format!("{program}: command not found in the sandbox"))
        }
        libc::EACCES | libc::ENOEXEC | libc::EISDIR | libc::ETXTBSY | libc::E2BIG => {
            failure(NotExecutable, cannot_run)
        }
        _ => failure(Other, cannot_run),
    }
}
