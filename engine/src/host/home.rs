//! The folder that holds a user's sandboxes, and the lock that gives it to one engine at a time.

use std::env;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use crate::{Error, Project, Result};

/// The folder with one engine's catalog and store.
#[derive(Clone, Debug)]
pub struct Home(PathBuf);

/// Released on drop, or when the process dies.
pub struct HomeLock {
    _file: File,
}

/// `$variable`, else `forkling` in the XDG folder, whose default is `fallback` under `$HOME`.
pub(crate) fn folder_from_env(variable: &str, xdg: &str, fallback: &str) -> Result<PathBuf> {
    let set = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let base =
        || set(xdg).filter(|path| path.is_absolute()).or_else(|| Some(env::home_dir()?.join(fallback)));
    let folder = set(variable).or_else(|| Some(base()?.join("forkling")));
    folder.ok_or_else(|| invalid!("this user has no home folder; set {variable}"))
}

impl Home {
    /// The home in that folder, which need not exist yet.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        std::path::absolute(path).map(Self).map_err(Error::on_file("find", path))
    }

    /// `FORKLING_HOME`, or `forkling` in the XDG data folder.
    pub fn from_env() -> Result<Self> {
        Self::new(folder_from_env("FORKLING_HOME", "XDG_DATA_HOME", ".local/share")?)
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Whether an engine has ever opened it.
    pub fn is_in_use(&self) -> bool {
        self.catalog().exists()
    }

    /// Whether it has ever been served with a store.
    pub fn has_store(&self) -> bool {
        self.membership().exists()
    }

    /// Where a client puts a file for the daemon to read. On the emulated host, the daemon sees little else.
    pub fn incoming(&self) -> PathBuf {
        self.0.join("incoming")
    }

    /// Images that were pulled for builds.
    pub(crate) fn downloads(&self) -> PathBuf {
        self.0.join("downloads")
    }

    /// A project's own, since a login may have been needed for them.
    pub(crate) fn downloads_of(&self, project: &Project) -> PathBuf {
        if project.is_default() {
            self.downloads()
        } else {
            self.downloads().join("projects").join(project.as_str())
        }
    }

    /// Where the daemon keeps the logs of a project's last builds.
    #[doc(hidden)]
    pub fn build_logs_of(&self, project: &Project) -> PathBuf {
        self.path().join("build-logs").join(project.as_str())
    }

    /// Deletes what a later project of that name must not get.
    pub(crate) fn remove_files_of(&self, project: &Project) {
        for folder in [self.downloads_of(project), self.build_logs_of(project)] {
            let _ = std::fs::remove_dir_all(folder);
        }
    }

    pub(crate) fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    /// The consoles of guests that failed before any sandbox had them.
    pub fn failed_consoles(&self) -> PathBuf {
        self.0.join("consoles")
    }

    pub(crate) fn catalog(&self) -> PathBuf {
        self.0.join("catalog.sqlite")
    }

    pub(crate) fn membership(&self) -> PathBuf {
        self.0.join("bucket.json")
    }

    /// The folder of layers and checkpoints.
    pub fn store(&self) -> PathBuf {
        self.0.join("store")
    }

    /// A file that may be deleted to get by on a full disk.
    pub fn reserve(&self) -> PathBuf {
        self.0.join("reserve")
    }

    /// The logs of what guests have flushed.
    pub(crate) fn disk_logs(&self) -> PathBuf {
        self.0.join("disks")
    }

    /// An empty file whose time says when a daemon last ran.
    pub(crate) fn heartbeat(&self) -> PathBuf {
        self.0.join("heartbeat")
    }

    pub(crate) fn scratch(&self) -> PathBuf {
        self.0.join("scratch")
    }

    /// Creates the folder, for its owner alone, unless it exists.
    pub fn create(&self) -> Result<()> {
        if self.0.is_dir() {
            return Ok(());
        }
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
        let parent = self.0.parent().and_then(|parent| File::open(parent).ok());
        let synced = made.and_then(|()| parent.map_or(Ok(()), |parent| parent.sync_all()));
        synced.map_err(Error::on_file("create", &self.0))
    }

    /// Takes the home for this process. Fails if another has it.
    pub fn lock(&self) -> Result<HomeLock> {
        self.create()?;
        let path = self.0.join("lock");
        let file = File::create(&path).map_err(Error::on_file("create", &path))?;
        // `is_locked` in another process holds the lock for an instant.
        for _ in 0..50 {
            match file.try_lock() {
                Ok(()) => return Ok(HomeLock { _file: file }),
                Err(TryLockError::WouldBlock) => sleep(Duration::from_millis(10)),
                Err(TryLockError::Error(error)) => return Err(Error::on_file("lock", &path)(error)),
            }
        }
        Err(conflict!(
            "another daemon is using {}; stop it with `forkling stop`, or set FORKLING_HOME to another folder",
            self.0.display()
        ))
    }

    /// Whether a process has it.
    pub fn is_locked(&self) -> bool {
        File::open(self.0.join("lock"))
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}
