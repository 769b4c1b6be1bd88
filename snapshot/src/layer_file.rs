//! A layer on disk: a header, an index, and frames that are each checked and read alone.

use std::cell::RefCell;
use std::fs::File;
use std::num::NonZero;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{Advice, fadvise};
use smart_default::SmartDefault;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};
use zstd::bulk::{Compressor, Decompressor};

use crate::frame_cache::FrameCache;
use crate::frame_checksum::FrameChecksum;
use crate::header::{Format, HEADER_LEN, read_at};
use crate::read_ahead_policy::ReadAhead;
use crate::remote::RemoteFile;
use crate::{
    Doing, Error, LayerId, Mask, PAGE_SIZE, Page, PageSet, Result, Window, adjacent, bytes_of, durable,
    parallel,
};

const FORMAT: Format = Format { name: "layer", magic: *b"FORKLAYR", versions: 1..=2 };

/// A scattered fault pays for a whole frame, and smaller frames compress worse.
pub(crate) const FRAME_PAGES: usize = 8;
const FRAME_SIZE: usize = FRAME_PAGES * PAGE_SIZE;
const FRAMES_PER_WRITE: usize = 32;
const ZSTD_LEVEL: i32 = 1;
/// The kernel cuts advice to read ahead short at the device's limit, which by default is at least this.
const ADVICE_LEN: usize = 128 << 10;

/// The pages that the layer holds in one window.
///
/// The index starts with 1 if compression has been tried and else 0, and a count of windows. Then come that
/// many of these, and a [`FrameEntry`] for every eight pages, both in ascending order.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct WindowEntry {
    window: U32,
    pages: [U64; 8],
}

/// Where a frame is. It holds a checksum, then the pages: as they are if it is long enough, else as zstd.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct FrameEntry {
    offset: U64,
    len: U32,
}

enum Source {
    Local(File),
    Remote(RemoteFile),
}

pub(crate) struct LayerFile {
    id: LayerId,
    path: PathBuf,
    source: Source,
    checksum: FrameChecksum,
    pub len: u64,
    pub head_len: u64,
    /// Each window, with the number of pages that come before it.
    windows: Vec<(Window, Mask, usize)>,
    page_count: usize,
    frames: Vec<FrameEntry>,
    pub ahead: ReadAhead,
}

impl LayerFile {
    pub fn open(path: &Path, id: LayerId) -> Result<Self> {
        let file = File::open(path).on_file("open", path)?;
        let head = FORMAT.read(&file, path, id.0)?;
        let len = file.metadata().on_file("read", path)?.len();
        Self::new(Source::Local(file), path, id, FORMAT.decode(&head, path, id.0)?, len)
    }

    pub fn open_remote(file: RemoteFile, id: LayerId) -> Result<Self> {
        let url = file.url();
        let object = file.object;
        let (version, index) = file.read(0..object.head.min(object.len), |head| {
            FORMAT.decode(head, &url, id.0).map(|(version, index)| (version, index.to_vec()))
        })?;
        Self::new(Source::Remote(file), &url, id, (version, &index), object.len)
    }

    fn new(source: Source, path: &Path, id: LayerId, table: (u32, &[u8]), len: u64) -> Result<Self> {
        let (version, index) = table;
        let checksum = if version == 1 { FrameChecksum::Blake3 } else { FrameChecksum::Xxh3 };
        let invalid = || Error::damaged(path, "its index makes no sense");

        let ([_compressed, count], rest) = <[U32; 2]>::read_from_prefix(index).map_err(|_| invalid())?;
        let (entries, rest) =
            <[WindowEntry]>::ref_from_prefix_with_elems(rest, count.get() as usize).map_err(|_| invalid())?;
        let frames = <[FrameEntry]>::ref_from_bytes(rest).map_err(|_| invalid())?.to_vec();
        let mut windows = Vec::with_capacity(entries.len());
        let mut page_count = 0;
        for entry in entries {
            let mask = Mask(entry.pages.map(U64::get));
            windows.push((Window(entry.window.get()), mask, page_count));
            page_count += mask.count();
        }
        let sound = windows.is_sorted_by(|a, b| a.0 < b.0)
            && windows.iter().all(|(window, mask, _)| window.0 < Window::LIMIT && !mask.is_empty())
            && frames.len() == page_count.div_ceil(FRAME_PAGES)
            && frames.iter().all(|frame| {
                (checksum.size()..=checksum.size() + FRAME_SIZE).contains(&(frame.len.get() as usize))
            });
        ensure!(sound, invalid());
        let end = |frame: &FrameEntry| frame.offset.get().saturating_add(frame.len.get().into());
        ensure!(frames.iter().all(|frame| end(frame) <= len), Error::cut_short(path));
        let head_len = (HEADER_LEN + index.len()) as u64;
        let ahead = ReadAhead::default();
        let path = path.to_owned();
        Ok(Self { id, path, source, checksum, len, head_len, windows, page_count, frames, ahead })
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.source, Source::Remote(_))
    }

    /// Whether the file was written without compression. This checks nothing: it only saves opening it.
    pub fn awaits_compression(path: &Path) -> bool {
        let mut compressed = [0; 4];
        File::open(path).and_then(|file| file.read_exact_at(&mut compressed, HEADER_LEN as u64)).is_ok()
            && compressed == [0; 4]
    }

    pub fn pages(&self) -> PageSet {
        self.windows.iter().map(|&(window, mask, _)| (window, mask)).collect()
    }

    /// For a caller that is about to read every frame.
    pub fn read_ahead(&self) -> Result<()> {
        match &self.source {
            Source::Local(file) => _ = fadvise(file, 0, None, Advice::WillNeed),
            Source::Remote(file) => file.download()?,
        }
        Ok(())
    }

    /// Returns once `range` is quick to read: in the kernel's page cache, or copied from the bucket.
    pub fn cache_range(&self, range: Range<u64>) -> Result<()> {
        match &self.source {
            Source::Local(file) => {
                for start in range.clone().step_by(ADVICE_LEN) {
                    let _ = fadvise(file, start, NonZero::new(ADVICE_LEN as u64), Advice::WillNeed);
                }
                // Advice does not wait, and a guest's own reads would queue behind any amount of it.
                read_at(file, &self.path, &mut [0], range.end - 1)
            }
            Source::Remote(file) => file.copy_to_cache(range),
        }
    }

    /// Where in the file the frame that holds `page` starts.
    pub fn offset_of(&self, page: Page) -> Result<u64> {
        let (frame, _) = self.locate(page)?;
        Ok(self.frames[frame].offset.get())
    }

    pub fn frame_count(&self) -> usize {
        self.frames.len()
    }

    /// The frame that holds `page`, and the page's position in it.
    pub fn locate(&self, page: Page) -> Result<(usize, usize)> {
        let place = self.windows.binary_search_by_key(&page.window(), |entry| entry.0).ok();
        let found = place.map(|place| self.windows[place]).filter(|(_, mask, _)| mask.has(page.slot()));
        let lacking = || Error::damaged(&self.path, format!("it lacks page {}", page.0));
        let (_, mask, before) = found.ok_or_else(lacking)?;
        let rank = before + (mask & Mask::of(0..page.slot())).count();
        Ok((rank / FRAME_PAGES, rank % FRAME_PAGES))
    }

    /// The pages that `frame` holds.
    pub fn frame_pages(&self, frame: usize) -> Vec<Page> {
        let rank = frame * FRAME_PAGES;
        let place = self.windows.partition_point(|(_, _, before)| *before <= rank) - 1;
        let windows = self.windows[place..].iter();
        let pages = windows.flat_map(|&(window, mask, _)| mask.slots().map(move |slot| window.page(slot)));
        pages.skip(rank - self.windows[place].2).take(FRAME_PAGES).collect()
    }

    /// Hands the verified contents of `frame` to `take`.
    pub fn read_frame<R>(&self, frame: usize, take: impl FnOnce(&[u8]) -> R) -> Result<R> {
        thread_local! {
            static SCRATCH: RefCell<(Vec<u8>, Vec<u8>, Decompressor<'static>)> = RefCell::default();
        }
        SCRATCH.with_borrow_mut(|(stored, plain, zstd)| {
            let entry = self.frames[frame];
            let check = |stored: &[u8]| {
                let damaged =
                    || Error::damaged(&self.path, format!("frame {frame} does not match its checksum"));
                ensure!(self.checksum.holds(self.id, frame, stored), damaged());
                Ok(())
            };
            let start = entry.offset.get();
            stored.resize(entry.len.get() as usize, 0);
            match &self.source {
                Source::Local(file) => {
                    read_at(file, &self.path, stored, start)?;
                    check(stored)?;
                }
                Source::Remote(file) => file.read(start..start + stored.len() as u64, |bytes| {
                    check(bytes)?;
                    stored.copy_from_slice(bytes);
                    Ok(())
                })?,
            }
            let payload = &stored[self.checksum.size()..];
            let len = (self.page_count - frame * FRAME_PAGES).min(FRAME_PAGES) * PAGE_SIZE;
            if payload.len() == len {
                return Ok(take(payload));
            }
            plain.resize(len, 0);
            match zstd.decompress_to_buffer(payload, plain.as_mut_slice()) {
                Ok(unpacked) if unpacked == len => Ok(take(plain)),
                _ => Err(Error::damaged(&self.path, format!("frame {frame} does not decompress"))),
            }
        })
    }

    /// Reads adjacent pages, all of which the layer must hold. Compressed frames go through `cache`.
    pub fn read(&self, first: Page, bytes: &mut [u8], cache: Option<&FrameCache>) -> Result<()> {
        let mut page = first;
        let mut rest = bytes;
        while !rest.is_empty() {
            let (frame, position) = self.locate(page)?;
            let held = self.frame_pages(frame);
            let (_, run) = adjacent(&held[position..]).next().expect("the frame holds the page");
            let count = run.len().min(rest.len() / PAGE_SIZE);
            let (now, later) = rest.split_at_mut(count * PAGE_SIZE);
            let part = bytes_of(&(position..position + count));
            // The kernel's page cache does as much for a frame that is stored as it is.
            let payload_len = self.frames[frame].len.get() as usize - self.checksum.size();
            let cache = cache.filter(|_| payload_len < held.len() * PAGE_SIZE);
            match cache.and_then(|cache| cache.get((self.id, frame))) {
                Some(plain) => now.copy_from_slice(&plain[part]),
                None => self.read_frame(frame, |plain| {
                    now.copy_from_slice(&plain[part]);
                    cache.inspect(|cache| cache.keep((self.id, frame), plain));
                })?,
            }
            page = Page(held[position + count - 1].0 + 1);
            rest = later;
        }
        Ok(())
    }

    /// Writes `pages`, whose contents `read` supplies, as the layer `id`.
    pub fn write(
        path: &Path,
        id: LayerId,
        pages: &PageSet,
        compress: bool,
        read: impl Fn(Page, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let entries: Vec<_> = pages
            .windows()
            .map(|(window, mask)| WindowEntry { window: window.0.into(), pages: mask.0.map(U64::new) })
            .collect();
        let count = U32::new(entries.len().try_into().expect("windows are numbered in 32 bits"));
        let mut index = [U32::new(compress.into()).as_bytes(), count.as_bytes(), entries.as_bytes()].concat();

        let pages: Vec<_> = pages.pages().collect();
        let batches: Vec<_> = pages.chunks(FRAMES_PER_WRITE * FRAME_PAGES).enumerate().collect();
        let index_len = index.len() + pages.len().div_ceil(FRAME_PAGES) * size_of::<FrameEntry>();
        let end = AtomicU64::new((HEADER_LEN + index_len) as u64);

        durable::put(path, |file| {
            let frames = parallel::map(&batches, pages.len(), |packer: &mut Packer, &(batch, pages)| {
                packer.plain.resize(pages.len() * PAGE_SIZE, 0);
                adjacent(pages)
                    .try_for_each(|(first, run)| read(first, &mut packer.plain[bytes_of(&run)]))?;
                let mut frames = packer.pack(id, batch * FRAMES_PER_WRITE, compress);
                let offset = end.fetch_add(packer.stored.len() as u64, Ordering::Relaxed);
                frames.iter_mut().for_each(|frame| frame.offset += offset);
                file.write_all_at(&packer.stored, offset).on_file("write", path)?;
                // Has the disk start on this part now, so that the sync at the end finds little left.
                let _ = fadvise(file, offset, NonZero::new(packer.stored.len() as u64), Advice::DontNeed);
                Ok(frames)
            })?;
            frames.iter().for_each(|batch| index.extend(batch.as_bytes()));
            FORMAT.write(file, path, id.0, &index)
        })
    }
}

/// One thread's buffers for turning pages into frames.
#[derive(SmartDefault)]
struct Packer {
    plain: Vec<u8>,
    stored: Vec<u8>,
    #[default(vec![0; FRAME_SIZE])]
    packed: Vec<u8>,
    #[default(Compressor::new(ZSTD_LEVEL).expect("the level is valid"))]
    zstd: Compressor<'static>,
}

impl Packer {
    /// Packs `plain` into `stored`, and says where in it each frame is.
    fn pack(&mut self, id: LayerId, first_frame: usize, compress: bool) -> Vec<FrameEntry> {
        self.stored.clear();
        let mut frames = Vec::new();
        for (frame, plain) in (first_frame..).zip(self.plain.chunks(FRAME_SIZE)) {
            // Compression fails when it would save nothing, and the pages are then kept as they are.
            let packed =
                compress.then(|| self.zstd.compress_to_buffer(plain, &mut self.packed[..plain.len() - 1]));
            let payload = packed.and_then(Result::ok).map_or(plain, |len| &self.packed[..len]);
            let checksum = FrameChecksum::of(id, frame, payload);
            let len = u32::try_from(checksum.len() + payload.len()).expect("a frame is small");
            frames.push(FrameEntry { offset: U64::new(self.stored.len() as u64), len: len.into() });
            self.stored.extend(checksum);
            self.stored.extend(payload);
        }
        frames
    }
}
