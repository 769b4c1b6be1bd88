//! A guest's disk: an image, and a file of the pages written since. Nothing of it has to fit in RAM.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};

use crate::error::{Doing, Error, Result};
use crate::id::LayerId;
use crate::image::Image;
use crate::layer::Layer;
use crate::layer_file::LayerFile;
use crate::layer_ram::create_memfd;
use crate::page::{Mask, PAGE_SIZE, Page, PageSet, WINDOW_SIZE, Window, by_window, bytes_of, is_zero};
use crate::store::Store;

/// A guest whose writes the host refuses is held up beyond this.
const MAX_HELD: usize = 16 << 20;

/// A running guest's disk. Offsets and lengths are in bytes, and must be whole pages inside the disk.
pub struct Disk {
    store: Store,
    image: Image,
    /// Made at the first write, so that starting a sandbox creates no file.
    writes: Option<File>,
    written: PageSet,
    /// The pages that were written or discarded since the last flush. Seals make no difference to them.
    unflushed: PageSet,
    /// While the host refuses writes they go to RAM. This is how many bytes have, since it last took one.
    held: Option<usize>,
}

impl Disk {
    /// A disk that starts with the contents of `image`. It creates no file until it is written.
    pub fn new(store: &Store, image: Image) -> Self {
        Self {
            store: store.clone(),
            image,
            writes: None,
            written: PageSet::default(),
            unflushed: PageSet::default(),
            held: None,
        }
    }

    /// Compresses the raw disk file `raw` into the layer file `packed`, for [`Store::adopt`]. The id must
    /// differ whenever the contents do.
    pub fn pack(raw: &Path, packed: &Path, id: LayerId) -> Result<()> {
        let file = File::open(raw).on_file("open", raw)?;
        let len = file.metadata().on_file("read", raw)?.len();
        if !len.is_multiple_of(PAGE_SIZE as u64) {
            return Err(Error::damaged(raw, "its size is not a whole number of 4 KiB blocks"));
        }
        let read =
            |first: Page, bytes: &mut [u8]| file.read_exact_at(bytes, first.offset()).on_file("read", raw);
        let mut pages = PageSet::default();
        let mut buffer = vec![0; WINDOW_SIZE];
        for window in (0..Image::zeros(len).windows).map(Window) {
            buffer.truncate(usize::try_from(len - window.offset()).unwrap_or(usize::MAX));
            read(window.page(0), &mut buffer)?;
            pages.add(window, nonzero(0, &buffer));
        }
        LayerFile::write(packed, id, &pages, true, read)
    }

    /// The first page and the number of pages of a byte range, if it is whole pages inside the disk.
    fn pages(&self, offset: u64, len: u64) -> Result<(Page, usize)> {
        let page = PAGE_SIZE as u64;
        let first = offset / page;
        let count = len / page;
        let pages = self.image.pages();
        let fits = (offset | len).is_multiple_of(page) && first + count <= u64::from(pages);
        match (u32::try_from(first), usize::try_from(count)) {
            (Ok(first), Ok(count)) if fits => Ok((Page(first), count)),
            _ => Err(Error::OutOfRange { first, count, pages }),
        }
    }

    /// Fills `bytes` from `offset`, with the latest writes.
    pub fn read(&self, offset: u64, mut bytes: &mut [u8]) -> Result<()> {
        let (first, count) = self.pages(offset, bytes.len() as u64)?;
        for (window, slots) in by_window(first, count) {
            let piece = bytes.split_off_mut(..slots.len() * PAGE_SIZE).expect("the pieces add up");
            let within =
                |run: &std::ops::Range<usize>| bytes_of(&(run.start - slots.start..run.end - slots.start));
            let wanted = Mask::of(slots.clone());
            let written = self.written.mask(window);
            for run in (wanted & written).runs() {
                let writes = self.writes.as_ref().expect("written pages have a file");
                writes
                    .read_exact_at(&mut piece[within(&run)], window.page(run.start).offset())
                    .doing("read a guest's disk")?;
            }
            for run in (wanted & !written).runs() {
                self.image.read_with(Layer::read_cached, window.page(run.start), &mut piece[within(&run)])?;
            }
        }
        Ok(())
    }

    /// Writes `bytes` at `offset`. If the host refuses them they are kept in RAM, since an I/O error would
    /// cost the guest its data. So ask [`Self::is_backed_up`] first.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (first, count) = self.pages(offset, bytes.len() as u64)?;
        self.unflushed.add_run(first, count);
        if self.held.is_none() {
            let Err(error) = self.write_pages(first, count, bytes) else { return Ok(()) };
            tracing::warn!("{error}; the guest will wait until the host takes writes again");
            self.seal();
        }
        *self.held.get_or_insert(0) += bytes.len();
        self.write_pages(first, count, bytes)
    }

    /// Whether too much is in RAM already, and the host still refuses as much again.
    pub fn is_backed_up(&mut self) -> bool {
        if self.held.is_none_or(|held| held < MAX_HELD) {
            return false;
        }
        self.move_writes_to_disk().is_err()
    }

    /// Frees the RAM that the writes take. That it succeeds shows that the host has room again.
    fn move_writes_to_disk(&mut self) -> Result<()> {
        let file = self.store.scratch_file()?;
        let mut buffer = vec![0; WINDOW_SIZE];
        for run in self.written.runs() {
            let offset = Page(run.start).offset();
            let bytes = &mut buffer[..run.len() * PAGE_SIZE];
            self.read(offset, bytes)?;
            file.write_all_at(bytes, offset).doing("write a guest's disk")?;
        }
        file.write_all_at(&[0], self.image.size()).doing("write a guest's disk")?;
        self.writes = Some(file);
        self.held = None;
        Ok(())
    }

    fn write_pages(&mut self, first: Page, count: usize, mut bytes: &[u8]) -> Result<()> {
        for (window, slots) in by_window(first, count) {
            let piece = bytes.split_off(..slots.len() * PAGE_SIZE).expect("the pieces add up");
            let data = nonzero(slots.start, piece);
            for run in data.runs() {
                let writes = match &mut self.writes {
                    Some(file) => file,
                    none if self.held.is_some() => none.insert(create_memfd(0)?),
                    none => none.insert(self.store.scratch_file()?),
                };
                let contents = &piece[bytes_of(&(run.start - slots.start..run.end - slots.start))];
                writes
                    .write_all_at(contents, window.page(run.start).offset())
                    .doing("write a guest's disk")?;
            }
            self.written.add(window, data);
            self.clear(window, Mask::of(slots) & !data);
        }
        Ok(())
    }

    /// Makes a range read as zeros, and frees the space that its writes took.
    pub fn zero(&mut self, offset: u64, len: u64) -> Result<()> {
        let (first, count) = self.pages(offset, len)?;
        self.unflushed.add_run(first, count);
        by_window(first, count).for_each(|(window, slots)| self.clear(window, Mask::of(slots)));
        Ok(())
    }

    fn clear(&mut self, window: Window, pages: Mask) {
        if let Some(file) = &self.writes {
            for run in (pages & self.written.mask(window)).runs() {
                let offset = window.page(run.start).offset();
                let len = (run.len() * PAGE_SIZE) as u64;
                // Where the file system cannot, the space is freed when the file is stored as a layer.
                let _ = fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len);
            }
        }
        self.written.remove(window, pages);
        self.image.map.assign(window, pages, None);
    }

    /// What has been written since the last seal.
    pub fn written_bytes(&self) -> u64 {
        (self.written.count() * PAGE_SIZE) as u64
    }

    /// Whether nothing was written or discarded since [`Self::mark_flushed`].
    pub fn is_flushed(&self) -> bool {
        self.unflushed.is_empty()
    }

    /// Notes that all that it holds now is durable.
    pub fn mark_flushed(&mut self) {
        self.unflushed = PageSet::default();
    }

    /// The pages that have changed since then: those that hold data, and those that are zeros.
    pub(crate) fn unflushed(&self) -> (PageSet, PageSet) {
        let zeros = |(window, pages): (Window, Mask)| {
            let unowned = self.image.map.leaf(window).map_or(Mask::FULL, |leaf| leaf.pages_of(None));
            (window, pages & unowned & !self.written.mask(window))
        };
        let zeros = self.unflushed.windows().map(zeros).collect();
        (self.unflushed.without(&zeros), zeros)
    }

    /// Turns to an image with the same contents as the last seal's, such as a merged one.
    pub fn adopt(&mut self, image: &Image) {
        self.image = image.clone();
    }

    /// Freezes the writes so far as a layer. No data is copied.
    pub fn seal(&mut self) -> Image {
        let written = std::mem::take(&mut self.written);
        if let Some(file) = self.writes.take().filter(|_| !written.is_empty()) {
            let layer = Layer::from_disk_writes(self.store.layers(), file, written.clone());
            written.windows().for_each(|(window, pages)| self.image.map.assign(window, pages, Some(&layer)));
        }
        self.image.clone()
    }
}

/// Which of the pages in `bytes`, the first of which is at slot `first`, hold something.
fn nonzero(first: usize, bytes: &[u8]) -> Mask {
    let mut mask = Mask::EMPTY;
    for (slot, page) in (first..).zip(bytes.chunks(PAGE_SIZE)) {
        if !is_zero(page) {
            mask.set(slot);
        }
    }
    mask
}
