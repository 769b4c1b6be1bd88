//! An image: which layer holds each page of a guest's memory or disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::hints::Hints;
use crate::map::ExtentMap;
use crate::{
    Layer, LayerId, Mask, PAGE_SIZE, Page, Piece, Result, WINDOW_SIZE, Window, ZEROS, by_window, bytes_of,
};

/// The contents of a guest's memory or disk at one instant. A clone shares all pages.
#[derive(Clone, Debug, Default)]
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
        Self { windows, ..Self::default() }
    }

    /// A copy of this image, with zeros added if it has less than `size` bytes.
    pub fn grown(&self, size: u64) -> Self {
        Self { windows: self.windows.max(Self::zeros(size).windows), ..self.clone() }
    }

    /// The size in bytes that the guest sees.
    pub fn size(&self) -> u64 {
        Window(self.windows).offset()
    }

    /// The size in pages.
    pub(crate) fn pages(&self) -> u32 {
        Window(self.windows).page(0).0
    }

    /// The pages that layers hold, which is all but the zero pages.
    pub fn stored_pages(&self) -> u64 {
        self.owners().map(|(_, count)| count as u64).sum()
    }

    /// Reads adjacent pages without bringing any into RAM.
    pub(crate) fn read(&self, first: Page, bytes: &mut [u8]) -> Result<()> {
        self.read_with(Layer::read, first, bytes)
    }

    /// Reads adjacent pages, with `read` for those that a layer holds.
    pub(crate) fn read_with(
        &self,
        read: impl Fn(&Layer, Page, &mut [u8]) -> Result<()>,
        first: Page,
        mut bytes: &mut [u8],
    ) -> Result<()> {
        for (window, slots) in by_window(first, bytes.len() / PAGE_SIZE) {
            let piece = bytes.split_off_mut(..slots.len() * PAGE_SIZE).expect("the pieces add up");
            for (owner, pages) in self.map.by_owner(window, Mask::of(slots.clone())) {
                for run in pages.runs() {
                    let part = &mut piece[bytes_of(&(run.start - slots.start..run.end - slots.start))];
                    match owner {
                        Some(layer) => read(layer, window.page(run.start), part)?,
                        None => part.fill(0),
                    }
                }
            }
        }
        Ok(())
    }

    /// Hands the contents of `pages` to `take`, in as many calls as they have owners.
    pub(crate) fn with_pages(
        &self,
        window: Window,
        pages: Mask,
        mut take: impl FnMut(&[Piece<'_>]) -> Result<()>,
    ) -> Result<()> {
        if pages.is_empty() {
            return Ok(());
        }
        self.map.by_owner(window, pages).into_iter().try_for_each(|(owner, pages)| match owner {
            Some(layer) => layer.with_pages(window, pages, &mut take),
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
