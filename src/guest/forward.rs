//! `forward`: a port of this machine that leads to one of a guest.

use std::net::{IpAddr, Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, bail};
use forkling_protocol::{Request, client};
use forkling_server::Tunnel;

use super::{Connect, defused, peer};
use crate::output::print;

/// Admits only the user that runs this process.
fn admit_owner(connection: &TcpStream) -> Result<()> {
    let who = match peer::user_of(connection).context("cannot tell who has connected")? {
        Some(uid) if uid == rustix::process::geteuid().as_raw() => return Ok(()),
        Some(uid) => format!("user {uid}"),
        None => "an unknown user".to_owned(),
    };
    bail!("refused a connection from {who}; `--listen 127.0.0.1` admits every user of this machine")
}

/// Reads `PORT` or `LOCAL:PORT`.
pub fn parse_ports(text: &str) -> Result<[u16; 2], &'static str> {
    let (local, guest) = text.split_once(':').unwrap_or((text, text));
    let ports = local.parse().ok().zip(guest.parse().ok().filter(|port| *port != 0));
    ports.map(Into::into).ok_or("write PORT or LOCAL:PORT, with numbers up to 65535")
}

/// Without an address to `listen` on, only this user's connections are carried.
pub fn forward(connect: &Connect, listen: Option<IpAddr>, [local, port]: [u16; 2]) -> Result<u8> {
    let address = listen.unwrap_or(Ipv4Addr::LOCALHOST.into());
    let advice = || format!("cannot listen on port {local} of {address}; choose another with LOCAL:{port}");
    let listener = TcpListener::bind((address, local)).with_context(advice)?;
    print(listener.local_addr()?)?;
    let admit = |connection: &TcpStream| if listen.is_none() { admit_owner(connection) } else { Ok(()) };
    // A connection that fails is reported, and the others go on.
    thread::scope(|scope| {
        loop {
            let served = listener.accept().and_then(|(local, _)| {
                let work = move || {
                    let relayed = admit(&local).and_then(|()| relay(connect, &local, port));
                    relayed.unwrap_or_else(|error| crate::report(&error));
                };
                thread::Builder::new().spawn_scoped(scope, work)
            });
            if let Err(error) = served {
                eprintln!("forkling: cannot take a connection: {error}");
                thread::sleep(Duration::from_millis(100));
            }
        }
    })
}

fn relay(connect: &Connect, local: &TcpStream, port: u16) -> Result<()> {
    let guest = connect()?;
    let dialed = client::perform(&guest, Request::Dial { port });
    dialed.map_err(defused).context("cannot forward a connection")?;
    local.set_nodelay(true)?;
    let local = &Tunnel::from(local.try_clone()?);
    let carry = |mut from: &Tunnel, mut to: &Tunnel| {
        let how = if io::copy(&mut from, &mut to).is_ok() { Shutdown::Write } else { Shutdown::Both };
        let _ = to.shutdown(how);
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || carry(local, &guest))?;
        carry(&guest, local);
        Ok(())
    })
}
