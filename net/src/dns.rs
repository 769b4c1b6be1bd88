//! The guests' name server. No byte of a guest's query leaves the host but an allowed name and a type.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};

use crate::HOST_NAME;
use crate::destination::is_name;
use crate::gate::Gate;

pub(crate) const PORT: u16 = 53;
pub(crate) const MAX_QUERY: usize = 1232;
const TTL: u32 = 60;
/// As many as fit in 512 bytes beside the longest name.
const MAX_ADDRESSES: usize = 14;
const PATIENCE: Duration = Duration::from_secs(2);

/// Blocks for as long as the host's resolver does. What is not a query gets no answer.
pub(crate) fn answer(gate: &Gate, query: &[u8]) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
    let [question] = query.questions.as_slice() else { return None };
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());
    match look_up(gate, &question.qname.to_string().to_ascii_lowercase(), question) {
        Ok(records) => reply.answers = records,
        Err(code) => *reply.rcode_mut() = code,
    }
    reply.build_bytes_vec_compressed().ok()
}

/// A denial reads "no such name", since musl takes "refused" for a lost answer, and waits.
fn look_up<'a>(gate: &Gate, name: &str, question: &Question<'a>) -> Result<Vec<ResourceRecord<'a>>, RCODE> {
    // Reverse look-ups would map the host's private network.
    if !is_name(name) || name.ends_with(".arpa") || gate.may_look_up(name).is_none() {
        return Err(RCODE::NameError);
    }
    match question.qtype {
        QTYPE::TYPE(TYPE::A) => {
            let allowed = addresses(name)?.into_iter().filter_map(|address| gate.resolved(name, address));
            let record = |address: Ipv4Addr| {
                ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL, RData::A(address.into()))
            };
            Some(Vec::from_iter(allowed.take(MAX_ADDRESSES).map(record)))
                .filter(|records| !records.is_empty())
                .ok_or(RCODE::NameError)
        }
        QTYPE::TYPE(kind) if kind != TYPE::AAAA && name != HOST_NAME => name_servers()
            .into_iter()
            .find_map(|server| ask(server, name, kind))
            .ok_or(RCODE::ServerFailure)?,
        _ => Ok(Vec::new()),
    }
}

/// Through the C library, so that a guest sees what the host's own programs do, `/etc/hosts` included.
fn addresses(name: &str) -> Result<Vec<Ipv4Addr>, RCODE> {
    if name == HOST_NAME {
        return Ok(vec![Ipv4Addr::LOCALHOST]);
    }
    // The standard library keeps only the text of `EAI_AGAIN`.
    let code = |error: std::io::Error| {
        if error.to_string().contains("Temporary") { RCODE::ServerFailure } else { RCODE::NameError }
    };
    let v4 = |found| if let SocketAddr::V4(found) = found { Some(*found.ip()) } else { None };
    Ok((name, 0).to_socket_addrs().map_err(code)?.filter_map(v4).collect())
}

fn name_servers() -> Vec<IpAddr> {
    let listed = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let server = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    listed.lines().filter_map(server).take(3).collect()
}

/// `None` if this server gave no answer.
fn ask(server: IpAddr, name: &str, kind: TYPE) -> Option<Result<Vec<ResourceRecord<'static>>, RCODE>> {
    let mut query = Packet::new_query(u16::from_ne_bytes(crate::wire::random()));
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
    *query.opt_mut() =
        Some(simple_dns::rdata::OPT { opt_codes: Vec::new(), udp_packet_size: 4096, version: 0 });
    let any =
        if server.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let (socket, mut buffer) = (UdpSocket::bind((any, 0)).ok()?, [0; 4096]);
    socket.set_read_timeout(Some(PATIENCE)).and_then(|()| socket.connect((server, PORT))).ok()?;
    let len = socket.send(&query.build_bytes_vec().ok()?).and_then(|_| socket.recv(&mut buffer)).ok()?;
    let reply = Packet::parse(&buffer[..len]).ok().filter(|reply| reply.id() == query.id())?;
    match reply.rcode() {
        _ if reply.has_flags(PacketFlag::TRUNCATION) => None,
        RCODE::NoError => Some(Ok(reply.answers.into_iter().map(ResourceRecord::into_owned).collect())),
        RCODE::NameError => Some(Err(RCODE::NameError)),
        _ => None,
    }
}
