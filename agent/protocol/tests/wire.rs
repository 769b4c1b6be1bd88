//! The wire format stays put, tolerates additions and survives hostile bytes.

use std::io::{Read, Write};

use forkling_protocol::client::{self, Event};
use forkling_protocol::frame::{self, Frame, Kind, MAX_PAYLOAD};
use forkling_protocol::stream::{DataReader, DataWriter, read_frame};
use forkling_protocol::{Call, Error, FailureKind, Reply, Request, Started};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn message(json: &str) -> Vec<u8> {
    frame::encode(Kind::MESSAGE, json.as_bytes()).unwrap()
}

#[test]
fn a_request_of_the_first_version_keeps_its_bytes() {
    let mut sent = Vec::new();
    client::send(&mut sent, client::signal(7, 15)).unwrap();
    let json = br#"{"version":2,"request":{"type":"job","action":"signal","job":{"pid":7},"signal":15}}"#;
    assert_eq!(sent, [b"\0\x54\0\0\0", &json[..]].concat());
}

#[test]
fn a_request_from_a_newer_host_parses_as_unknown() {
    let bytes = message(r#"{"version":9,"extra":1,"request":{"type":"watch","path":"/"}}"#);
    let call: Call = read_frame(&mut &bytes[..]).unwrap().message().unwrap();
    assert_eq!(call, Call { version: 9, request: Request::Unknown });
}

#[test]
fn additions_of_a_newer_agent_are_passed_over() {
    let bytes = [
        frame::encode(Kind(200), b"new").unwrap(),
        message(r#"{"type":"progress","percent":5}"#),
        frame::encode(Kind::STDERR, b"text").unwrap(),
        message(r#"{"type":"started","version":9,"extra":[]}"#),
        message(r#"{"type":"failed","kind":"novel","message":"no"}"#),
    ]
    .concat();
    let stream = &mut &bytes[..];
    let reply = client::receive(stream, |event| assert_eq!(event, Event::Stderr(b"text")));
    assert_eq!(reply.unwrap(), Reply::Started(Started { version: 9 }));
    let reply = client::receive(stream, |_| {});
    assert!(matches!(reply, Err(Error::Failed(failure)) if failure.kind == FailureKind::Other));
}

#[test]
fn an_oversized_frame_is_refused_from_its_header() {
    assert!(matches!(read_frame(&mut &[0, 255, 255, 255, 255][..]), Err(Error::TooLarge(_))));
    assert!(matches!(frame::encode(Kind::DATA, &vec![0; MAX_PAYLOAD + 1]), Err(Error::TooLarge(_))));
}

#[test]
fn data_that_stops_short_of_its_end_is_an_error() {
    let data = vec![7; 200_000];
    let mut wire = Vec::new();
    let mut writer = DataWriter::new(&mut wire);
    writer.write_all(&data).unwrap();
    writer.finish().unwrap();

    let mut read = Vec::new();
    DataReader::new(&wire[..], drop).read_to_end(&mut read).unwrap();
    assert_eq!(read, data);
    let error = DataReader::new(&wire[..wire.len() - frame::HEADER_LEN], drop).read_to_end(&mut read);
    assert!(matches!(error.unwrap_err().downcast(), Ok(Error::Disconnected)));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn frames_survive_any_cutting(frames in vec((any::<u8>(), vec(any::<u8>(), 0..50)), 0..8), cut in 1..40usize) {
        let frames: Vec<_> = frames.into_iter().map(|(kind, payload)| Frame { kind: Kind(kind), payload }).collect();
        let wire: Vec<_> = frames.iter().flat_map(|f| frame::encode(f.kind, &f.payload).unwrap()).collect();
        let (mut buffer, mut decoded) = (Vec::new(), Vec::new());
        for piece in wire.chunks(cut) {
            buffer.extend_from_slice(piece);
            while let Some((frame, used)) = frame::decode(&buffer).unwrap() {
                buffer.drain(..used);
                decoded.push(frame);
            }
        }
        prop_assert_eq!(decoded, frames);
    }

    #[test]
    fn both_decoders_agree_on_damaged_replies(damage in vec((0..200usize, any::<u8>()), 0..4), keep in 0..200usize) {
        let mut wire = message(r#"{"type":"evaluated","value":"1","error":{"name":"E","value":"","traceback":""}}"#);
        for (at, byte) in damage {
            let at = at % wire.len();
            wire[at] = byte;
        }
        wire.truncate(keep);
        let reply = client::receive(&mut &wire[..], |_| {});
        match frame::decode(&wire) {
            Ok(Some((frame, _))) => prop_assert_eq!(read_frame(&mut &wire[..]).unwrap(), frame),
            Ok(None) => prop_assert!(matches!(reply, Err(Error::Disconnected))),
            Err(_) => prop_assert!(matches!(reply, Err(Error::TooLarge(_)))),
        }
    }
}
