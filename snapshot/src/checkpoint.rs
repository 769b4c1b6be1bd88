//! Images and checkpoints, and the file that a checkpoint is stored in.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Doing, Error, Result};
use crate::header::Format;
use crate::map::ExtentMap;
use crate::page::{Mask, WINDOW_PAGES, WINDOW_SIZE, Window};
use crate::{CheckpointId, Layer, LayerId, Store, durable};

const FORMAT: Format = Format { name: "checkpoint", magic: *b"FORKCKPT", version: 1 };

/// Above what the largest guest needs with every page in an extent of its own.
const MAX_UNPACKED: u64 = 1 << 30;

/// The contents of a guest's memory or disk at one instant.
#[derive(Clone, Debug)]
pub struct Image {
    pub(crate) windows: u32,
    pub(crate) map: ExtentMap<Layer>,
    /// The layer of the seal that made this image. What was written last is likely to be needed first.
    pub(crate) newest: Option<LayerId>,
}

impl Image {
    /// `size` bytes of zeros, rounded up to whole windows.
    pub fn zeros(size: u64) -> Self {
        let windows =
            u32::try_from(size.div_ceil(WINDOW_SIZE as u64)).map_or(Window::LIMIT, |n| n.min(Window::LIMIT));
        Self { windows, map: ExtentMap::default(), newest: None }
    }

    pub fn size(&self) -> u64 {
        Window(self.windows).offset()
    }

    /// The pages that layers hold, which is all but the zero pages.
    pub fn stored_pages(&self) -> u64 {
        self.owners().map(|(_, count)| count as u64).sum()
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

/// The table of a checkpoint file is this, as postcard inside zstd.
#[derive(Serialize, Deserialize)]
struct Saved {
    #[serde(with = "serde_bytes")]
    state: Vec<u8>,
    layers: Vec<LayerId>,
    memory: SavedImage,
    disk: SavedImage,
}

#[derive(Serialize, Deserialize)]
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
        let (memory, disk) = (SavedImage::of(memory, &layers), SavedImage::of(disk, &layers));
        let plain = postcard::to_stdvec(&Saved { state: state.clone(), layers, memory, disk })
            .expect("plain data always encodes");
        let table = zstd::bulk::compress(&plain, 1).on_file("compress", path)?;
        durable::put(path, |file| FORMAT.write(file, path, id.0, &table))
    }

    pub(crate) fn read(store: &Store, path: &Path, id: CheckpointId) -> Result<Self> {
        let file = File::open(path).on_file("open", path)?;
        let table = FORMAT.read(&file, path, id.0)?;
        let invalid = || Error::damaged(path, "its table makes no sense");

        let mut plain = Vec::new();
        zstd::Decoder::with_buffer(table.as_slice())
            .and_then(|decoder| decoder.take(MAX_UNPACKED).read_to_end(&mut plain))
            .map_err(|_| invalid())?;
        let Ok((Saved { state, layers, memory, disk }, [])) = postcard::take_from_bytes(&plain) else {
            return Err(invalid());
        };
        let layers: Vec<_> = layers.into_iter().map(|id| Layer::stored(store, id)).collect();
        let memory = memory.restore(&layers).ok_or_else(invalid)?;
        let disk = disk.restore(&layers).ok_or_else(invalid)?;
        Ok(Self { id, memory, disk, state })
    }
}

impl SavedImage {
    fn of(image: &Image, layers: &[LayerId]) -> Self {
        let Image { windows, map, newest } = image;
        let number = |layer: &Layer| 1 + layers.binary_search(&layer.id()).expect("every layer is listed");
        let extents = |window| {
            map.extents(window, Mask::FULL)
                .map(|(slots, owner)| SavedExtent { pages: slots.len(), layer: owner.map_or(0, number) })
                .collect()
        };
        Self {
            windows: *windows,
            newest: *newest,
            leaves: map.leaves().map(|(window, _)| (window, extents(window))).collect(),
        }
    }

    fn restore(self, layers: &[Layer]) -> Option<Image> {
        let Self { windows, newest, leaves } = self;
        let in_order = leaves.is_sorted_by(|a, b| a.0 < b.0);
        if windows > Window::LIMIT || !in_order || leaves.last().is_some_and(|(last, _)| last.0 >= windows) {
            return None;
        }
        let mut map = ExtentMap::default();
        for (window, extents) in leaves {
            let (mut owned, mut start) = (BTreeMap::<usize, Mask>::new(), 0_usize);
            for SavedExtent { pages, layer } in extents {
                let end = start.checked_add(pages).filter(|end| *end <= WINDOW_PAGES)?;
                if let Some(place) = layer.checked_sub(1) {
                    let mask = owned.entry(place).or_default();
                    *mask = *mask | Mask::of(start..end);
                }
                start = end;
            }
            if start != WINDOW_PAGES {
                return None;
            }
            for (place, mask) in owned {
                map.assign(window, mask, Some(layers.get(place)?));
            }
        }
        Some(Image { windows, map, newest })
    }
}
