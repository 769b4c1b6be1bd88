//! Joins a connection from the host to a TCP port of the guest.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};

use forkling_protocol::{FailureKind, Reply};
use rustix::net::{Shutdown, shutdown};

use crate::answer::{Connection, Context, Result, failure, reply};
use crate::pool;

pub fn dial(connection: &Connection, port: u16) -> Result<()> {
    let addresses =
        [SocketAddr::from((Ipv4Addr::LOCALHOST, port)), SocketAddr::from((Ipv6Addr::LOCALHOST, port))];
    let server = TcpStream::connect(&addresses[..])
        .map_err(|error| failure(FailureKind::NotFound, format!("port {port}: {error}")))?;
    let _ = server.set_nodelay(true);
    let mut to_server = server.try_clone().context("cannot share a socket")?;
    let from_host = connection.clone();
    pool::run(move || {
        // A host that is gone, as after a restore, reads no answer either.
        let ended = io::copy(&mut &*from_host, &mut to_server).is_ok() && !is_hung_up(&from_host);
        let _ = shutdown(&to_server, if ended { Shutdown::Write } else { Shutdown::Both });
    })?;
    let relayed =
        reply(connection, &Reply::Done).is_ok() && io::copy(&mut &server, &mut &**connection).is_ok();
    let _ = shutdown(connection, if relayed { Shutdown::Write } else { Shutdown::Both });
    Ok(())
}

fn is_hung_up(connection: &Connection) -> bool {
    rustix::net::send(connection, &[], rustix::net::SendFlags::NOSIGNAL).is_err()
}
