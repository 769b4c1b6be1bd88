//! The files by which a home's owner finds its daemon and proves who they are.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use forkling_engine::{Config, Error, Home, Result, StoreAddress};
use rustix::process::{Pid, test_kill_process};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::host::HostKind;

/// A daemon that is ready.
#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[non_exhaustive]
pub struct Status {
    /// The process on this machine that holds it all, the emulated host included.
    pub pid: u32,
    /// Where its guests run.
    pub host: HostKind,
    /// Plain HTTP for programs on its machine, or the address that a remote client was given.
    pub url: String,
    /// What follows `PORT-ID.` in the host name of a sandbox's port.
    pub domain: String,
    /// The version of Forkling that it runs.
    pub version: String,
    /// The destinations that the operator has opened to sandboxes.
    #[serde(default)]
    pub egress: Vec<String>,
    /// The bucket that it shares with other daemons.
    #[serde(default)]
    pub store: Option<String>,
    /// Whether those daemons are one service with it, so that it serves their sandboxes too.
    #[serde(default)]
    pub is_in_fleet: bool,
}

fn status_file(home: &Home) -> PathBuf {
    home.path().join("daemon.json")
}

fn kept_port_file(home: &Home) -> PathBuf {
    home.path().join("kept-port")
}

/// Writes a file that only its owner can read, and that nobody sees half written.
fn put(path: &Path, contents: &[u8]) -> Result<()> {
    let unfinished = path.with_added_extension("tmp");
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&unfinished);
    file.and_then(|mut file| file.write_all(contents).and_then(|()| file.sync_data()))
        .and_then(|()| fs::rename(&unfinished, path))
        .map_err(Error::on_file("write", path))
}

/// Replaces a file's JSON within the space that it has, and pads it with spaces.
fn overwrite(path: &Path, contents: &[u8]) -> Result<()> {
    let written = File::options().write(true).open(path).and_then(|file| {
        let mut padded = contents.to_vec();
        padded.resize(contents.len().max(file.metadata()?.len().try_into().unwrap_or(0)), b' ');
        file.write_all_at(&padded, 0)
    });
    written.map_err(Error::on_file("write", path))
}

impl Status {
    pub(crate) fn new(
        host: HostKind,
        address: SocketAddr,
        domain: String,
        engine: &Config,
        is_in_fleet: bool,
    ) -> Self {
        let ip = if address.ip().is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { address.ip() };
        Self {
            pid: std::process::id(),
            host,
            url: format!("http://{}", SocketAddr::new(ip, address.port())),
            domain,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            egress: engine.egress.entries(),
            store: engine.store.as_ref().map(StoreAddress::url),
            is_in_fleet,
        }
    }

    /// For a client that has yet to ask.
    pub(super) fn unknown() -> Self {
        let [url, domain, version] = Default::default();
        Self {
            pid: 0,
            host: HostKind::Native,
            url,
            domain,
            version,
            egress: Vec::new(),
            store: None,
            is_in_fleet: false,
        }
    }

    /// The home's daemon, if one is ready. A dead daemon's port may be another user's by now, and must not
    /// be sent the key, so the file counts only while the home is locked and the process lives.
    pub fn of(home: &Home) -> Option<Self> {
        let status: Self = serde_json::from_slice(&fs::read(status_file(home)).ok()?).ok()?;
        let pid = Pid::from_raw(status.pid.try_into().ok()?)?;
        (home.is_locked() && test_kill_process(pid).is_ok()).then_some(status)
    }

    /// Whether a service manager holds the home's port open, and so is about to start a daemon for it.
    pub fn is_restarting(home: &Home) -> bool {
        let address =
            fs::read_to_string(kept_port_file(home)).ok().and_then(|text| text.parse::<SocketAddr>().ok());
        address.is_some_and(|address| {
            TcpListener::bind(address).is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
        })
    }

    pub(crate) fn publish(&self, home: &Home) -> Result<()> {
        let contents = serde_json::to_vec(self).expect("plain data always encodes");
        // On a full disk the daemon must still start, or nothing could be removed.
        let path = status_file(home);
        put(&path, &contents).or_else(|_| overwrite(&path, &contents)).or_else(|error| {
            fs::remove_file(home.reserve()).map_err(|_| error)?;
            put(&path, &contents)
        })
    }

    pub(crate) fn withdraw(home: &Home) {
        // It is blanked and not removed, so that the next daemon has its block even on a full disk. If that fails, it
        // is ignored once the lock is gone.
        let _ = overwrite(&status_file(home), &[]);
    }
}

/// The port that the home was last served on, so that clients find the next daemon in the same place.
pub(crate) fn last_port(home: &Home) -> Option<u16> {
    fs::read_to_string(home.path().join("port")).ok()?.trim().parse().ok()
}

pub(crate) fn remember_port(home: &Home, port: u16) {
    if last_port(home) != Some(port) {
        // Without it, the next daemon takes any port.
        let _ = put(&home.path().join("port"), format!("{port}\n").as_bytes());
    }
}

/// Notes the address that a service manager holds open between daemons, or that none does.
pub(crate) fn note_kept_port(home: &Home, address: Option<SocketAddr>) {
    // Without the file, a command that comes during a restart starts a daemon of its own.
    let _ = match address {
        Some(address) => put(&kept_port_file(home), address.to_string().as_bytes()),
        None => fs::remove_file(kept_port_file(home)).map_err(Error::failed),
    };
}

/// The home's key, made on first use. Only the holder of the home's lock may be the first.
pub(crate) fn key(home: &Home) -> Result<String> {
    let path = home.path().join("key");
    match fs::read_to_string(&path) {
        Ok(key) if key.trim().len() >= 32 => Ok(key.trim().to_owned()),
        Ok(_) => Err(Error::failed(format!(
            "the key in {} is too short; delete the file to get a new one",
            path.display()
        ))),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let mut secret = [0; 20];
            getrandom(&mut secret, GetRandomFlags::empty()).map_err(Error::on_file("draw", &path))?;
            // The E2B SDKs accept only keys of this form.
            let key = format!("e2b_{}", hex::encode(secret));
            put(&path, format!("{key}\n").as_bytes()).map(|()| key)
        }
        Err(error) => Err(Error::on_file("read", &path)(error)),
    }
}

/// A file's one word, whatever an editor has put around it. `recipe` is a command that prints a good one.
pub(crate) fn read_secret(path: &Path, recipe: &str) -> Result<String> {
    let bytes = fs::read(path).map_err(Error::on_file("read", path))?;
    let text = String::from_utf8_lossy(&bytes);
    let secret = text.trim_start_matches('\u{feff}').trim();
    let advice =
        format!("{} must have one word of at least 32 ASCII characters, as from `{recipe}`", path.display());
    let is_sound = secret.len() >= 32 && secret.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(is_sound, Error::new(forkling_engine::ErrorKind::Invalid, advice));
    Ok(secret.to_owned())
}

/// Makes the key in `file` the home's. The caller holds the home's lock.
pub(crate) fn replace_key(home: &Home, file: &Path) -> Result<()> {
    let key = format!("{}\n", read_secret(file, "echo e2b_$(openssl rand -hex 20)")?);
    let path = home.path().join("key");
    if fs::read_to_string(&path).is_ok_and(|old| old == key) { Ok(()) } else { put(&path, key.as_bytes()) }
}
