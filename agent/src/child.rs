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

use crate::cgroup::{Lane, Lanes};
use crate::failure::{Context, Result, failure};
use crate::users::User;
use crate::{defaults, sys};

pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// For interpreters, and for commands on the default disks: text is UTF-8, and plots need no display.
const PRESETS: &[(&str, &str)] = &[("LANG", "C.UTF-8"), ("MPLBACKEND", "Agg")];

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

    /// Starts one of the agent's own programs, such as an interpreter.
    pub fn spawn(&self, spec: &Command, user: &User, stdio: [Stdio; 3]) -> Result<Arc<Child>> {
        self.start(spec, user, stdio, PRESETS)
    }

    /// Starts a user's command. As in Docker, an image decides its own locale and its programs' settings.
    pub fn spawn_command(&self, spec: &Command, user: &User, stdio: [Stdio; 3]) -> Result<Arc<Child>> {
        self.start(spec, user, stdio, if defaults::is_custom_disk() { &[] } else { PRESETS })
    }

    fn start(
        &self,
        spec: &Command,
        user: &User,
        stdio: [Stdio; 3],
        presets: &[(&str, &str)],
    ) -> Result<Arc<Child>> {
        let program = or_plain_shell(spec.argv.first().unwrap_or(&user.shell), spec.argv.is_empty());
        let mut command = process::Command::new(program);
        match spec.argv.split_first() {
            Some((_, arguments)) => command.args(arguments),
            // The dash makes it a login shell.
            None => command.arg0(format!("-{}", program.rsplit('/').next().unwrap_or(program))),
        };
        command.env_clear().env("PATH", PATH).envs(presets.iter().copied());
        command.envs([
            ("HOME", &user.home),
            ("USER", &user.name),
            ("LOGNAME", &user.name),
            ("SHELL", &user.shell),
        ]);
        command.envs(&defaults::get().env);
        command.envs(spec.terminal.map(|_| ("TERM", "xterm-256color"))).envs(&spec.env);
        let [stdin, stdout, stderr] = stdio;
        command.stdin(stdin).stdout(stdout).stderr(stderr);

        let home = || if Path::new(&user.home).is_dir() { &user.home } else { "/" }.to_owned();
        let mut cwd = PathBuf::from(defaults::workdir().unwrap_or_else(home));
        cwd.extend(&spec.cwd);
        let lane = self.cgroup.take()?;
        let preparation = sys::Preparation {
            cgroup: lane.clone(),
            terminal: spec.terminal.is_some(),
            credentials: user.credentials.clone(),
            cwd: CString::new(cwd.as_os_str().as_encoded_bytes()).context("bad working folder")?,
        };
        sys::prepare(&mut command, preparation);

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
    if (is_login_shell || program == "/bin/bash") && !Path::new(program).exists() {
        "/bin/sh"
    } else {
        program
    }
}

fn explain(error: &io::Error, program: &str, cwd: &Path, user: &User) -> Error {
    let kind = match error.raw_os_error() {
        Some(sys::BAD_CWD) => {
            let reason =
                if cwd.is_dir() { &format!("{} may not enter it", user.name) } else { "no such folder" };
            return failure(FailureKind::Invalid, format!("cannot work in {}: {reason}", cwd.display()));
        }
        Some(libc::ENOENT) if program.contains('/') && cwd.join(program).exists() => {
            return failure(FailureKind::NotExecutable, format!("{program}: its interpreter is missing"));
        }
        Some(libc::ENOENT | libc::ENOTDIR) => {
            return failure(
                FailureKind::ProgramNotFound,
                format!("{program}: command not found in the sandbox"),
            );
        }
        Some(libc::EACCES | libc::ENOEXEC | libc::EISDIR | libc::ETXTBSY | libc::E2BIG) => {
            FailureKind::NotExecutable
        }
        _ => FailureKind::Other,
    };
    failure(kind, format!("cannot run {program}: {error}"))
}
