//! Look-ups on the host. A name is always taken as complete, so the host's search domains never apply.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use hickory_proto::op::{Edns, Header, Message, Query, ResponseCode};
use hickory_proto::rr::{Name, Record, RecordType};
use hickory_proto::serialize::binary::BinDecodable;
use tracing::Dispatch;

use crate::destination::HOST_NAME;

pub(crate) const PORT: u16 = 53;
/// The largest message over UDP that is not fragmented on any usual path.
pub(crate) const MAX_DATAGRAM: u16 = 1232;
const TIMEOUT: Duration = Duration::from_secs(2);

/// What is known of a name. `NoError` without records means that it exists, with none of the type asked for.
pub(crate) struct Answer {
    pub code: ResponseCode,
    pub records: Vec<Record>,
    /// The zone's SOA record, which says how long a negative answer may be cached.
    pub authority: Vec<Record>,
}

impl From<ResponseCode> for Answer {
    fn from(code: ResponseCode) -> Self {
        Self { code, records: Vec::new(), authority: Vec::new() }
    }
}

/// The name's addresses as the host's own programs see them, or the answer that says why it has none.
pub(crate) fn addresses(name: &str) -> Result<Vec<IpAddr>, Answer> {
    if name == HOST_NAME {
        return Ok(vec![Ipv4Addr::LOCALHOST.into()]);
    }
    // The last dot turns the search domains off, but the C library then misses the name in /etc/hosts.
    let listed = in_hosts_file(name);
    if !listed.is_empty() {
        return Ok(listed);
    }
    match (format!("{name}."), 0).to_socket_addrs() {
        Ok(found) => Ok(found.map(|address| address.ip()).collect()),
        // The standard library keeps only the text of `EAI_AGAIN`.
        Err(error) if error.to_string().contains("Temporary") => Err(ResponseCode::ServFail.into()),
        // Only a name server can say whether the name exists without an address.
        Err(_) => match ask_servers(name, RecordType::A) {
            Some(answer) if answer.records.iter().any(|record| record.record_type() == RecordType::A) => {
                Err(ResponseCode::ServFail.into())
            }
            Some(answer) => Err(answer),
            None => Err(ResponseCode::NXDomain.into()),
        },
    }
}

/// Records of any other type.
pub(crate) fn records(name: &str, kind: RecordType) -> Answer {
    match ask_servers(name, kind) {
        Some(answer) if answer.code == ResponseCode::NoError => answer,
        _ if !in_hosts_file(name).is_empty() => ResponseCode::NoError.into(),
        other => other.unwrap_or_else(|| ResponseCode::ServFail.into()),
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
fn ask_servers(name: &str, kind: RecordType) -> Option<Answer> {
    let listed = fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let server = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    let mut servers = listed.lines().filter_map(server).take(3);
    servers.find_map(|server| ask(SocketAddr::new(server, PORT), name, kind))
}

/// `None` if this server gave no answer.
fn ask(server: SocketAddr, name: &str, kind: RecordType) -> Option<Answer> {
    let name = Name::from_labels(name.split('.').map(str::as_bytes)).ok()?;
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(name, kind));
    query.set_edns(edns());
    let message = query.to_vec().ok()?;
    let mut bytes = over_udp(server, &message).ok()?;
    // Only the header is read here, since a server may have cut the rest anywhere.
    if Header::from_bytes(&bytes).ok()?.truncation {
        bytes = over_tcp(server, &message).ok()?;
    }
    let mut reply = parse(&bytes).filter(|reply| reply.id == query.id)?;
    let code = reply.response_code;
    if !matches!(code, ResponseCode::NoError | ResponseCode::NXDomain) {
        return None;
    }
    reply.authorities.retain(|record| record.record_type() == RecordType::SOA);
    Some(Answer { code, records: reply.answers, authority: reply.authorities })
}

/// Parses a message without logging. The library warns of odd records, with which a guest could flood the log.
pub(crate) fn parse(bytes: &[u8]) -> Option<Message> {
    tracing::dispatcher::with_default(&Dispatch::none(), || Message::from_vec(bytes).ok())
}

/// The EDNS record of every message that has one, which offers to take [`MAX_DATAGRAM`] bytes.
pub(crate) fn edns() -> Edns {
    let mut edns = Edns::new();
    edns.set_max_payload(MAX_DATAGRAM);
    edns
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
    use std::sync::Arc;
    use std::thread;

    use hickory_proto::rr::RData;
    use hickory_proto::rr::rdata::SOA;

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
    fn an_odd_query_leaves_nothing_in_the_log() {
        // A header, and an EDNS record whose option ends after its code.
        let query = [0, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 41, 2, 0, 0, 0, 0, 0, 0, 2, 0, 10];
        let (mut log, writer) = io::pipe().unwrap();
        let logger = tracing_subscriber::fmt().with_writer(Arc::new(writer)).finish();
        tracing::subscriber::with_default(logger, || {
            Message::from_vec(&query).unwrap();
            tracing::warn!("quiet from here on");
            parse(&query).unwrap();
        });
        let mut lines = String::new();
        log.read_to_string(&mut lines).unwrap();
        assert!(lines.contains("EDNS options") && lines.ends_with("quiet from here on\n"), "{lines}");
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
            let mut reply = parse(&buffer[..len]).unwrap().into_response();
            reply.metadata.truncation = true;
            socket.send_to(&reply.to_vec().unwrap()[..14], client).unwrap();

            let (mut stream, _) = listener.accept().unwrap();
            let mut reply = parse(&read_message(&mut stream).unwrap()).unwrap().into_response();
            let zone = Name::from_ascii("test.").unwrap();
            let soa = SOA::new(zone.clone(), zone.clone(), 1, 1, 1, 1, 30);
            reply.add_authority(Record::from_rdata(zone, 30, RData::SOA(soa)));
            write_message(&mut stream, &reply.to_vec().unwrap()).unwrap();
        });
        let Answer { code, records, authority } = ask(server, "-a._b.test", RecordType::TXT).unwrap();
        assert_eq!((code, records.len(), authority.len()), (ResponseCode::NoError, 0, 1));
    }
}
