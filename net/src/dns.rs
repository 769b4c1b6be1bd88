//! The guests' name server. No byte of a guest's query leaves the host but an allowed name and a type.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};

use crate::destination::{HOST_NAME, is_name};
use crate::gate::Gate;
use crate::resolver::{self, Answer, MAX_DATAGRAM, edns, parse, read_message, write_message};

pub(crate) const MAX_QUERY: usize = MAX_DATAGRAM as usize;
/// The most that is sent over UDP, whatever size the client offers to take.
const MAX_UDP_REPLY: u16 = 4096;
/// IXFR, AXFR, MAILB, MAILA and ANY, which ask for a whole zone or for several types at once.
const BULK_TYPES: RangeInclusive<u16> = 251..=255;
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
    let query = parse(query).filter(|query| query.message_type == MessageType::Query)?;
    let found = match query.queries.as_slice() {
        _ if query.op_code != OpCode::Query => ResponseCode::NotImp.into(),
        [question] => look_up(gate, question),
        _ => ResponseCode::FormErr.into(),
    };
    encode(&query, found, transport)
}

/// A reply that is too long for the client has no records and the TC bit, so the client asks again over TCP.
fn encode(query: &Message, found: Answer, transport: Transport) -> Option<Vec<u8>> {
    let mut reply = Message::error_msg(query.id, query.op_code, found.code);
    reply.metadata.recursion_desired = query.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.edns = query.edns.as_ref().map(|_| edns());
    reply.queries.extend(query.queries.first().cloned());
    reply.answers = found.records;
    reply.authorities = found.authority;
    let limit = match transport {
        Transport::Udp => query.max_payload().min(MAX_UDP_REPLY),
        Transport::Tcp => u16::MAX,
    };
    let whole = reply.to_vec().ok()?;
    if whole.len() <= limit.into() { Some(whole) } else { reply.truncate().to_vec().ok() }
}

/// A denial reads "no such name", since musl takes "refused" for a lost answer, and waits. It has no SOA
/// record, so that no cache keeps it once the rules have changed.
fn look_up(gate: &Gate, question: &Query) -> Answer {
    // The library's own text forms would decode Punycode, or escape a hyphen that starts a label.
    let labels: Vec<_> = question.name.iter().map(String::from_utf8_lossy).collect();
    let name = &labels.join(".").to_ascii_lowercase();
    // Reverse look-ups would map the host's private network.
    if !is_name(name) || name.ends_with(".arpa") || gate.may_look_up(name).is_none() {
        return ResponseCode::NXDomain.into();
    }
    match question.query_type {
        RecordType::A => addresses(gate, name, question),
        kind if kind == RecordType::AAAA || BULK_TYPES.contains(&kind.into()) || name == HOST_NAME => {
            ResponseCode::NoError.into()
        }
        kind => resolver::records(name, kind),
    }
}

fn addresses(gate: &Gate, name: &str, question: &Query) -> Answer {
    let found = resolver::addresses(name);
    let v4 = |address| if let IpAddr::V4(address) = address { Some(address) } else { None };
    let found: Vec<_> = match found {
        Ok(found) => found.into_iter().filter_map(v4).collect(),
        Err(negative) => return negative,
    };
    let record = |address: Ipv4Addr| Record::from_rdata(question.name.clone(), TTL, RData::A(address.into()));
    let records: Vec<_> =
        found.iter().filter_map(|address| gate.resolved(name, *address)).map(record).collect();
    let is_denied = records.is_empty() && !found.is_empty();
    if is_denied { ResponseCode::NXDomain.into() } else { Answer { records, ..ResponseCode::NoError.into() } }
}

#[cfg(test)]
mod tests {
    use hickory_proto::rr::Name;

    use super::*;

    /// Whether the reply is truncated, and its number of records.
    fn reply(addresses: u8, offered: Option<u16>, transport: Transport) -> (bool, usize) {
        let name = Name::from_ascii("a.test.").unwrap();
        let mut query = Message::query();
        query.add_query(Query::query(name.clone(), RecordType::A));
        query.edns = offered.map(|size| edns().set_max_payload(size).clone());
        let record =
            |last| Record::from_rdata(name.clone(), TTL, RData::A(Ipv4Addr::new(10, 0, 0, last).into()));
        let found = Answer { records: (0..addresses).map(record).collect(), ..ResponseCode::NoError.into() };
        let reply = parse(&encode(&query, found, transport).unwrap()).unwrap();
        assert_eq!(
            (reply.id, &reply.queries, reply.edns.is_some()),
            (query.id, &query.queries, offered.is_some())
        );
        (reply.truncation, reply.answers.len())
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
