//! Look-ups on the host. A name is always taken as complete, so the host's search domains never apply.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use simple_dns::rdata::OPT;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, ResourceRecord, TYPE};

pub(crate) const PORT: u16 = 53;
/// The largest message over UDP that is not fragmented on any usual path.
pub(crate) const MAX_DATAGRAM: u16 = 1232;
const TIMEOUT: Duration = Duration::from_secs(2);

/// What is known of a name. `NoError` without records means that it exists, with none of the type asked for.
pub(crate) struct Answer {
    pub code: RCODE,
    pub records: Vec<ResourceRecord<'static>>,
    /// The zone's SOA record, which says how long a negative answer may be cached.
    pub authority: Vec<ResourceRecord<'static>>,
}

impl From<RCODE> for Answer {
    fn from(code: RCODE) -> Self {
        Self { code, records: Vec::new(), authority: Vec::new() }
    }
}

/// The name's addresses as the host's own programs see them, or the answer that says why it has none.
pub(crate) fn addresses(name: &str) -> Result<Vec<IpAddr>, Answer> {
    // The last dot turns the search domains off, but the C library then misses the name in /etc/hosts.
    let listed = in_hosts_file(name);
    if !listed.is_empty() {
        return Ok(listed);
    }
    match (format!("{name}."), 0).to_socket_addrs() {
        Ok(found) => Ok(found.map(|address| address.ip()).collect()),
        // The standard library keeps only the text of `EAI_AGAIN`.
        Err(error) if error.to_string().contains("Temporary") => Err(RCODE::ServerFailure.into()),
        // Only a name server can say whether the name exists without an address.
        Err(_) => match ask_servers(name, TYPE::A) {
            Some(answer) if answer.records.iter().any(|record| record.rdata.type_code() == TYPE::A) => {
                Err(RCODE::ServerFailure.into())
            }
            Some(answer) => Err(answer),
            None => Err(RCODE::NameError.into()),
        },
    }
}

/// Records of any other type.
pub(crate) fn records(name: &str, kind: TYPE) -> Answer {
    match ask_servers(name, kind) {
        Some(answer) if answer.code == RCODE::NoError => answer,
        _ if !in_hosts_file(name).is_empty() => RCODE::NoError.into(),
        other => other.unwrap_or_else(|| RCODE::ServerFailure.into()),
    }
}

fn in_hosts_file(name: &str) -> Vec<IpAddr> {
    parse_hosts(&String::from_utf8_lossy(&fs::read("/etc/hosts").unwrap_or_default()), name)
}

fn parse_hosts(hosts: &str, name: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?;
        let is_listed = words.any(|word| word.trim_end_matches('.').eq_ignore_ascii_case(name));
        if is_listed { address.parse().ok() } else { None }
    };
    hosts.lines().filter_map(address).collect()
}

/// The first answer from the servers in /etc/resolv.conf.
fn ask_servers(name: &str, kind: TYPE) -> Option<Answer> {
    let listed = fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let server = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    let mut servers = listed.lines().filter_map(server).take(3);
    servers.find_map(|server| ask(SocketAddr::new(server, PORT), name, kind))
}

/// `None` if this server gave no answer.
fn ask(server: SocketAddr, name: &str, kind: TYPE) -> Option<Answer> {
    let mut query = Packet::new_query(u16::from_ne_bytes(crate::wire::random()));
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
    *query.opt_mut() = Some(OPT { opt_codes: Vec::new(), udp_packet_size: MAX_DATAGRAM, version: 0 });
    let message = query.build_bytes_vec().ok()?;
    let mut bytes = over_udp(server, &message).ok()?;
    // Only the header is read here, since a server may have cut the rest anywhere.
    if simple_dns::header_buffer::has_flags(&bytes, PacketFlag::TRUNCATION).ok()? {
        bytes = over_tcp(server, &message).ok()?;
    }
    let reply = Packet::parse(&bytes).ok().filter(|reply| reply.id() == query.id())?;
    let code = Some(reply.rcode()).filter(|code| matches!(code, RCODE::NoError | RCODE::NameError))?;
    let authority = reply.name_servers.into_iter().filter(|record| record.rdata.type_code() == TYPE::SOA);
    Some(Answer {
        code,
        records: reply.answers.into_iter().map(ResourceRecord::into_owned).collect(),
        authority: authority.map(ResourceRecord::into_owned).collect(),
    })
}

fn over_udp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let any =
        if server.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.connect(server)?;
    socket.send(query)?;
    let mut reply = vec![0; 4096];
    let len = socket.recv(&mut reply)?;
    reply.truncate(len);
    Ok(reply)
}

fn over_tcp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect_timeout(&server, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    write_message(&mut stream, query)?;
    read_message(&mut stream)
}

/// On a stream, each message follows its length.
pub(crate) fn read_message(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut len = [0; 2];
    stream.read_exact(&mut len)?;
    let mut message = vec![0; u16::from_be_bytes(len).into()];
    stream.read_exact(&mut message)?;
    Ok(message)
}

pub(crate) fn write_message(stream: &mut impl Write, message: &[u8]) -> io::Result<()> {
    let len = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&len.to_be_bytes(), message].concat())
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::thread;

    use simple_dns::rdata::{RData, SOA};

    use super::*;

    #[test]
    fn the_hosts_file_gives_every_address_of_a_name() {
        let hosts = "10.0.0.1 a.test b.test # c.test\n::1\tB.TEST.\n# 10.0.0.3 b.test\nbroken b.test\n\n";
        assert_eq!(
            parse_hosts(hosts, "b.test"),
            ["10.0.0.1", "::1"].map(|text| text.parse::<IpAddr>().unwrap())
        );
        assert!(parse_hosts(hosts, "c.test").is_empty() && parse_hosts(hosts, "b").is_empty());
    }

    #[test]
    fn a_truncated_answer_is_asked_for_again_over_tcp_and_keeps_its_soa() {
        let (listener, socket) = loop {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            if let Ok(socket) = UdpSocket::bind(listener.local_addr().unwrap()) {
                break (listener, socket);
            }
        };
        let server = listener.local_addr().unwrap();
        thread::spawn(move || {
            let mut buffer = [0; 512];
            let (len, client) = socket.recv_from(&mut buffer).unwrap();
            let mut reply = Packet::parse(&buffer[..len]).unwrap().into_reply();
            reply.set_flags(PacketFlag::TRUNCATION);
            socket.send_to(&reply.build_bytes_vec().unwrap()[..14], client).unwrap();

            let (mut stream, _) = listener.accept().unwrap();
            let query = read_message(&mut stream).unwrap();
            let mut reply = Packet::parse(&query).unwrap().into_reply();
            let zone = Name::new_unchecked("test");
            let (mname, rname) = (zone.clone(), zone.clone());
            let soa = SOA { mname, rname, serial: 1, refresh: 1, retry: 1, expire: 1, minimum: 30 };
            reply.name_servers.push(ResourceRecord::new(zone, CLASS::IN, 30, RData::SOA(soa)));
            write_message(&mut stream, &reply.build_bytes_vec().unwrap()).unwrap();
        });
        let Answer { code, records, authority } = ask(server, "a.test", TYPE::TXT).unwrap();
        assert_eq!((code, records.len(), authority.len()), (RCODE::NoError, 0, 1));
    }
}
