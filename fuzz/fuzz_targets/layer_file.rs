//! Layer files: damaged, with a forged index, or with a forged frame.
#![no_main]

mod edit;
#[allow(dead_code)] // Shared with other targets and the tests.
#[path = "../../snapshot/tests/support/files.rs"]
mod files;
#[path = "../../agent/archive/tests/support/heap.rs"]
mod heap;

use edit::edited;
use files::{SAMPLE, layer_of, table_of, use_checkpoint, use_layer, with_table};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((mode, bytes)) = input.split_first() else { return };
    let heap = heap::Heap::take();
    let file = match mode % 4 {
        0 => {
            let read = use_layer(&heap, &edited(&SAMPLE.layer, bytes));
            return assert!(read.ok().is_none_or(|contents| contents == SAMPLE.contents));
        }
        1 => with_table(&SAMPLE.layer, &edited(table_of(&SAMPLE.layer), bytes)),
        2 => with_table(&SAMPLE.layer, bytes),
        _ => layer_of(bytes),
    };
    let _ = use_layer(&heap, &file);
    let _ = use_checkpoint(&heap, &file, &SAMPLE.checkpoint);
});
