//! Opens the daemon's port. Under systemd, the socket outlives a restart, so that clients wait instead of failing.
#![allow(unsafe_code)] // Takes over a descriptor that was inherited.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, FromRawFd};

use forkling_engine::{Error, Home, Result};
use sd_notify::NotifyState;

use crate::api::discovery;

/// What the socket is called in the service's store of descriptors.
const NAME: &str = "port";

pub(super) fn listen(address: IpAddr, port: u16) -> Result<TcpListener> {
    let address = SocketAddr::from((address, port));
    TcpListener::bind(address).map_err(|error| Error::failed(format!("cannot listen on {address}: {error}")))
}

/// Without `port`, that is the one which the home was last served on, or else any.
pub(super) fn open(home: &Home, address: IpAddr, port: Option<u16>) -> Result<TcpListener> {
    let last = discovery::last_port(home).unwrap_or(0);
    let inherited = sd_notify::listen_fds_with_names().map_err(Error::failed)?.find(|(_, name)| name == NAME);
    if let Some((descriptor, _)) = inherited {
        // SAFETY: the service manager passed it to this process, and only this one call takes it.
        let listener = unsafe { TcpListener::from_raw_fd(descriptor) };
        if listener.local_addr().is_ok_and(|own| own == (address, port.unwrap_or(last)).into()) {
            return Ok(listener);
        }
        // The flags have changed. The manager closes its copy in its own time, and the new address may overlap.
        let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
        let _ = sd_notify::notify(&[NotifyState::FdStoreRemove, NotifyState::FdName(NAME)]);
    }
    match port {
        Some(port) => listen(address, port),
        None => listen(address, last).or_else(|_| listen(address, 0)),
    }
}

/// Gives the socket to the service manager, which passes it on to the next daemon. Returns false if there is none.
pub(super) fn keep(listener: &TcpListener) -> bool {
    let states = [NotifyState::FdStore, NotifyState::FdName(NAME)];
    std::env::var_os("NOTIFY_SOCKET").is_some()
        && sd_notify::notify_with_fds(&states, &[listener.as_fd()]).is_ok()
}
