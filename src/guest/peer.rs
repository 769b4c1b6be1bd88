//! Which user of this machine is at the other end of a TCP connection, from the kernel's socket tables.

use std::fs;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};

/// An IPv6 socket can connect to an IPv4 address too. A kernel without IPv6 lacks the second table.
const TABLES: [&str; 2] = ["/proc/net/tcp", "/proc/net/tcp6"];
/// A table that changes while it is read can skip a row.
const READINGS: usize = 3;

/// `None` if no process of this machine holds the other end.
pub fn user_of(connection: &TcpStream) -> io::Result<Option<u32>> {
    let theirs = connection.peer_addr()?;
    let ours = connection.local_addr()?;
    for path in TABLES.repeat(READINGS) {
        let table = match fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            table => table?,
        };
        if let Some(uid) = table.lines().find_map(|row| owner(row, theirs, ours)) {
            return Ok(Some(uid));
        }
    }
    Ok(None)
}

/// The owner of the socket in `row`, if it leads from `from` to `to`.
fn owner(row: &str, from: SocketAddr, to: SocketAddr) -> Option<u32> {
    let fields: Vec<_> = row.split_whitespace().collect();
    let [_, local, remote, _, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
    // A socket that its process has closed has no inode, and is listed as root's.
    if inode == "0" || parse_address(local)? != from || parse_address(remote)? != to {
        return None;
    }
    uid.parse().ok()
}

/// The kernel prints an address as 32-bit words in the host's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(bytes) {
        Ok(v4) => IpAddr::from(v4),
        Err(bytes) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener};

    use super::*;

    #[test]
    fn a_connection_has_a_user_until_its_process_closes_it() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        let (accepted, _) = listener.accept().unwrap();
        assert_eq!(user_of(&accepted).unwrap(), Some(rustix::process::geteuid().as_raw()));
        drop(client);
        assert_eq!(user_of(&accepted).unwrap(), None);
    }

    #[test]
    fn an_ipv6_socket_that_speaks_ipv4_is_found_in_its_own_direction_only() {
        let mapped = "0000000000000000FFFF00000100007F";
        let row =
            format!("0: {mapped}:C350 {mapped}:1538 01 00000000:00000000 00:00000000 00000000 1001 0 77 1");
        let [client, server] = ["127.0.0.1:50000", "127.0.0.1:5432"].map(|text| text.parse().unwrap());
        assert_eq!([owner(&row, client, server), owner(&row, server, client)], [Some(1001), None]);
    }
}
