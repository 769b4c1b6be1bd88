//! How a daemon is to run.

use std::net::IpAddr;
use std::path::PathBuf;

use forkling_engine::{Config, Error, ErrorKind, Result};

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
    /// This process is the one inside the emulated host.
    pub inside: bool,
    /// The flags of `serve` that gave `engine` its settings, for the daemon inside the emulated host.
    pub flags: Vec<String>,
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
