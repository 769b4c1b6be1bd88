//! Sound layer and checkpoint files, the means to forge others, and all that a store does with them.

use std::fs;
use std::sync::LazyLock;

use forkling_snapshot::{
    CheckpointId, Disk, Image, LayerId, PAGE_SIZE, Result, Store, Verifier, WINDOW_SIZE,
};
use tempfile::TempDir;

use crate::heap::Heap;

pub const HEADER_LEN: usize = 64;
pub const LAYER: LayerId = LayerId([1; 16]);
pub const CHECKPOINT: CheckpointId = CheckpointId([2; 16]);
const SIZE: u64 = 3 * WINDOW_SIZE as u64;
/// Runs that cross a frame and a window, and a page alone.
const HELD: [u64; 14] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 511, 512, 513, 1100];

/// Above the largest machine state, and the buffers for copying a file.
pub const HEAP_LIMIT: usize = 20 << 20;

pub struct Sample {
    pub layer: Vec<u8>,
    /// Its memory and its disk are both [`LAYER`].
    pub checkpoint: Vec<u8>,
    pub contents: Vec<u8>,
}

pub const STATE: &[u8] = b"state";

pub static SAMPLE: LazyLock<Sample> = LazyLock::new(|| {
    let scratch = Scratch::new();
    let (raw, packed) = (scratch.folder.path().join("raw"), scratch.folder.path().join("packed"));
    let mut bytes = vec![0; 3 * WINDOW_SIZE];
    for (number, page) in (1..).zip(HELD) {
        let contents = &mut bytes[usize::try_from(page).unwrap() * PAGE_SIZE..][..PAGE_SIZE];
        // Noise in the last frame has it stored as it is, while the first is compressed.
        match page {
            0..8 => contents.fill(number),
            _ => blake3::Hasher::new().update(&[number]).finalize_xof().fill(contents),
        }
    }
    fs::write(&raw, bytes).unwrap();
    Disk::pack(&raw, &packed, LAYER).unwrap();
    let image = scratch.store.adopt(&packed, LAYER, SIZE).unwrap();
    let checkpoint = scratch.store.checkpoint(image.clone(), image.clone(), STATE.to_vec());
    scratch.store.persist(&checkpoint).unwrap();
    let mut file = fs::read(scratch.path(checkpoint.id(), "checkpoint")).unwrap();
    file[16..32].copy_from_slice(&CHECKPOINT.0);
    let contents = sampled_pages().flat_map(|page| {
        let mut contents = vec![0; PAGE_SIZE];
        let offset = page * PAGE_SIZE as u64;
        std::os::unix::fs::FileExt::read_exact_at(&fs::File::open(&raw).unwrap(), &mut contents, offset)
            .unwrap();
        contents
    });
    Sample { layer: fs::read(&packed).unwrap(), checkpoint: file, contents: contents.collect() }
});

fn sampled_pages() -> impl Iterator<Item = u64> {
    HELD.into_iter().chain([10, 510, 1535])
}

pub fn table_of(file: &[u8]) -> &[u8] {
    &file[HEADER_LEN..][..u32::from_le_bytes(*file[12..].first_chunk().unwrap()) as usize]
}

/// `file` with another table, and a header that vouches for it.
pub fn with_table(file: &[u8], table: &[u8]) -> Vec<u8> {
    let len = u32::try_from(table.len()).unwrap().to_le_bytes();
    let rest = &file[HEADER_LEN + table_of(file).len()..];
    [&file[..12], &len, &file[16..32], blake3::hash(table).as_bytes(), table, rest].concat()
}

/// The postcard inside the sample checkpoint.
pub fn sample_postcard() -> Vec<u8> {
    zstd::decode_all(table_of(&SAMPLE.checkpoint)).unwrap()
}

pub fn checkpoint_of(postcard: &[u8]) -> Vec<u8> {
    with_table(&SAMPLE.checkpoint, &zstd::bulk::compress(postcard, 1).unwrap())
}

/// A layer of one page, whose one frame has the right checksum whatever it holds.
pub fn layer_of(payload: &[u8]) -> Vec<u8> {
    let len = u32::try_from(16 + payload.len()).unwrap();
    let mut words = [0; 22];
    // Compressed, one window, window 0, its first page; then the frame's offset and length.
    words[..4].copy_from_slice(&[1, 1, 0, 1]);
    words[19..].copy_from_slice(&[64 + 88, 0, len]);
    let mut file = with_table(&SAMPLE.layer, words.map(u32::to_le_bytes).as_flattened());
    file.truncate(HEADER_LEN + 88);
    let seed = twox_hash::XxHash3_64::oneshot(&[LAYER.0, [0; 16]].concat());
    [&file, &twox_hash::XxHash3_128::oneshot_with_seed(seed, payload).to_le_bytes()[..], payload].concat()
}

pub struct Scratch {
    pub store: Store,
    folder: TempDir,
}

impl Scratch {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            store: Store::open(&folder.path().join("store"), &folder.path().join("scratch")).unwrap(),
            folder,
        }
    }

    pub fn path(&self, id: impl std::fmt::Display, kind: &str) -> std::path::PathBuf {
        self.folder.path().join(format!("store/{id}.{kind}"))
    }

    pub fn holding(layer: &[u8], checkpoint: &[u8]) -> Self {
        let scratch = Self::new();
        fs::write(scratch.path(LAYER, "layer"), layer).unwrap();
        fs::write(scratch.path(CHECKPOINT, "checkpoint"), checkpoint).unwrap();
        scratch
    }

    /// What is to be compared with [`Sample::contents`].
    fn read(&self, image: &Image) -> Result<Vec<u8>> {
        let (disk, mut contents) = (Disk::new(&self.store, image.clone()), Vec::new());
        for page in sampled_pages() {
            let mut bytes = [0xee; PAGE_SIZE];
            if page * (PAGE_SIZE as u64) < image.size() {
                disk.read(page * PAGE_SIZE as u64, &mut bytes)?;
            }
            contents.extend(bytes);
        }
        Ok(contents)
    }
}

/// Adopts and reads a layer file. Whatever is adopted must also store and verify without a panic.
pub fn use_layer(heap: &Heap, file: &[u8]) -> Result<Vec<u8>> {
    let scratch = Scratch::new();
    let (store, packed) = (&scratch.store, scratch.folder.path().join("packed"));
    fs::write(&packed, file).unwrap();
    // An entry of 68 bytes in the index becomes a leaf of the map.
    heap.within(HEAP_LIMIT + 64 * file.len(), || {
        let image = store.adopt(&packed, LAYER, SIZE)?;
        let contents = scratch.read(&image);
        let checkpoint = store.checkpoint(Image::zeros(0), image, Vec::new());
        store.persist(&checkpoint).unwrap();
        let problems = Verifier::new(store).check(checkpoint.id());
        assert!(contents.is_ok() || !problems.is_empty(), "the verifier passed what cannot be read");
        store.compress().and(contents)
    })
}

/// Verifies, loads, reads, merges and stores again. Returns the state, the memory and the disk.
pub fn use_checkpoint(heap: &Heap, layer: &[u8], checkpoint: &[u8]) -> Result<[Vec<u8>; 3]> {
    let scratch = Scratch::holding(layer, checkpoint);
    let store = &scratch.store;
    // A leaf can be had for about a byte of the file, and the state is copied when it is stored.
    heap.within(4 * HEAP_LIMIT + 4096 * checkpoint.len(), || {
        let problems = Verifier::new(store).check(CHECKPOINT);
        let contents = store.load(CHECKPOINT).and_then(|loaded| {
            let merged = store.merge(
                &loaded,
                &loaded.layers().iter().map(|layer| layer.id()).collect(),
                forkling_snapshot::Destination::Ram,
            )?;
            let checkpoint = merged.map(|merge| merge.apply(store, &loaded)).unwrap_or(loaded);
            store.persist(&checkpoint).unwrap();
            Ok([checkpoint.state.clone(), scratch.read(&checkpoint.memory)?, scratch.read(&checkpoint.disk)?])
        });
        assert!(contents.is_ok() || !problems.is_empty(), "the verifier passed what cannot be read");
        contents
    })
}
