//! What every command works with: a home, a cache, and the way to its daemon.

use std::cell::{Cell, OnceCell};
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use forkling_engine::{Cache, Error, Home, Project, SandboxInfo, State};
use forkling_server::{Client, Host, HostKind, Status};

use crate::config::{ConfigFile, STORE_VARIABLE};
use crate::credentials::Credentials;
use crate::guest::Connect;
use crate::{prerequisites, progress};

/// Ample for the emulated host on a busy machine, or for a daemon that is just pausing its sandboxes.
const START_TIME: Duration = Duration::from_secs(300);
pub const POLL: Duration = Duration::from_millis(5);
/// Past this, a daemon starts a new log and the old one becomes `daemon.log.old`.
const MAX_LOG: u64 = 16 << 20;

pub struct Session {
    pub home: Home,
    pub cache: Cache,
    /// Whether a daemon started from here ends with this process. Such a one has no store.
    tied: bool,
    noticed: Cell<bool>,
    credentials: Credentials,
    remote: OnceCell<Option<Client>>,
    /// Whether the emulated host may run on Debian's kernel, rather than wait for a build of Forkling's.
    pub takes_stock_kernel: bool,
}

impl Session {
    pub fn from_env() -> Result<Self> {
        Ok(Self { credentials: Credentials::from_env()?, ..Self::local()? })
    }

    /// One that takes no notice of an address, a key or a project.
    pub fn local() -> Result<Self> {
        HostKind::from_env()?;
        let (home, cache) = (Home::from_env()?, Cache::from_env()?);
        let (credentials, remote) = Default::default();
        Ok(Self {
            home,
            cache,
            credentials,
            remote,
            tied: false,
            noticed: false.into(),
            takes_stock_kernel: false,
        })
    }

    /// One for a scratch home, whose daemon ends with this process.
    pub fn scratch(home: &Path) -> Result<Self> {
        Ok(Self { home: Home::new(home)?, tied: true, ..Self::local()? })
    }

    /// Chooses the host, says so if it is the emulated one, and builds what that needs.
    pub fn host(&self) -> Result<Host> {
        self.host_telling(|notice| eprintln!("forkling: {notice}"))
    }

    /// The same, but `tell` says it.
    pub fn host_telling(&self, tell: fn(&str)) -> Result<Host> {
        let host = Host::choose()?;
        self.cache.take_packaged_kernel()?;
        if let Some(notice) = host.notice() {
            prerequisites::require_qemu()?;
            if !self.noticed.replace(true) {
                tell(&notice);
            }
            if !self.takes_stock_kernel {
                prerequisites::ensure_kernel(&self.cache)?;
            }
        }
        Ok(host)
    }

    /// Whether the daemon is not the home's.
    pub fn is_remote(&self) -> bool {
        self.credentials.url.is_some()
    }

    /// Whether the daemon can read this machine's files, and may for this key.
    pub fn shares_files(&self) -> bool {
        // In a fleet, another daemon may be the one that builds.
        let is_in_fleet = || Status::of(&self.home).is_some_and(|status| status.is_in_fleet);
        !self.is_remote() && self.credentials.key.is_none() && !is_in_fleet()
    }

    pub fn project(&self) -> Option<&Project> {
        self.credentials.project.as_ref()
    }

    /// The daemon's client, unless it is the home's and does not run.
    pub fn running_client(&self) -> Result<Option<Client>> {
        if self.remote.get().is_none() {
            let _ = self.remote.set(self.credentials.remote_client()?);
        }
        let client =
            self.remote.get().cloned().flatten().map_or_else(|| Client::of(&self.home), |it| Ok(Some(it)))?;
        Ok(client.map(|client| self.credentials.apply(client)))
    }

    /// [`Self::client`], in `project` if there is one.
    pub fn client_in(&self, project: Option<Project>) -> Result<Client> {
        Ok(project.iter().fold(self.client()?, |client, project| client.in_project(project)))
    }

    /// The daemon's client. Starts the home's daemon if none runs.
    pub fn client(&self) -> Result<Client> {
        let client = match self.running_client()? {
            Some(client) if self.is_remote() => return Ok(client),
            Some(client) => client,
            None => self.credentials.apply(self.start_daemon()?),
        };
        let running = client.status().host.as_str();
        let wanted = HostKind::from_env()?.map_or(running, HostKind::as_str);
        ensure!(
            wanted == running,
            "FORKLING_HOST is {wanted}, but this home's daemon runs on the {running} host; run `forkling stop` first"
        );
        Ok(client)
    }

    /// Whether a daemon could have anything to show. With a store, even a new home's does.
    pub fn is_in_use(&self) -> bool {
        let store = || ConfigFile::read(&self.home)?.store(std::env::var(STORE_VARIABLE).ok().as_deref());
        self.is_remote() || self.home.is_in_use() || !matches!(store(), Ok(None))
    }

    /// Asks the daemon for a listing, which in a home never used needs no daemon to be empty.
    pub fn list<T>(&self, ask: impl FnOnce(&Client) -> Result<Vec<T>, Error>) -> Result<Vec<T>> {
        Ok(if self.is_in_use() { ask(&self.client()?)? } else { Vec::new() })
    }

    /// The client for a command on `sandbox`, which in a home never used needs no daemon to fail.
    pub fn client_for(&self, sandbox: &str) -> Result<Client> {
        ensure!(self.is_in_use(), Error::no_sandbox(sandbox));
        self.client()
    }

    /// Runs a command that talks to the sandbox's agent.
    pub fn with_agent<T>(&self, sandbox: &str, command: impl FnOnce(&Connect) -> Result<T>) -> Result<T> {
        let client = self.client_for(sandbox)?;
        command(&|| Ok(client.connect(sandbox)?)).map_err(|error| {
            // A connection that breaks does not say why, but the daemon knows. A guest that powers off cuts
            // its connections a moment before it is gone.
            let was_cut = error.to_string().contains(&forkling_protocol::Error::Disconnected.to_string());
            for _ in 0..if was_cut { 50 } else { 0 } {
                match client.inspect(sandbox) {
                    Ok(info) if info.state == State::Running => sleep(Duration::from_millis(20)),
                    Ok(SandboxInfo { state, reason: Some(reason), .. }) => {
                        return anyhow::anyhow!("sandbox {sandbox} is {}: {reason}", state.as_str());
                    }
                    _ => break,
                }
            }
            error
        })
    }

    fn start_daemon(&self) -> Result<Client> {
        let host = self.host()?;
        let _spinner = progress::spinner("starting the daemon");
        let deadline = Instant::now() + START_TIME;
        let mut ours: Option<(Child, u64)> = None;
        while Instant::now() < deadline {
            if let Some(client) = Client::of(&self.home)? {
                return Ok(client);
            }
            // Another command may be starting a daemon too, the last one may still be stopping, or systemd may be
            // between two.
            let exited = ours.as_mut().map(|(child, _)| child.try_wait()).transpose()?;
            match (exited, self.home.is_locked() || Status::is_restarting(&self.home)) {
                (Some(None), _) => {}
                (_, true) => ours = None,
                (None, false) => ours = Some(self.spawn_daemon(&host)?),
                (Some(Some(status)), false) => {
                    let log = fs::read(self.log_path()).unwrap_or_default();
                    let since = ours.and_then(|(_, start)| log.get(usize::try_from(start).ok()?..));
                    let said = String::from_utf8_lossy(since.unwrap_or_default()).replace("forkling: ", "");
                    bail!("the daemon did not start ({status}): {}", said.trim());
                }
            }
            sleep(POLL);
        }
        bail!("the daemon did not get ready in time; see {}", self.log_path().display())
    }

    fn log_path(&self) -> PathBuf {
        self.home.path().join("daemon.log")
    }

    /// Returns the process, and where its part of the log starts.
    fn spawn_daemon(&self, host: &Host) -> Result<(Child, u64)> {
        self.home.create()?;
        let path = self.log_path();
        if path.metadata().is_ok_and(|log| log.len() > MAX_LOG) {
            fs::rename(&path, path.with_added_extension("old"))?;
        }
        let log = File::options().append(true).create(true).mode(0o600).open(&path);
        let log = log.with_context(|| format!("cannot write {}", path.display()))?;
        let start = log.metadata()?.len();
        let mut daemon = Command::new(std::env::current_exe()?);
        daemon.args(["serve", "--detached"]).args(self.tied.then_some("--tied")).current_dir("/");
        daemon.env("FORKLING_HOME", self.home.path()).env("FORKLING_CACHE", self.cache.path());
        if self.tied {
            daemon.env_remove(STORE_VARIABLE);
        }
        // If this process is part of a service, the daemon is not that service.
        daemon.env("FORKLING_HOST", host.kind.as_str()).env_remove("NOTIFY_SOCKET");
        daemon.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        Ok((daemon.spawn().context("cannot start the daemon")?, start))
    }
}
