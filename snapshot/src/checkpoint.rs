//! Images and checkpoints, and the file that a checkpoint is stored in.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Doing, Error, Result};
use crate::header::Format;
use crate::hints::Hints;
use crate::map::ExtentMap;
use crate::page::{
    Mask, PAGE_SIZE, Page, Piece, WINDOW_PAGES, WINDOW_SIZE, Window, ZEROS, by_window, bytes_of,
};
use crate::{CheckpointId, Layer, LayerId, Store, durable};

const FORMAT: Format = Format { name: "checkpoint", magic: *b"FORKCKPT", version: 1 };

/// Above what the largest guest needs with every page of its memory in an extent of its own.
const MAX_UNPACKED: u64 = 256 << 20;
/// zstd sets aside the history that a frame asks for. Level 1 asks for 512 KiB.
const MAX_HISTORY_LOG: u32 = 21;
pub(crate) const MAX_STATE: usize = 16 << 20;
/// Starting a guest costs something for every window of its memory, even one of zeros.
pub(crate) const MAX_MEMORY: u64 = 64 << 30;

/// The RAM that a loaded checkpoint may take up. A limit in proportion to the file would not do, since an
/// honest map compresses a thousandfold. This holds a full 1 TiB disk with 32 layers in every window.
const MAX_FOOTPRINT: usize = 1 << 30;
/// A leaf's tags, its other fields, and its place in the map.
const LEAF_FOOTPRINT: usize = 2 * WINDOW_PAGES + 80;
/// A layer that has not been opened, and its place in the store.
const LAYER_FOOTPRINT: usize = size_of::<crate::layer::Inner>() + 160;

/// A leaf's list of owners, which grows by doubling.
fn owners_footprint(count: usize) -> usize {
    count.next_power_of_two().max(4) * size_of::<Option<(Layer, usize)>>()
}

/// The contents of a guest's memory or disk at one instant.
#[derive(Clone, Debug)]
pub struct Image {
    pub(crate) windows: u32,
    pub(crate) map: ExtentMap<Layer>,
    /// The layer of the seal that made this image. What was written last is likely to be needed first.
    pub(crate) newest: Option<LayerId>,
    /// What guests that start from it are likely to do. It is not stored.
    pub(crate) hints: Arc<Hints>,
}

impl Image {
    /// `size` bytes of zeros, rounded up to whole windows.
    pub fn zeros(size: u64) -> Self {
        let windows =
            u32::try_from(size.div_ceil(WINDOW_SIZE as u64)).map_or(Window::LIMIT, |n| n.min(Window::LIMIT));
        Self { windows, map: ExtentMap::default(), newest: None, hints: Arc::default() }
    }

    /// The same, with zeros added if it has less than `size` bytes.
    pub fn grown(&self, size: u64) -> Self {
        Self { windows: self.windows.max(Self::zeros(size).windows), ..self.clone() }
    }

    pub fn size(&self) -> u64 {
        Window(self.windows).offset()
    }

    /// The pages that layers hold, which is all but the zero pages.
    pub fn stored_pages(&self) -> u64 {
        self.owners().map(|(_, count)| count as u64).sum()
    }

    /// Reads adjacent pages without bringing any into RAM.
    pub(crate) fn read(&self, first: Page, mut bytes: &mut [u8]) -> Result<()> {
        for (window, slots) in by_window(first, bytes.len() / PAGE_SIZE) {
            let piece = bytes.split_off_mut(..slots.len() * PAGE_SIZE).expect("the pieces add up");
            for (owner, pages) in self.map.by_owner(window, Mask::of(slots.clone())) {
                for run in pages.runs() {
                    let part = &mut piece[bytes_of(&(run.start - slots.start..run.end - slots.start))];
                    match owner {
                        Some(layer) => layer.read(window.page(run.start), part)?,
                        None => part.fill(0),
                    }
                }
            }
        }
        Ok(())
    }

    /// Hands the contents of `pages` to `take`, in as many calls as they have owners.
    pub(crate) fn lend(
        &self,
        window: Window,
        pages: Mask,
        mut take: impl FnMut(&[Piece<'_>]) -> Result<()>,
    ) -> Result<()> {
        if pages.is_empty() {
            return Ok(());
        }
        self.map.by_owner(window, pages).into_iter().try_for_each(|(owner, pages)| match owner {
            Some(layer) => layer.lend(window, pages, &mut take),
            None => take(&Vec::from_iter(pages.slots().map(|slot| (slot, &ZEROS[..])))),
        })
    }

    /// Whether each page comes from the same layer as in `other`.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.map.differences(&other.map).next().is_none()
    }

    /// The layer of the seal that made this image of memory.
    pub fn newest_layer(&self) -> Option<LayerId> {
        self.newest
    }

    /// How many seals lie between `earlier` and this image, if it descends from that through a few.
    pub fn seals_since(&self, earlier: &Self) -> Option<usize> {
        self.hints.seals_since(&earlier.hints)
    }

    fn footprint(&self) -> usize {
        self.map.leaves().map(|(_, leaf)| LEAF_FOOTPRINT + owners_footprint(leaf.owners().count())).sum()
    }

    pub(crate) fn owners(&self) -> impl Iterator<Item = (&Layer, usize)> {
        self.map.leaves().flat_map(|(_, leaf)| leaf.owners())
    }
}

pub(crate) fn distinct<'a>(owners: impl Iterator<Item = (&'a Layer, usize)>) -> Vec<&'a Layer> {
    let mut layers = BTreeMap::new();
    for (layer, _) in owners {
        layers.entry(layer.id()).or_insert(layer);
    }
    layers.into_values().collect()
}

/// A whole machine at one instant. Its contents never change.
#[derive(Debug)]
pub struct Checkpoint {
    pub(crate) id: CheckpointId,
    pub memory: Image,
    pub disk: Image,
    /// Everything else about the machine, in its owner's own versioned format.
    pub state: Vec<u8>,
}

/// The table of a checkpoint file is this, as postcard inside zstd. [`Loader`] reads it back.
#[derive(Serialize)]
struct Saved {
    #[serde(with = "serde_bytes")]
    state: Vec<u8>,
    layers: Vec<LayerId>,
    memory: SavedImage,
    disk: SavedImage,
}

#[derive(Serialize)]
struct SavedImage {
    windows: u32,
    newest: Option<LayerId>,
    /// Each window that is not all zeros, in ascending order.
    leaves: Vec<(Window, Vec<SavedExtent>)>,
}

#[derive(Serialize, Deserialize)]
struct SavedExtent {
    pages: usize,
    /// 0 for zeros, else one more than a place in [`Saved::layers`].
    layer: usize,
}

impl Checkpoint {
    pub fn id(&self) -> CheckpointId {
        self.id
    }

    /// Every layer that either image names, in the order of their ids.
    pub fn layers(&self) -> Vec<&Layer> {
        distinct(self.memory.owners().chain(self.disk.owners()))
    }

    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        let Self { id, memory, disk, state } = self;
        let layers: Vec<_> = self.layers().into_iter().map(Layer::id).collect();
        // What could not be loaded again must not pass for stored.
        let footprint = layers.len() * LAYER_FOOTPRINT + memory.footprint() + disk.footprint();
        if footprint > MAX_FOOTPRINT || state.len() > MAX_STATE || memory.size() > MAX_MEMORY {
            return Err(std::io::Error::other("the machine is too large to load again"))
                .on_file("write", path);
        }
        let (memory, disk) = (SavedImage::of(memory, &layers), SavedImage::of(disk, &layers));
        let plain = postcard::to_stdvec(&Saved { state: state.clone(), layers, memory, disk })
            .expect("plain data always encodes");
        if plain.len() as u64 > MAX_UNPACKED {
            return Err(std::io::Error::other("the disk is in too many pieces")).on_file("write", path);
        }
        let table = zstd::bulk::compress(&plain, 1).on_file("compress", path)?;
        durable::put(path, |file| FORMAT.write(file, path, id.0, &table))
    }

    pub(crate) fn read(store: &Store, path: &Path, id: CheckpointId) -> Result<Self> {
        let file = File::open(path).on_file("open", path)?;
        Self::decode(store, &FORMAT.read(&file, path, id.0)?, path, id)
    }

    pub(crate) fn decode(store: &Store, file: &[u8], path: &Path, id: CheckpointId) -> Result<Self> {
        let table = FORMAT.decode(file, path, id.0)?;
        let invalid = || Error::damaged(path, "its table makes no sense, or is too large to load");

        let mut decoder = zstd::Decoder::with_buffer(table).on_file("unpack", path)?;
        decoder.window_log_max(MAX_HISTORY_LOG).on_file("unpack", path)?;
        let plain = BufReader::new(decoder.take(MAX_UNPACKED + 1));
        Loader { plain, room: MAX_FOOTPRINT }.checkpoint(store, id).ok_or_else(invalid)
    }
}

impl SavedImage {
    fn of(image: &Image, layers: &[LayerId]) -> Self {
        let Image { windows, map, newest, hints: _ } = image;
        let number = |layer: &Layer| 1 + layers.binary_search(&layer.id()).expect("every layer is listed");
        let extents = |window| {
            map.extents(window)
                .map(|(slots, owner)| SavedExtent { pages: slots.len(), layer: owner.map_or(0, number) })
                .collect()
        };
        Self {
            windows: *windows,
            newest: *newest,
            leaves: map.leaves().map(|(window, _)| (window, extents(window))).collect(),
        }
    }
}

/// Reads a [`Saved`] a value at a time, and refuses it at the first thing that no writer produces. Decoding
/// it whole would let a few kilobytes of zstd fill gigabytes before anything was checked.
struct Loader<R> {
    plain: R,
    /// What is left of [`MAX_FOOTPRINT`].
    room: usize,
}

impl<R: Read> Loader<R> {
    fn next<T: DeserializeOwned>(&mut self) -> Option<T> {
        postcard::from_io((&mut self.plain, &mut [])).ok().map(|(value, _)| value)
    }

    fn spend(&mut self, bytes: usize) -> Option<()> {
        self.room = self.room.checked_sub(bytes)?;
        Some(())
    }

    /// The length of a list, once there is known to be room for all of it.
    fn count(&mut self, footprint_of_each: usize) -> Option<usize> {
        let count: usize = self.next()?;
        self.spend(count.checked_mul(footprint_of_each)?).map(|()| count)
    }

    fn checkpoint(mut self, store: &Store, id: CheckpointId) -> Option<Checkpoint> {
        let mut state = vec![0; self.next().filter(|len| *len <= MAX_STATE)?];
        self.plain.read_exact(&mut state).ok()?;
        let mut layers = Vec::<Layer>::new();
        for _ in 0..self.count(LAYER_FOOTPRINT)? {
            let id = self.next().filter(|id| layers.last().is_none_or(|last| last.id() < *id))?;
            layers.push(Layer::stored(store, id));
        }
        let memory = self.image(&layers, MAX_MEMORY)?;
        let disk = self.image(&layers, Window(Window::LIMIT).offset())?;
        matches!(self.plain.read(&mut [0]), Ok(0)).then_some(Checkpoint { id, memory, disk, state })
    }

    fn image(&mut self, layers: &[Layer], max_size: u64) -> Option<Image> {
        let windows = self.next().filter(|count| u64::from(*count) * WINDOW_SIZE as u64 <= max_size)?;
        let newest = self.next()?;
        let (mut map, mut lowest) = (ExtentMap::default(), 0);
        for _ in 0..self.count(LEAF_FOOTPRINT)? {
            let window = Window(self.next().filter(|window| (lowest..windows).contains(window))?);
            lowest = window.0 + 1;
            let owned = self.leaf()?;
            self.spend(owners_footprint(owned.len()))?;
            for (place, mask) in owned {
                map.assign(window, mask, Some(layers.get(place)?));
            }
        }
        Some(Image { windows, map, newest, hints: Arc::default() })
    }

    /// The pages of one window, by their owner's place in [`Saved::layers`].
    fn leaf(&mut self) -> Option<BTreeMap<usize, Mask>> {
        let (mut owned, mut start) = (BTreeMap::<usize, Mask>::new(), 0_usize);
        for _ in 0..self.next::<usize>()? {
            let SavedExtent { pages, layer } = self.next()?;
            let end = start.checked_add(pages).filter(|end| pages > 0 && *end <= WINDOW_PAGES)?;
            if let Some(place) = layer.checked_sub(1) {
                let mask = owned.entry(place).or_default();
                *mask = *mask | Mask::of(start..end);
            }
            start = end;
        }
        (start == WINDOW_PAGES && !owned.is_empty()).then_some(owned)
    }
}
