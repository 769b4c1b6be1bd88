//! Decides how each window of an image is mapped into a worker.
//!
//! A mapping per extent would cost a system call and a VMA for every scattered page a guest ever wrote.
//! Instead each window maps one layer, its *backing layer*: the one that holds most of its pages. So a start
//! costs at most one mapping per window, however long the image's history.
//!
//! The window's other pages are copied in before the start if the guest is expected to use the window.
//! Otherwise the pager supplies them. If many workers have the same image, those pages get small mappings of
//! their own, *patches*, so that the workers share them.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use userfaultfd::RegisterMode;

use crate::map::Leaf;
use crate::{Image, Layer, Mask, PageSet, Window};

/// Sharing fewer pages than this is not worth a mapping of its own.
const WORTH_MAPPING: usize = 16;
/// Nor is this many more worth moving a layer from the heap to a memfd.
const WORTH_MOVING: usize = 48;
/// The most pages that one plan copies for the sake of doing without the pager: 32 MiB.
const MAX_COPIED: usize = 8192;
/// Nor does it copy more than this many for each page that the guest is expected to use: in all, and in one window.
const COPIED_IN_ALL: usize = 4;
const COPIED_IN_A_WINDOW: usize = 32;

/// The most patches in one plan. Each splits a mapping, and by default a process may have 65,530.
const MAX_PATCHES: usize = 2048;

/// Who supplies a window's absent pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Paging {
    /// The kernel, with no userfaultfd.
    #[default]
    Unregistered,
    /// The kernel. The window is registered only so that its pages can be marked.
    Kernel,
    /// The kernel where the backing layer has a page, and the pager in its holes. Left to itself, the kernel
    /// would give the layer a page for each hole that a guest touches. Another worker can still make it do
    /// so. So only pages of zeros are ever left to a layer's holes.
    Holes,
    /// The pager.
    All,
}

impl Paging {
    /// The faults that go to the pager.
    pub(super) fn faults(self) -> RegisterMode {
        match self {
            Self::Unregistered | Self::Kernel => RegisterMode::empty(),
            Self::Holes => RegisterMode::MISSING,
            Self::All => RegisterMode::MISSING | RegisterMode::MINOR,
        }
    }
}

/// How the worker has one window mapped.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Mapped {
    /// `None` for anonymous zeros.
    pub backing: Option<Layer>,
    pub paging: Paging,
    /// Pages that only the pager can supply, and that it has not.
    pub pending: Mask,
    /// Layers that are mapped over the backing layer, and where.
    pub patches: Vec<(Layer, Mask)>,
}

impl Mapped {
    pub fn patched(&self) -> Mask {
        self.patches.iter().fold(Mask::EMPTY, |all, (_, pages)| all | *pages)
    }
}

/// One new mapping, which loses the private pages of the one that it replaces.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MapOp {
    pub(super) windows: Range<u32>,
    /// A place in [`Plan::layers`], or `None` for zeros.
    pub(super) layer: Option<usize>,
    pub(super) paging: Paging,
    /// Runs of pages to map over it, each with its layer's place.
    pub(super) patches: Vec<(Range<u32>, usize)>,
}

/// What a worker has to map.
#[derive(Debug, Default)]
pub struct Plan {
    /// The new mappings, for [`GuestRam::apply`](crate::GuestRam::apply).
    pub ops: Vec<MapOp>,
    /// The layers whose memfds the mappings need, in the order in which they refer to them.
    pub layers: Vec<Layer>,
}

/// Gathers new mappings window by window, in ascending order, and joins neighbours.
pub(super) struct Planner<'a> {
    pub plan: Plan,
    /// The pages that must be copied in before the guest runs.
    pub copies: PageSet,
    /// The pages that the guest is expected to use.
    expected: &'a PageSet,
    /// Whether a layer in the heap may be given its memfd.
    may_move: bool,
    /// Present if patches are wanted: the pages that would become private anyway.
    written: Option<&'a PageSet>,
    /// How many more pages it may copy.
    pub budget: usize,
    patches: usize,
}

impl<'a> Planner<'a> {
    pub fn new(expected: &'a PageSet, may_move: bool) -> Self {
        Self {
            plan: Plan::default(),
            copies: PageSet::default(),
            expected,
            may_move,
            written: None,
            budget: MAX_COPIED.min(COPIED_IN_ALL * expected.count()),
            patches: 0,
        }
    }

    /// Has pages shared rather than copied, unless they are among `written`.
    pub fn use_patches(&mut self, written: &'a PageSet) {
        self.written = Some(written);
    }

    /// The runs of `wrong` pages that are worth a patch, by layer.
    pub fn patches(&self, image: &Image, window: Window, wrong: Mask) -> Vec<(Layer, Mask)> {
        let Some(written) = self.written.filter(|_| self.patches < MAX_PATCHES) else { return Vec::new() };
        let worthwhile = |(owner, pages): (Option<&Layer>, Mask)| {
            let shared = pages & !written.mask(window);
            let mut patched = Mask::EMPTY;
            for run in pages.runs().filter(|run| run.clone().any(|slot| shared.has(slot))) {
                patched.set_run(run);
            }
            // Its pages may have been released from the heap just now.
            let is_mappable =
                |layer: &&Layer| layer.ram().is_ok() && (patched & !layer.filled(window)).is_empty();
            owner.filter(|_| !patched.is_empty()).filter(is_mappable).map(|layer| (layer.clone(), patched))
        };
        image.map.by_owner(window, wrong).into_iter().filter_map(worthwhile).collect()
    }

    pub fn expects(&self, window: Window) -> bool {
        !self.expected.mask(window).is_empty()
    }

    /// Whether to copy `count` pages into `window`, so that it needs no pager.
    pub fn would_copy(&self, window: Window, count: usize) -> bool {
        self.expects(window)
            && count <= self.budget.min(COPIED_IN_A_WINDOW * self.expected.mask(window).count())
    }

    /// The layer to map. `neighbour` wins a near tie, since it needs no mapping of its own.
    pub fn backing<'l>(&self, leaf: &'l Leaf<Layer>, neighbour: Option<&Layer>) -> Option<&'l Layer> {
        let worth = |(layer, count): (&'l Layer, usize)| {
            let worth = if Some(layer) == neighbour {
                count + WORTH_MAPPING
            } else if count < WORTH_MAPPING || !layer.is_in_heap() {
                count
            } else if self.may_move {
                count.saturating_sub(WORTH_MOVING)
            } else {
                0
            };
            (worth, layer)
        };
        let (worth, best) = leaf.owners().map(worth).max_by_key(|(worth, _)| *worth)?;
        (worth >= WORTH_MAPPING).then_some(best)
    }

    pub fn map(&mut self, window: Window, Mapped { backing, paging, patches, .. }: &Mapped) {
        let Plan { ops, layers } = &mut self.plan;
        let mut place_of = |layer: &Layer| {
            layers.iter().rposition(|listed| listed == layer).unwrap_or_else(|| {
                layers.push(layer.clone());
                layers.len() - 1
            })
        };
        let layer = backing.as_ref().map(&mut place_of);
        let mut runs = Vec::new();
        for (layer, pages) in patches {
            let place = place_of(layer);
            runs.extend(pages.runs().map(|run| (window.page(run.start).0..window.page(run.end).0, place)));
        }
        self.patches += runs.len();
        match ops.last_mut() {
            Some(last) if (last.windows.end, last.layer, last.paging) == (window.0, layer, *paging) => {
                last.windows.end += 1;
                last.patches.extend(runs);
            }
            _ => ops.push(MapOp { windows: window.0..window.0 + 1, layer, paging: *paging, patches: runs }),
        }
    }
}

/// Those of `pages` that can be read without the disk.
pub(super) fn resident(image: &Image, window: Window, pages: Mask) -> Mask {
    let Some(leaf) = image.map.leaf(window).filter(|_| !pages.is_empty()) else { return pages };
    let unfinished = leaf.owners().filter(|(layer, _)| !layer.is_complete());
    unfinished.fold(pages, |pages, (layer, _)| pages & !(leaf.pages_of(Some(layer)) & !layer.filled(window)))
}
