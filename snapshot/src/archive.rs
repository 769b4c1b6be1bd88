//! One checkpoint as a stream that needs nothing else: what `export` writes and `import` reads.
//!
//! After the magic and the version come blocks, each a length, a payload and a checksum that is keyed with the
//! one before. The first is a [`Head`], each further one a [`Block`], and the last is empty.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::checkpoint::{Checkpoint, MAX_MEMORY, MAX_STATE};
use crate::{Doing, Error, Image, Layer, Mask, PAGE_SIZE, PageSet, Result, Store, Window, parallel};

const MAGIC: [u8; 8] = *b"FORKEXPT";
const VERSION: u32 = 1;
const MAX_BLOCK: usize = 2 * MAX_STATE;
/// Windows that are compressed side by side.
const BATCH: usize = 8;

#[derive(Serialize, Deserialize)]
struct Head {
    #[serde(with = "serde_bytes")]
    about: Vec<u8>,
    #[serde(with = "serde_bytes")]
    state: Vec<u8>,
    /// Of memory, and of the disk.
    windows: [u32; 2],
    pages: u64,
}

/// The pages of one window that are not zeros. Windows ascend, and memory comes before the disk.
#[derive(Serialize, Deserialize)]
struct Block {
    is_disk: bool,
    window: Window,
    pages: [u64; 8],
    #[serde(with = "serde_bytes")]
    zstd: Vec<u8>,
}

fn bad(reason: impl Into<String>) -> Error {
    Error::BadExport(reason.into())
}

impl Checkpoint {
    /// Writes the checkpoint with all its pages to `out`. `about` is the caller's own data, and comes back
    /// from [`Archive::about`].
    pub fn export(&self, about: Vec<u8>, out: &mut dyn Write) -> Result<()> {
        let Self { id: _, memory, disk, state } = self;
        let mut chain = [0; blake3::KEY_LEN];
        out.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat()).doing("write the export")?;
        let mut put = |payload: &[u8]| {
            chain = blake3::keyed_hash(&chain, payload).into();
            let len = u32::try_from(payload.len()).expect("a block is small").to_le_bytes();
            out.write_all(&[&len, payload, &chain].concat()).doing("write the export")
        };
        let pages = memory.stored_pages() + disk.stored_pages();
        put(&encode(&Head { about, state: state.clone(), windows: [memory.windows, disk.windows], pages }))?;
        for (is_disk, image) in [(false, memory), (true, disk)] {
            let held =
                Vec::from_iter(image.map.leaves().map(|(window, leaf)| (window, !leaf.pages_of(None))));
            for batch in held.chunks(BATCH) {
                let pages = batch.iter().map(|(_, mask)| mask.count()).sum();
                let blocks = parallel::map(batch, pages, |plain: &mut Vec<u8>, &(window, mask)| {
                    plain.clear();
                    for run in mask.runs() {
                        let start = plain.len();
                        plain.resize(start + run.len() * PAGE_SIZE, 0);
                        image.read(window.page(run.start), &mut plain[start..])?;
                    }
                    let zstd = zstd::bulk::compress(plain, 1).doing("compress the export")?;
                    Ok(encode(&Block { is_disk, window, pages: mask.0, zstd }))
                })?;
                blocks.iter().try_for_each(|block| put(block))?;
            }
        }
        put(&[])?;
        out.flush().doing("write the export")
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}

struct Blocks<R> {
    source: R,
    chain: [u8; blake3::KEY_LEN],
}

impl<R: Read> Blocks<R> {
    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        match self.source.read_exact(bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(bad("it is cut short")),
            other => other.doing("read the export"),
        }
    }

    /// `None` at the end, once it is known that nothing follows.
    fn next<T: serde::de::DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut len = [0; 4];
        let mut checksum = [0; blake3::OUT_LEN];
        self.fill(&mut len)?;
        let len = Some(u32::from_le_bytes(len) as usize).filter(|len| *len <= MAX_BLOCK);
        let mut payload = vec![0; len.ok_or_else(|| bad("a block is too large"))?];
        self.fill(&mut payload).and_then(|()| self.fill(&mut checksum))?;
        let is_sound = blake3::keyed_hash(&self.chain, &payload) == checksum;
        ensure!(is_sound, bad("a block does not match its checksum"));
        self.chain = checksum;
        if payload.is_empty() {
            let more = io::copy(&mut (&mut self.source).take(1), &mut io::sink()).doing("read the export")?;
            return if more == 0 { Ok(None) } else { Err(bad("something follows its end")) };
        }
        postcard::from_bytes(&payload).map(Some).map_err(|_| bad("a block makes no sense"))
    }
}

/// An export of which only the head has been read. Nothing in it is trusted.
pub struct Archive<R> {
    blocks: Blocks<R>,
    head: Head,
}

impl<R: Read> Archive<R> {
    /// Reads and checks the head of an export.
    pub fn open(source: R) -> Result<Self> {
        let mut blocks = Blocks { source, chain: [0; _] };
        let mut magic = [0; 8];
        let mut version = [0; 4];
        match blocks.fill(&mut magic) {
            Ok(()) if magic == MAGIC => blocks.fill(&mut version)?,
            Ok(()) | Err(Error::BadExport(_)) => return Err(bad("it does not start like one")),
            Err(error) => return Err(error),
        }
        let found = u32::from_le_bytes(version);
        ensure!(found == VERSION, Error::UnknownVersion { path: "the export".into(), found, known: VERSION });
        let fits = |Head { state, windows: [memory, disk], .. }: &Head| {
            state.len() <= MAX_STATE
                && *disk < Window::LIMIT
                && *memory < Window::LIMIT
                && Window(*memory).offset() <= MAX_MEMORY
        };
        let head = blocks.next()?.filter(fits).ok_or_else(|| bad("its head makes no sense"))?;
        Ok(Self { blocks, head })
    }

    /// The data that was given to [`Checkpoint::export`].
    pub fn about(&self) -> &[u8] {
        &self.head.about
    }

    /// The machine's state, as in [`Checkpoint::state`].
    pub fn state(&self) -> &[u8] {
        &self.head.state
    }

    /// The bytes of memory and of disk that the guest has.
    pub fn sizes(&self) -> [u64; 2] {
        self.head.windows.map(|windows| Window(windows).offset())
    }

    /// What its pages take up before compression. One that holds more is refused.
    pub fn unpacked_bytes(&self) -> u64 {
        self.head.pages.saturating_mul(PAGE_SIZE as u64)
    }

    /// Reads to the end, and checks every checksum.
    pub fn skim(mut self) -> Result<()> {
        while self.blocks.next::<Block>()?.is_some() {}
        Ok(())
    }

    /// A new checkpoint, which is in the store only after [`Store::persist`].
    pub fn unpack(mut self, store: &Store) -> Result<Arc<Checkpoint>> {
        let mut staged =
            [(store.scratch_file()?, PageSet::default()), (store.scratch_file()?, PageSet::default())];
        let mut left = self.head.pages;
        let mut last = None;
        while let Some(Block { is_disk, window, pages, zstd }) = self.blocks.next()? {
            let mask = Mask(pages);
            let is_in_place = last.replace((is_disk, window)) < Some((is_disk, window))
                && window.0 < self.head.windows[usize::from(is_disk)]
                && !mask.is_empty();
            let rest = left.checked_sub(mask.count() as u64).filter(|_| is_in_place);
            left = rest.ok_or_else(|| bad("it has pages that its head does not allow"))?;
            let len = mask.count() * PAGE_SIZE;
            let plain = zstd::bulk::decompress(&zstd, len).ok().filter(|plain| plain.len() == len);
            let plain = plain.ok_or_else(|| bad("a block does not decompress"))?;
            let (file, held) = &mut staged[usize::from(is_disk)];
            let mut rest = plain.as_slice();
            for run in mask.runs() {
                let piece = rest.split_off(..run.len() * PAGE_SIZE).expect("the pieces add up");
                file.write_all_at(piece, window.page(run.start).offset()).doing("unpack the export")?;
            }
            held.add(window, mask);
        }
        ensure!(left == 0, bad("it lacks pages that its head announces"));
        let mut sizes = self.sizes().into_iter();
        let [memory, disk] = staged.map(|(file, held)| {
            let mut image = Image::zeros(sizes.next().expect("there are two"));
            let layer = Layer::from_disk_writes(store.layers(), file, held.clone());
            held.windows().for_each(|(window, mask)| image.map.assign(window, mask, Some(&layer)));
            image
        });
        Ok(store.checkpoint(memory, disk, self.head.state))
    }
}
