//! Decides how an image is mapped into a worker.
//!
//! A mapping per extent would cost a system call and a VMA for every scattered page a guest ever wrote.
//! Instead each window maps one layer, its *backdrop*: the one that holds most of its pages. If that is
//! not the whole truth, because other layers hold pages there or the backdrop is still on disk, the window
//! is *served*: the pager fills its page table when the guest first touches it. So a start costs at most
//! one mapping per window, however long the image's history.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Memory, Sealed, State};
use crate::error::{Error, Result};
use crate::map::Leaf;
use crate::page::{Mask, PAGE_SIZE, Window};
use crate::{Image, Layer, LayerId};

/// Sharing fewer pages than this is not worth a mapping of its own.
const WORTH_MAPPING: usize = 16;

/// The most pages that a start copies ahead.
const MOST_FILLED: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Mapped {
    /// `None` for anonymous zeros.
    pub backdrop: Option<Layer>,
    pub served: bool,
    /// Pages that are certain to be absent. In a served window only the pager can change that.
    pub absent: Mask,
}

/// One change to a worker's mappings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MapOp {
    /// Maps a layer, given by its place in [`Plan::layers`], or zeros.
    Map { windows: Range<u32>, layer: Option<usize> },
    /// Hands the windows' faults to the pager.
    Serve { windows: Range<u32>, has_layer: bool },
    /// Makes pages private, with the contents of a layer that is all in RAM, or zeros.
    Fill { pages: Range<u32>, layer: Option<usize> },
    /// Drops private pages, which the pager will supply again.
    Discard { pages: Range<u32> },
}

#[derive(Debug, Default)]
pub struct Plan {
    pub ops: Vec<MapOp>,
    pub layers: Vec<Layer>,
    /// Without a pager: the pages that [`Memory::patch`] must copy in once the mappings are made.
    patches: Vec<(Window, Mask)>,
}

/// Gathers changes window by window, in ascending order, and joins neighbours.
#[derive(Default)]
struct Planner {
    maps: Vec<(Range<u32>, Option<Layer>)>,
    serves: Vec<(Range<u32>, bool)>,
    fills: Vec<(Range<u32>, Option<Layer>)>,
    /// How many more pages may be filled.
    fill_budget: usize,
    /// A layer in the heap that has more pages would cost more to move to a memfd than filling saves.
    worth_moving: usize,
    discards: Vec<(Range<u32>, ())>,
    patches: Vec<(Window, Mask)>,
}

fn join<T: PartialEq>(list: &mut Vec<(Range<u32>, T)>, range: Range<u32>, value: T) {
    match list.last_mut() {
        Some((last, same)) if last.end == range.start && *same == value => last.end = range.end,
        _ => list.push((range, value)),
    }
}

impl Planner {
    fn serve(&mut self, window: Window, mapped: &mut Mapped) {
        if !std::mem::replace(&mut mapped.served, true) {
            join(&mut self.serves, window.0..window.0 + 1, mapped.backdrop.is_some());
        }
    }

    /// Copies in what the backdrop would show wrongly, if the guest is likely to write much of it anyway. The
    /// window then needs no pager, and those writes no copy. Returns whether it did.
    fn fill(&mut self, image: &Image, window: Window, backdrop: Option<&Layer>) -> Result<bool> {
        let hot = image.hot.mask(window).count();
        let is_handy =
            |(layer, _): (&Layer, _)| layer.is_complete() && layer.heap_pages() <= self.worth_moving;
        let is_in_ram = |leaf: &&Leaf<Layer>| hot > 0 && self.fill_budget > 0 && leaf.owners().all(is_handy);
        let Some(leaf) = image.map.leaf(window).filter(is_in_ram) else { return Ok(false) };
        let wrong = misshown(window, leaf, backdrop)?;
        if wrong.count() > (3 * hot + 2 * WORTH_MAPPING).min(self.fill_budget) {
            return Ok(false);
        }
        self.fill_budget -= wrong.count();
        for (run, owner) in image.map.extents(window, wrong) {
            join(&mut self.fills, window.page(run.start).0..window.page(run.end).0, owner.cloned());
        }
        Ok(true)
    }

    fn finish(self) -> Plan {
        let mut layers: Vec<Layer> = Vec::new();
        let mut place = |layer| {
            layers.iter().position(|listed| *listed == layer).unwrap_or_else(|| {
                layers.push(layer);
                layers.len() - 1
            })
        };
        let mut maps = Vec::from_iter(
            self.maps
                .into_iter()
                .map(|(windows, layer)| MapOp::Map { windows, layer: layer.map(&mut place) }),
        );
        maps.extend(
            self.fills.into_iter().map(|(pages, layer)| MapOp::Fill { pages, layer: layer.map(&mut place) }),
        );
        let serves = self.serves.into_iter().map(|(windows, has_layer)| MapOp::Serve { windows, has_layer });
        let discards = self.discards.into_iter().map(|(pages, ())| MapOp::Discard { pages });
        let ops = maps.into_iter().chain(serves).chain(discards).collect();
        Plan { ops, layers, patches: self.patches }
    }
}

/// The layer to map. `handy` wins a near tie, since it needs no mapping of its own.
fn choose_backdrop<'a>(leaf: &'a Leaf<Layer>, handy: Option<&Layer>) -> Option<&'a Layer> {
    let worth =
        |(layer, count): &(&Layer, usize)| count + if Some(*layer) == handy { WORTH_MAPPING } else { 0 };
    leaf.owners().max_by_key(worth).filter(|best| worth(best) >= WORTH_MAPPING).map(|(layer, _)| layer)
}

pub(super) fn pages_of(leaf: &Leaf<Layer>, id: LayerId) -> Mask {
    let layer = leaf.owners().map(|(layer, _)| layer).find(|layer| layer.id() == id);
    layer.map_or(Mask::EMPTY, |layer| leaf.pages_of(Some(layer)))
}

/// The pages for which a plain mapping of `backdrop` would show the wrong bytes.
fn misshown(window: Window, leaf: &Leaf<Layer>, backdrop: Option<&Layer>) -> Result<Mask> {
    let zeros = leaf.pages_of(None);
    let Some(layer) = backdrop else { return Ok(!zeros) };
    if !layer.is_complete() {
        return Ok(Mask::FULL);
    }
    // A hole in a complete layer reads as zeros, which is right wherever the image has zeros.
    Ok(!(leaf.pages_of(backdrop) | zeros & !layer.pages()?.mask(window)))
}

impl Memory {
    /// Plans a new mapping of `window`, which loses its private pages.
    fn remap(
        &self,
        planner: &mut Planner,
        state: &mut State,
        window: Window,
        backdrop: Option<Layer>,
    ) -> Result<()> {
        let mapped = &mut state.mapped[window.0 as usize];
        join(&mut planner.maps, window.0..window.0 + 1, backdrop.clone());
        *mapped = Mapped { backdrop, ..Mapped::default() };
        let Some(leaf) = state.image.map.leaf(window) else { return Ok(()) };
        if self.is_lazy() {
            if !planner.fill(&state.image, window, mapped.backdrop.as_ref())?
                && (leaf.owners().nth(1).is_some()
                    || !misshown(window, leaf, mapped.backdrop.as_ref())?.is_empty())
            {
                planner.serve(window, mapped);
                mapped.absent = Mask::FULL;
            }
        } else {
            if let Some(layer) = &mapped.backdrop {
                self.count_fetched(layer.fetch_all()?);
            }
            planner.patches.push((window, misshown(window, leaf, mapped.backdrop.as_ref())?));
        }
        Ok(())
    }

    /// Makes `image` the memory of a worker that has not run yet. The worker must carry out the plan
    /// before anything touches guest memory, and if memory is not lazy, [`Self::patch`] must follow.
    pub fn load(&self, image: &Image) -> Result<Plan> {
        if self.is_lazy() {
            self.prefetch(image)?;
        }
        let state = &mut *self.state.lock();
        if image.windows != state.image.windows {
            let pages = |image: &Image| Window(image.windows).page(0).0;
            return Err(Error::OutOfRange {
                first: 0,
                count: pages(image).into(),
                pages: pages(&state.image),
            });
        }
        state.image = image.clone();
        let worth_moving = WORTH_MAPPING * image.hot.count();
        let mut planner = Planner { fill_budget: MOST_FILLED, worth_moving, ..Planner::default() };
        for (window, leaf) in image.map.leaves() {
            let neighbour =
                window.0.checked_sub(1).and_then(|left| state.mapped[left as usize].backdrop.as_ref());
            let backdrop = choose_backdrop(leaf, neighbour).cloned();
            self.remap(&mut planner, state, window, backdrop)?;
        }
        // The worker starts out with zeros everywhere.
        planner.maps.retain(|(_, layer)| layer.is_some());
        Ok(planner.finish())
    }

    /// Copies in the pages that a pager would have supplied on demand.
    pub fn patch(&self, plan: &Plan) -> Result<()> {
        self.patch_from(&self.state.lock().image, plan)
    }

    fn patch_from(&self, image: &Image, plan: &Plan) -> Result<()> {
        let mut bytes = Vec::new();
        for &(window, pages) in &plan.patches {
            for (run, owner) in image.map.extents(window, pages) {
                bytes.clear();
                bytes.resize(run.len() * PAGE_SIZE, 0);
                if let Some(layer) = owner {
                    self.count_fetched(layer.fetch(window, Mask::of(run.clone()))?);
                    layer.read(window.page(run.start), &mut bytes)?;
                }
                self.remote.write(window.page(run.start), &bytes)?;
            }
        }
        Ok(())
    }

    /// After a seal, and before the guest runs again: trades private pages for the layers that now hold
    /// them. `apply` has the worker carry out a plan. If this fails the worker must not run again.
    ///
    /// Scattered pages that keep changing stay private, which saves the guest a fault for each. The others
    /// go, so that the next seal need not compare them again.
    pub fn settle<E: From<Error>>(
        &self,
        sealed: &Sealed,
        apply: impl FnOnce(&Plan) -> Result<(), E>,
    ) -> Result<(), E> {
        // The lock keeps the pager from acting on a mapping that the worker has not made yet.
        let state = &mut *self.state.lock();
        let mut planner = Planner::default();
        for &(window, cold, hot) in &sealed.touched {
            let mapped = &mut state.mapped[window.0 as usize];
            let leaf = state.image.map.leaf(window);
            let backdrop = leaf.and_then(|leaf| choose_backdrop(leaf, mapped.backdrop.as_ref())).cloned();
            if backdrop != mapped.backdrop || leaf.is_none() {
                self.remap(&mut planner, state, window, backdrop)?;
            } else if self.is_lazy() && !cold.is_empty() {
                // Shared pages that the kernel mapped go too, so that the pager maps them again with its marks.
                let cold = if mapped.served { cold } else { !hot };
                planner.serve(window, mapped);
                mapped.absent = mapped.absent | cold;
                for run in cold.runs() {
                    join(&mut planner.discards, window.page(run.start).0..window.page(run.end).0, ());
                }
            }
        }
        let plan = planner.finish();
        apply(&plan)?;
        Ok(self.patch_from(&state.image, &plan)?)
    }
}
