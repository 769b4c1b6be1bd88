//! Checkpoint files: damaged, with forged zstd, or with forged postcard inside it.
#![no_main]

mod edit;
#[allow(dead_code)] // Shared with other targets and the tests.
#[path = "../../snapshot/tests/support/files.rs"]
mod files;
#[path = "../../agent/archive/tests/support/heap.rs"]
mod heap;

use edit::edited;
use files::{SAMPLE, checkpoint_of, sample_postcard, table_of, use_checkpoint, with_table};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((mode, bytes)) = input.split_first() else { return };
    let heap = heap::Heap::take();
    let file = match mode % 4 {
        0 => {
            let file = edited(&SAMPLE.checkpoint, bytes);
            return assert_eq!(
                use_checkpoint(&heap, &SAMPLE.layer, &file).is_ok(),
                file == SAMPLE.checkpoint
            );
        }
        1 => with_table(&SAMPLE.checkpoint, &edited(table_of(&SAMPLE.checkpoint), bytes)),
        2 => checkpoint_of(&edited(&sample_postcard(), bytes)),
        _ => checkpoint_of(bytes),
    };
    let _ = use_checkpoint(&heap, &SAMPLE.layer, &file);
});
