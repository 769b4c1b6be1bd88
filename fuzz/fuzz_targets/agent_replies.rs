//! What a guest's agent sends: frames, the messages in them, and archives.
#![no_main]

mod edit;
#[path = "../../agent/archive/tests/support/heap.rs"]
mod heap;
#[path = "../../agent/archive/tests/support/replies.rs"]
mod replies;

use edit::edited;
use forkling_protocol::frame::{self, Kind};
use replies::{SAMPLE_REPLIES, receive, sample_archive, sign_headers, unpack};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((mode, bytes)) = input.split_first() else { return };
    let heap = heap::Heap::take();
    let message = |json: &[u8]| frame::encode(Kind::MESSAGE, json).unwrap_or_default();
    let wire = match mode % 4 {
        0 => bytes.to_vec(),
        1 => message(bytes),
        2 => message(&edited(SAMPLE_REPLIES[usize::from(mode / 4) % SAMPLE_REPLIES.len()].as_bytes(), bytes)),
        _ => {
            let mut archive = edited(&sample_archive(), bytes);
            sign_headers(&mut archive);
            unpack(&heap, &archive[..]);
            return;
        }
    };
    receive(&heap, &wire);
});
