//! No reply or archive from a guest makes the host panic or allocate without bound.

#[path = "support/heap.rs"]
mod heap;
#[path = "support/replies.rs"]
mod replies;

use std::io::{self, Read};

use forkling_protocol::frame::{self, Kind, MAX_ELEMENTS, MAX_PAYLOAD};
use heap::Heap;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use replies::{SAMPLE_REPLIES, receive, sample_archive, sign_headers, unpack};
use tar::EntryType::{GNULongLink, GNULongName, Regular, XHeader};

fn message(json: &str) -> Vec<u8> {
    frame::encode(Kind::MESSAGE, json.as_bytes()).unwrap()
}

#[test]
fn the_samples_are_sound() {
    let heap = Heap::take();
    assert_eq!(receive(&heap, &SAMPLE_REPLIES.map(message).concat()), 2);
    assert!(unpack(&heap, &sample_archive()[..]));
}

#[test]
fn the_costliest_messages_stay_within_the_bound() {
    let heap = Heap::take();
    for item in ["0,".to_owned(), format!("{}0{},", "[".repeat(100), "]".repeat(100))] {
        let most = (MAX_ELEMENTS - 100) / item.matches(['[', ',']).count();
        for (count, understood) in [(most, 1), ((MAX_PAYLOAD - 100) / item.len(), 0)] {
            let json = format!(r#"{{"type":"started","version":1,"s":"\\","x":[{}0]}}"#, item.repeat(count));
            assert_eq!(receive(&heap, &message(&json)), understood);
        }
    }
    let text = r#"[,\":{"#.repeat(MAX_PAYLOAD / 7);
    assert_eq!(receive(&heap, &message(&format!(r#"{{"type":"evaluated","value":"{text}"}}"#))), 1);
    assert_eq!(receive(&heap, &message(&format!(r#"{{"x":{}"#, "[".repeat(1 << 20)))), 0);
}

#[test]
fn an_entry_of_any_size_is_never_held_in_memory() {
    let heap = Heap::take();
    for kind in [GNULongName, GNULongLink, XHeader, Regular] {
        let mut header = tar::Header::new_gnu();
        header.set_path("item").unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(1 << 40);
        header.set_cksum();
        assert!(!unpack(&heap, header.as_bytes().chain(io::repeat(b'x').take(8 << 20))), "{kind:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn damaged_replies_stay_within_the_bound(replies in vec(select(&SAMPLE_REPLIES), 1..5), changes in vec(any::<(Index, u8)>(), 1..4)) {
        let mut wire: Vec<_> = replies.into_iter().flat_map(message).collect();
        changes.into_iter().for_each(|(place, byte)| *place.get_mut(&mut wire) = byte);
        receive(&Heap::take(), &wire);
    }

    #[test]
    fn forged_archives_stay_within_the_bound(changes in vec((0..7usize, 0..160usize, prop_oneof![select(b"0157./LKx\0\x80\xff"), any::<u8>()]), 1..6)) {
        let mut archive = sample_archive();
        changes.into_iter().for_each(|(block, place, byte)| archive[block * 512 + place] = byte);
        sign_headers(&mut archive);
        unpack(&Heap::take(), &archive[..]);
    }
}
