//! The guests' name server. No byte of a guest's query leaves the host but an allowed name and a type.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use simple_dns::rdata::{OPT, RData};
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};

use crate::destination::{HOST_NAME, is_name};
use crate::gate::Gate;
use crate::resolver::{self, Answer, MAX_DATAGRAM, read_message, write_message};

pub(crate) const MAX_QUERY: usize = MAX_DATAGRAM as usize;
/// The most that may be sent over UDP to a client that has not said that it takes more.
const PLAIN_DATAGRAM: u16 = 512;
const TTL: u32 = 60;
/// A client's connection is closed after this long without a query.
const IDLE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(crate) enum Transport {
    Udp,
    Tcp,
}

/// Answers the queries of one TCP connection in turn, until it ends or falls idle.
pub(crate) fn serve(gate: &Gate, mut stream: UnixStream) -> io::Result<()> {
    stream.set_read_timeout(Some(IDLE))?;
    stream.set_write_timeout(Some(IDLE))?;
    loop {
        let query = read_message(&mut stream)?;
        if query.len() > MAX_QUERY {
            return Ok(());
        }
        let Some(reply) = answer(gate, &query, Transport::Tcp) else { return Ok(()) };
        write_message(&mut stream, &reply)?;
    }
}

/// Blocks for as long as the host's resolver does. What is not a query gets no answer.
pub(crate) fn answer(gate: &Gate, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
    let found = match query.questions.as_slice() {
        _ if query.opcode() != OPCODE::StandardQuery => RCODE::NotImplemented.into(),
        [question] => look_up(gate, question),
        _ => RCODE::FormatError.into(),
    };
    encode(&query, found, transport)
}

/// A reply that is too long for the client has no records and the TC bit, so the client asks again over TCP.
fn encode(
    query: &Packet<'_>,
    Answer { code, records, authority }: Answer,
    transport: Transport,
) -> Option<Vec<u8>> {
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
    if query.has_flags(PacketFlag::RECURSION_DESIRED) {
        reply.set_flags(PacketFlag::RECURSION_DESIRED);
    }
    *reply.opcode_mut() = query.opcode();
    *reply.rcode_mut() = code;
    *reply.opt_mut() =
        query.opt().map(|_| OPT { opt_codes: Vec::new(), udp_packet_size: MAX_DATAGRAM, version: 0 });
    reply.questions.extend(query.questions.first().cloned());
    reply.answers = records;
    reply.name_servers = authority;
    let limit = match transport {
        Transport::Udp => query.opt().map_or(0, |opt| opt.udp_packet_size).clamp(PLAIN_DATAGRAM, 4096),
        Transport::Tcp => u16::MAX,
    };
    let whole = reply.build_bytes_vec_compressed().ok()?;
    if whole.len() <= limit.into() {
        return Some(whole);
    }
    reply.answers.clear();
    reply.name_servers.clear();
    reply.set_flags(PacketFlag::TRUNCATION);
    reply.build_bytes_vec_compressed().ok()
}

/// A denial reads "no such name", since musl takes "refused" for a lost answer, and waits. It has no SOA
/// record, so that no cache keeps it once the rules have changed.
fn look_up(gate: &Gate, question: &Question<'_>) -> Answer {
    let name = &question.qname.to_string().to_ascii_lowercase();
    // Reverse look-ups would map the host's private network.
    if !is_name(name) || name.ends_with(".arpa") || gate.may_look_up(name).is_none() {
        return RCODE::NameError.into();
    }
    match question.qtype {
        QTYPE::TYPE(TYPE::A) => addresses(gate, name, question),
        QTYPE::TYPE(kind) if kind != TYPE::AAAA && name != HOST_NAME => resolver::records(name, kind),
        _ => RCODE::NoError.into(),
    }
}

fn addresses(gate: &Gate, name: &str, question: &Question<'_>) -> Answer {
    let found =
        if name == HOST_NAME { Ok(vec![Ipv4Addr::LOCALHOST.into()]) } else { resolver::addresses(name) };
    let v4 = |address| if let IpAddr::V4(address) = address { Some(address) } else { None };
    let found: Vec<_> = match found {
        Ok(found) => found.into_iter().filter_map(v4).collect(),
        Err(negative) => return negative,
    };
    let record = |address: Ipv4Addr| {
        ResourceRecord::new(question.qname.clone().into_owned(), CLASS::IN, TTL, RData::A(address.into()))
    };
    let records: Vec<_> =
        found.iter().filter_map(|address| gate.resolved(name, *address)).map(record).collect();
    let is_denied = records.is_empty() && !found.is_empty();
    Answer { code: if is_denied { RCODE::NameError } else { RCODE::NoError }, records, authority: Vec::new() }
}

#[cfg(test)]
mod tests {
    use simple_dns::Name;

    use super::*;

    /// Whether the reply is truncated, and its number of records.
    fn reply(addresses: u8, offered: Option<u16>, transport: Transport) -> (bool, usize) {
        let name = Name::new_unchecked("a.test");
        let mut query = Packet::new_query(7);
        query.questions.push(Question::new(name.clone(), TYPE::A.into(), CLASS::IN.into(), false));
        *query.opt_mut() =
            offered.map(|udp_packet_size| OPT { opt_codes: Vec::new(), udp_packet_size, version: 0 });
        let record = |last| {
            ResourceRecord::new(name.clone(), CLASS::IN, TTL, RData::A(Ipv4Addr::new(10, 0, 0, last).into()))
        };
        let found = Answer { records: (0..addresses).map(record).collect(), ..RCODE::NoError.into() };
        let bytes = encode(&query, found, transport).unwrap();
        let reply = Packet::parse(&bytes).unwrap();
        assert_eq!((reply.id(), reply.questions.len(), reply.opt().is_some()), (7, 1, offered.is_some()));
        (reply.has_flags(PacketFlag::TRUNCATION), reply.answers.len())
    }

    #[test]
    fn a_reply_is_whole_or_marked_as_truncated() {
        // The header and the question take 24 bytes, and each address 16.
        assert_eq!(reply(30, None, Transport::Udp), (false, 30));
        assert_eq!(reply(31, None, Transport::Udp), (true, 0));
        assert_eq!(reply(20, Some(1), Transport::Udp), (false, 20));
        assert_eq!(reply(70, Some(1232), Transport::Udp), (false, 70));
        assert_eq!(reply(80, Some(1232), Transport::Udp), (true, 0));
        assert_eq!(reply(255, None, Transport::Tcp), (false, 255));
    }
}
