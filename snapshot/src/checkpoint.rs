//! A checkpoint, and the file that it is stored in.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::header::Format;
use crate::image::{Image, distinct};
use crate::layer::{Layer, LayerTable};
use crate::map::ExtentMap;
use crate::{CheckpointId, Doing, Error, LayerId, Mask, Result, WINDOW_PAGES, WINDOW_SIZE, Window, durable};

const FORMAT: Format = Format { name: "checkpoint", magic: *b"FORKCKPT", versions: 1..=1 };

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

/// The RAM that an image takes up when it is loaded.
fn footprint(image: &Image) -> usize {
    image.map.leaves().map(|(_, leaf)| LEAF_FOOTPRINT + owners_footprint(leaf.owners().count())).sum()
}

/// A whole machine at one instant. Its contents never change.
#[derive(Debug)]
pub struct Checkpoint {
    pub(crate) id: CheckpointId,
    /// The guest's RAM.
    pub memory: Image,
    /// The guest's disk.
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
    /// The name under which [`Store::load`](crate::Store::load) finds it once it is stored.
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
        let footprint = layers.len() * LAYER_FOOTPRINT + footprint(memory) + footprint(disk);
        if footprint > MAX_FOOTPRINT || state.len() > MAX_STATE || memory.size() > MAX_MEMORY {
            return Err(std::io::Error::other("the machine is too large to load again"))
                .on_file("write", path);
        }
        let memory = SavedImage::of(memory, &layers);
        let disk = SavedImage::of(disk, &layers);
        let plain = postcard::to_stdvec(&Saved { state: state.clone(), layers, memory, disk })
            .expect("plain data always encodes");
        if plain.len() as u64 > MAX_UNPACKED {
            return Err(std::io::Error::other("the disk is in too many pieces")).on_file("write", path);
        }
        let table = zstd::bulk::compress(&plain, 1).on_file("compress", path)?;
        durable::put(path, |file| FORMAT.write(file, path, id.0, &table))
    }

    pub(crate) fn read(table: &Arc<LayerTable>, path: &Path, id: CheckpointId) -> Result<Self> {
        let file = File::open(path).on_file("open", path)?;
        Self::decode(table, &FORMAT.read(&file, path, id.0)?, path, id)
    }

    pub(crate) fn decode(
        table: &Arc<LayerTable>,
        file: &[u8],
        path: &Path,
        id: CheckpointId,
    ) -> Result<Self> {
        let (_, packed) = FORMAT.decode(file, path, id.0)?;
        let invalid = || Error::damaged(path, "its table makes no sense, or is too large to load");

        let mut decoder = zstd::Decoder::with_buffer(packed).on_file("unpack", path)?;
        decoder.window_log_max(MAX_HISTORY_LOG).on_file("unpack", path)?;
        let plain = BufReader::new(decoder.take(MAX_UNPACKED + 1));
        Loader { plain, budget: MAX_FOOTPRINT }.checkpoint(table, id).ok_or_else(invalid)
    }
}

impl SavedImage {
    fn of(image: &Image, layers: &[LayerId]) -> Self {
        let Image { windows, map, newest, hints: _ } = image;
        let number = |layer: &Layer| 1 + layers.binary_search(&layer.id()).expect("every layer is listed");
        let extent = |(slots, owner): (Range<usize>, Option<&Layer>)| SavedExtent {
            pages: slots.len(),
            layer: owner.map_or(0, number),
        };
        let leaves = map.leaves().map(|(window, _)| (window, map.extents(window).map(extent).collect()));
        Self { windows: *windows, newest: *newest, leaves: leaves.collect() }
    }
}

/// Reads a [`Saved`] a value at a time, and refuses it at the first thing that no writer produces. Decoding
/// it whole would let a few kilobytes of zstd fill gigabytes before anything was checked.
struct Loader<R> {
    plain: R,
    /// What is left of [`MAX_FOOTPRINT`].
    budget: usize,
}

impl<R: Read> Loader<R> {
    fn next<T: DeserializeOwned>(&mut self) -> Option<T> {
        postcard::from_io((&mut self.plain, &mut [])).ok().map(|(value, _)| value)
    }

    fn spend(&mut self, bytes: usize) -> Option<()> {
        self.budget = self.budget.checked_sub(bytes)?;
        Some(())
    }

    /// The length of a list, once there is known to be room for all of it.
    fn count(&mut self, footprint_of_each: usize) -> Option<usize> {
        let count: usize = self.next()?;
        self.spend(count.checked_mul(footprint_of_each)?)?;
        Some(count)
    }

    fn checkpoint(mut self, table: &Arc<LayerTable>, id: CheckpointId) -> Option<Checkpoint> {
        let mut state = vec![0; self.next().filter(|len| *len <= MAX_STATE)?];
        self.plain.read_exact(&mut state).ok()?;
        let mut layers = Vec::<Layer>::new();
        for _ in 0..self.count(LAYER_FOOTPRINT)? {
            let id = self.next().filter(|id| layers.last().is_none_or(|last| last.id() < *id))?;
            layers.push(Layer::stored(table, id));
        }
        let memory = self.image(&layers, MAX_MEMORY)?;
        let disk = self.image(&layers, Window(Window::LIMIT).offset())?;
        matches!(self.plain.read(&mut [0]), Ok(0)).then_some(Checkpoint { id, memory, disk, state })
    }

    fn image(&mut self, layers: &[Layer], max_size: u64) -> Option<Image> {
        let windows = self.next().filter(|count| u64::from(*count) * WINDOW_SIZE as u64 <= max_size)?;
        let newest = self.next()?;
        let mut map = ExtentMap::default();
        let mut lowest = 0;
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
        let mut owned = BTreeMap::<usize, Mask>::new();
        let mut start = 0_usize;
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
