//! How a daemon is to run.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use axum::http::uri::Authority;
use forkling_engine::{Config, Error, ErrorKind, Result};

use crate::api::discovery::read_secret;
use crate::host::Host;

/// The arguments of [`serve`](crate::serve()).
#[derive(Clone, Debug)]
pub struct ServeOptions {
    /// The home, and how its engine is set up.
    pub engine: Config,
    /// Where guests run.
    pub host: Host,
    /// Where it listens.
    pub address: IpAddr,
    /// By default the port that the home was last served on, or else any free one.
    pub port: Option<u16>,
    /// PEM files of a certificate chain and its key. With them, other machines must use TLS.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// A proxy in front ends TLS. Without this or `tls`, an address beyond loopback is refused.
    pub behind_tls_proxy: bool,
    /// What follows `PORT-ID.` in the host name of a sandbox's port. By default `localhost` and the daemon's port.
    pub domain: Option<String>,
    /// A file with the operator's key, which then replaces the home's.
    pub key_file: Option<PathBuf>,
    /// Makes it one service with other daemons on its store.
    pub fleet: Option<FleetOptions>,
    /// This process is the one inside the emulated host.
    pub inside: bool,
    /// The flags of `serve` that gave `engine` its settings, for the daemon inside the emulated host.
    pub flags: Vec<String>,
}

/// What makes a daemon one of a fleet.
#[derive(Clone, Debug)]
pub struct FleetOptions {
    /// Each is `HOST:PORT`, and stands for all the addresses of that host. This daemon's own may be among them.
    pub peers: Vec<String>,
    /// A file with the secret that all daemons of the fleet have.
    pub secret_file: PathBuf,
    /// The folder for volumes, which all of them have mounted.
    pub volumes: Option<PathBuf>,
    /// How long a stop waits for the requests and streams that are under way.
    pub drain_time: Duration,
}

impl FleetOptions {
    /// Checks the options, and gives the secret.
    pub(super) fn secret(&self, engine: &Config) -> Result<String> {
        let invalid = |message: String| Error::new(ErrorKind::Invalid, message);
        ensure!(
            engine.store.is_some(),
            invalid("the daemons of a fleet share a bucket; give one with --store".into())
        );
        for peer in &self.peers {
            let is_whole =
                peer.parse::<Authority>().is_ok_and(|it| it.port_u16().is_some() && !it.host().is_empty());
            ensure!(is_whole && !peer.contains('@'), invalid(format!("--peers: {peer:?} is not HOST:PORT")));
        }
        if let Some(folder) = self.volumes.as_ref().filter(|folder| !folder.is_dir()) {
            return Err(invalid(format!("--volumes: {} is not a folder", folder.display())));
        }
        read_secret(&self.secret_file, "openssl rand -hex 32")
    }
}

impl ServeOptions {
    /// The daemon inside the emulated host ignores `address`: QEMU listens for it, where the one outside says.
    pub(super) fn check_encryption(&self) -> Result<()> {
        if self.address.to_canonical().is_loopback() || self.tls.is_some() || self.behind_tls_proxy {
            return Ok(());
        }
        let message = format!(
            "listening on {} without TLS would send the key and all data in the clear; give --tls-cert and \
             --tls-key, or --behind-tls-proxy if only a proxy that ends TLS can reach the port",
            self.address
        );
        Err(Error::new(ErrorKind::Invalid, message))
    }
}
