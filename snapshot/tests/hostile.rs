//! A damaged file gives an error or the right data, and a forged one costs no panic and a bounded heap.

#[path = "support/files.rs"]
mod files;
#[path = "../../agent/archive/tests/support/heap.rs"]
mod heap;

use std::fs::File;
use std::io::Write;

use files::*;
use forkling_snapshot::{Disk, Error, Image, PAGE_SIZE, Verifier};
use heap::Heap;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

/// The windows of 64 GiB and of 1 TiB.
const MEMORY: u64 = 1 << 15;
const DISK: u64 = 1 << 19;

fn numbers(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| postcard::to_stdvec(value).unwrap()).collect()
}

/// No state, and [`LAYER`] alone.
fn opening() -> Vec<u8> {
    [&[0, 1][..], &LAYER.0].concat()
}

/// An image with a page in each of its windows.
fn full_image(windows: u64) -> Vec<u8> {
    let leaves = (0..windows).flat_map(|window| [numbers(&[window]), vec![2, 1, 1, 0xff, 3, 0]].concat());
    numbers(&[windows, 0, windows]).into_iter().chain(leaves).collect()
}

#[track_caller]
fn assert_refused_cheaply(heap: &Heap, what: &str, scratch: &Scratch) {
    let loaded = heap.within(2 << 20, || scratch.store.load(CHECKPOINT).map(drop));
    assert!(matches!(loaded, Err(Error::Damaged { .. })), "{what}: {loaded:?}");
}

#[test]
fn the_samples_and_faithful_forgeries_are_sound() {
    let heap = Heap::take();
    assert!(
        use_layer(&heap, &with_table(&SAMPLE.layer, table_of(&SAMPLE.layer))).unwrap() == SAMPLE.contents
    );
    assert_eq!(use_layer(&heap, &layer_of(&[7; PAGE_SIZE])).unwrap()[..PAGE_SIZE], [7; PAGE_SIZE]);
    let read = use_checkpoint(&heap, &SAMPLE.layer, &checkpoint_of(&sample_postcard())).unwrap();
    assert!(read == [STATE, &SAMPLE.contents, &SAMPLE.contents]);
}

#[test]
fn a_small_file_that_unpacks_to_a_huge_list_is_refused_at_once() {
    let (heap, many) = (Heap::take(), 8 << 20);
    for (what, start, bytes_each) in [
        ("state", numbers(&[4 * many]), 4),
        ("one layer again and again", numbers(&[0, many / 8]), 2),
        ("empty leaves", [opening(), numbers(&[MEMORY, 0, many / 16])].concat(), 2),
        ("empty extents", [opening(), numbers(&[MEMORY, 0, 1, 0, many])].concat(), 2),
        ("bytes left over", sample_postcard(), 2),
    ] {
        let postcard = [start, vec![0; bytes_each * usize::try_from(many).unwrap()]].concat();
        assert_refused_cheaply(&heap, what, &Scratch::holding(&[], &checkpoint_of(&postcard)));
    }
}

#[test]
fn a_machine_beyond_the_limits_is_neither_loaded_nor_stored() {
    let heap = Heap::take();
    for (what, images) in [
        ("memory", numbers(&[MEMORY + 1, 0, 0, 0, 0, 0])),
        ("pages without numbers", numbers(&[0, 0, 0, 1 << 23, 0, 0])),
        ("leaves", [full_image(0), full_image(2 * DISK)].concat()),
    ] {
        assert_refused_cheaply(
            &heap,
            what,
            &Scratch::holding(&[], &checkpoint_of(&[opening(), images].concat())),
        );
    }
    let scratch = Scratch::new();
    for (memory, state) in [(65 << 30, 0), (0, 17 << 20)] {
        let checkpoint = scratch.store.checkpoint(Image::zeros(memory), Image::zeros(0), vec![0; state]);
        assert!(scratch.store.persist(&checkpoint).unwrap_err().to_string().contains("too large"));
    }
}

#[test]
fn the_largest_machine_loads() {
    let heap = Heap::take();
    let scratch =
        Scratch::holding(&[], &checkpoint_of(&[opening(), full_image(MEMORY), full_image(DISK)].concat()));
    let loaded = heap.within(640 << 20, || scratch.store.load(CHECKPOINT)).unwrap();
    assert_eq!((loaded.memory.size(), loaded.disk.size()), (64 << 30, 1 << 40));
    assert_eq!(loaded.disk.stored_pages(), DISK);
}

#[test]
fn a_hole_does_not_pass_for_a_huge_table() {
    let heap = Heap::take();
    let mut file = SAMPLE.checkpoint.clone();
    file[12..16].fill(0xff);
    let scratch = Scratch::holding(&[], &file);
    File::options()
        .write(true)
        .open(scratch.path(CHECKPOINT, "checkpoint"))
        .unwrap()
        .set_len(5 << 30)
        .unwrap();
    assert_refused_cheaply(&heap, "a hole", &scratch);
}

#[test]
fn zstd_is_not_given_the_history_that_a_forger_asks_for() {
    let heap = Heap::take();
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(24).unwrap();
    encoder.write_all(&sample_postcard()).unwrap();
    let file = with_table(&SAMPLE.checkpoint, &encoder.finish().unwrap());
    assert_refused_cheaply(&heap, "history", &Scratch::holding(&[], &file));
}

#[test]
fn a_frame_that_unpacks_to_another_size_is_refused() {
    let heap = Heap::take();
    for len in [0, PAGE_SIZE - 1, PAGE_SIZE + 1, 32 << 20] {
        let file = layer_of(&zstd::bulk::compress(&vec![7; len], 1).unwrap());
        assert!(use_layer(&heap, &file).unwrap_err().to_string().contains("does not decompress"));
    }
}

#[test]
fn merging_a_damaged_layer_fails_or_keeps_the_data() {
    let heap = Heap::take();
    let scratch = Scratch::new();
    let mut disk = Disk::new(&scratch.store, Image::zeros(1));
    // Enough layers to be merged for their number.
    for page in 0..30 {
        disk.write(u64::from(page) * PAGE_SIZE as u64, &[page + 1; PAGE_SIZE]).unwrap();
        disk.seal();
    }
    let checkpoint = scratch.store.checkpoint(Image::zeros(0), disk.seal(), Vec::new());
    scratch.store.persist(&checkpoint).unwrap();
    let ids = checkpoint.layers().iter().map(|layer| layer.id()).collect();
    let merge = || {
        heap.within(HEAP_LIMIT, || {
            scratch.store.merge(&checkpoint, &ids, forkling_snapshot::Destination::Ram)
        })
    };

    let mut bytes = vec![0; 30 * PAGE_SIZE];
    let merged = merge().unwrap().unwrap().apply(&scratch.store, &checkpoint);
    Disk::new(&scratch.store, merged.disk.clone()).read(0, &mut bytes).unwrap();
    assert!(bytes.chunks(PAGE_SIZE).zip(1..).all(|(page, fill)| page == [fill; PAGE_SIZE]));

    let path = scratch.path(checkpoint.layers()[0].id(), "layer");
    let mut file = std::fs::read(&path).unwrap();
    *file.last_mut().unwrap() ^= 1;
    std::fs::write(path, file).unwrap();
    assert!(matches!(merge(), Err(Error::Damaged { .. })));
    assert_eq!(Verifier::new(&scratch.store).check(checkpoint.id()).len(), 1);
}

/// Flips bits, as often in the first 400 bytes as anywhere, and may cut the file short.
fn damaged(file: fn() -> &'static [u8]) -> impl Strategy<Value = Vec<u8>> {
    let flips = vec((any::<Index>(), select(&[400, usize::MAX]), 0..8u8), 0..4);
    (flips, prop::option::weighted(0.3, any::<Index>())).prop_map(move |(flips, cut)| {
        let mut file = file().to_vec();
        let len = file.len();
        flips.into_iter().for_each(|(place, reach, bit)| file[place.index(len.min(reach))] ^= 1 << bit);
        file.truncate(cut.map_or(len, |cut| cut.index(len)));
        file
    })
}

/// A place, whether to insert there or overwrite, and bytes that are mostly at the edge of some range.
type Edit = (Index, bool, Vec<u8>);

fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let edge =
        || select(&[0, 1, 2, 511, 512, 513, MEMORY, (1 << 23) - 2, (1 << 23) - 1, u32::MAX as u64, u64::MAX]);
    let bytes = prop_oneof![
        vec(any::<u8>(), 1),
        vec(0..4u8, 1),
        edge().prop_map(|value| numbers(&[value])),
        edge().prop_map(|value| value.to_le_bytes()[..4].to_vec()),
    ];
    vec((any::<Index>(), prop::bool::weighted(0.15), bytes), 1..3)
}

fn edited(mut table: Vec<u8>, edits: Vec<Edit>) -> Vec<u8> {
    for (place, insert, bytes) in edits {
        let start = place.index(table.len());
        let end = if insert { start } else { table.len().min(start + bytes.len()) };
        table.splice(start..end, bytes);
    }
    table
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_layer_never_gives_wrong_data(file in damaged(|| &SAMPLE.layer)) {
        let heap = Heap::take();
        match use_layer(&heap, &file) {
            Ok(contents) => prop_assert!(contents == SAMPLE.contents),
            Err(_) => prop_assert!(file != SAMPLE.layer),
        }
        let read = use_checkpoint(&heap, &file, &SAMPLE.checkpoint);
        prop_assert!(read.ok().is_none_or(|read| read == [STATE, &SAMPLE.contents, &SAMPLE.contents]));
    }

    #[test]
    fn a_damaged_checkpoint_is_refused(file in damaged(|| &SAMPLE.checkpoint)) {
        prop_assert_eq!(use_checkpoint(&Heap::take(), &SAMPLE.layer, &file).is_ok(), file == SAMPLE.checkpoint);
    }

    #[test]
    fn a_forged_layer_is_refused_or_harmless(edits in edits()) {
        let heap = Heap::take();
        let file = with_table(&SAMPLE.layer, &edited(table_of(&SAMPLE.layer).to_vec(), edits));
        for error in [use_layer(&heap, &file).err(), use_checkpoint(&heap, &file, &SAMPLE.checkpoint).err()] {
            prop_assert!(matches!(error, None | Some(Error::Damaged { .. })), "{:?}", error);
        }
    }

    #[test]
    fn a_forged_checkpoint_is_refused_or_harmless(edits in edits(), inside_zstd in prop::bool::weighted(0.8)) {
        let heap = Heap::take();
        let file = match inside_zstd {
            true => checkpoint_of(&edited(sample_postcard(), edits)),
            false => with_table(&SAMPLE.checkpoint, &edited(table_of(&SAMPLE.checkpoint).to_vec(), edits)),
        };
        // A changed id names a layer that has no file.
        let error = use_checkpoint(&heap, &SAMPLE.layer, &file).err();
        prop_assert!(matches!(error, None | Some(Error::Damaged { .. } | Error::File { action: "open", .. })), "{:?}", error);
    }
}
