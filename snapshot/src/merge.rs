//! Keeps a long line of seals from piling up layers and dead pages.
//!
//! The caller says which layers may be merged, since a copy of one that stays anyway would free nothing.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use crate::{Checkpoint, Destination, Image, Layer, LayerId, PAGE_SIZE, PageSet, Result, Store};

/// More layers than this are merged for their number alone.
const MANY: usize = 24;
/// Fewer dead pages than this are not worth a file.
const WORTH_FREEING: usize = 1024;

/// With more layers or dead pages than these, a merge is not put off.
const TOO_MANY: usize = 64;
const TOO_MUCH_DEAD: usize = 16_384;

/// A running guest pays for a merge in page faults, so it has none for fewer dead pages than this.
const WORTH_DISTURBING: usize = 4096;

/// How much a checkpoint needs a merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MergeNeed {
    /// A merge would gain too little.
    None,
    /// A merge would pay, and can wait for the background.
    Soon,
    /// There are so many layers or dead pages that a merge should not wait.
    Now,
}

struct Usage<'a> {
    layer: &'a Layer,
    live: usize,
    dead: usize,
}

/// A layer that is mostly dead goes, which copies less than it frees. Of many layers the small ones go,
/// up to the first that outweighs them, so that a page is copied again only when its layer has doubled.
fn choose<'a>(layers: &mut [Usage<'a>]) -> Vec<&'a Layer> {
    layers.sort_by_key(|used| used.live);
    let mut small = 0;
    if layers.len() > MANY {
        let mut gathered = 0;
        while small < MANY / 2 || layers.get(small).is_some_and(|next| next.live <= gathered) {
            gathered += layers[small].live;
            small += 1;
        }
    }
    let sparse = || layers[small..].iter().filter(|used| used.dead > used.live);
    let is_worth_it = small > 0 || sparse().map(|used| used.dead).sum::<usize>() >= WORTH_FREEING;
    layers[..small].iter().chain(sparse().filter(|_| is_worth_it)).map(|used| used.layer).collect()
}

/// How `image` uses each of the `unshared` layers.
fn uses<'a>(image: &'a Image, unshared: &HashSet<LayerId>) -> Result<Vec<Usage<'a>>> {
    let mut counts = BTreeMap::new();
    for (layer, count) in image.owners() {
        counts.entry(layer.id()).or_insert((layer, 0)).1 += count;
    }
    counts.retain(|id, _| unshared.contains(id));
    let measure = |(layer, live): (&'a Layer, usize)| {
        Ok(Usage { layer, live, dead: layer.pages()?.count().saturating_sub(live) })
    };
    counts.into_values().map(measure).collect()
}

impl Checkpoint {
    /// What [`Store::merge`] would gain.
    pub fn merge_need(&self, unshared: &HashSet<LayerId>) -> Result<MergeNeed> {
        let need = |image| -> Result<_> {
            let mut uses = uses(image, unshared)?;
            let dead: usize = uses.iter().filter(|used| used.dead > used.live).map(|used| used.dead).sum();
            if choose(&mut uses).is_empty() {
                return Ok(MergeNeed::None);
            }
            Ok(if uses.len() > TOO_MANY || dead > TOO_MUCH_DEAD { MergeNeed::Now } else { MergeNeed::Soon })
        };
        Ok(need(&self.memory)?.max(need(&self.disk)?))
    }

    /// Whether a guest that runs on from here should have a merge: when its layers are too many, or a third of their
    /// pages are dead in layers that are mostly dead.
    pub fn needs_compaction(&self, unshared: &HashSet<LayerId>) -> Result<bool> {
        let needs_it = |image| -> Result<_> {
            let uses = uses(image, unshared)?;
            let live: usize = uses.iter().map(|used| used.live).sum();
            let dead: usize = uses.iter().filter(|used| used.dead > used.live).map(|used| used.dead).sum();
            Ok(uses.len() > TOO_MANY || dead > WORTH_DISTURBING.max(live / 2))
        };
        Ok(needs_it(&self.memory)? || needs_it(&self.disk)?)
    }

    /// The RAM that [`Store::merge`] would take.
    pub fn merge_bytes(&self, unshared: &HashSet<LayerId>) -> Result<u64> {
        let mut uses = uses(&self.memory, unshared)?;
        let chosen: HashSet<_> = choose(&mut uses).into_iter().map(Layer::id).collect();
        let moved = uses.iter().filter(|used| chosen.contains(&used.layer.id()));
        Ok(moved.map(|used| (used.live * PAGE_SIZE) as u64).sum())
    }
}

/// New layers that can stand in for some of a checkpoint's, there and in whatever descends from it.
pub struct Merge {
    memory: Option<Replacement>,
    disk: Option<Replacement>,
}

/// One layer with the contents of pages that several others hold.
struct Replacement {
    layer: Layer,
    /// Which of their pages it has. They are named, so that a merge keeps none of them alive.
    pages: HashMap<LayerId, PageSet>,
}

impl Replacement {
    fn apply(&self, image: &Image) -> Image {
        let mut merged = image.clone();
        for (window, leaf) in image.map.leaves() {
            for (layer, _) in leaf.owners() {
                if let Some(pages) = self.pages.get(&layer.id()) {
                    let replaced = leaf.pages_of(Some(layer)) & pages.mask(window);
                    merged.map.assign(window, replaced, Some(&self.layer));
                }
            }
        }
        merged
    }
}

impl Merge {
    /// A checkpoint with the same contents in fewer layers. It is on disk only after [`Store::persist`].
    pub fn apply(&self, store: &Store, checkpoint: &Checkpoint) -> Arc<Checkpoint> {
        let Checkpoint { id: _, memory, disk, state } = checkpoint;
        let apply = |replacement: &Option<Replacement>, image: &Image| match replacement {
            Some(replacement) => replacement.apply(image),
            None => image.clone(),
        };
        store.checkpoint(apply(&self.memory, memory), apply(&self.disk, disk), state.clone())
    }
}

impl Store {
    /// Writes merged layers for `checkpoint`, if some of `unshared` are worth merging.
    /// With [`Destination::Ram`], pages that are in RAM now are there afterwards too.
    pub fn merge(
        &self,
        checkpoint: &Checkpoint,
        unshared: &HashSet<LayerId>,
        destination: Destination,
    ) -> Result<Option<Merge>> {
        let memory = self.merge_image(&checkpoint.memory, unshared, destination)?;
        let disk = self.merge_image(&checkpoint.disk, unshared, Destination::Store)?;
        Ok((memory.is_some() || disk.is_some()).then_some(Merge { memory, disk }))
    }

    fn merge_image(
        &self,
        image: &Image,
        unshared: &HashSet<LayerId>,
        destination: Destination,
    ) -> Result<Option<Replacement>> {
        let chosen = choose(&mut uses(image, unshared)?);
        if chosen.is_empty() {
            return Ok(None);
        }
        let _phase = tracing::debug_span!("merge");
        let mut pages: HashMap<_, _> = chosen.iter().map(|layer| (layer.id(), PageSet::default())).collect();
        let mut all = PageSet::default();
        for (window, leaf) in image.map.leaves() {
            for (layer, _) in leaf.owners() {
                if let Some(pages) = pages.get_mut(&layer.id()) {
                    let held = leaf.pages_of(Some(layer));
                    pages.add(window, held);
                    all.add(window, held);
                }
            }
        }
        let layer = Layer::write_new(self.layers(), &all, |first, bytes| image.read(first, bytes))?;
        // The next resume is to be no slower for this.
        if destination == Destination::Ram && chosen.iter().all(|layer| layer.is_complete()) {
            let ram = layer.ram()?;
            for (window, pages) in all.windows() {
                image.with_pages(window, pages, |pieces| {
                    for &(slot, bytes) in pieces {
                        let pages = (slot..slot + bytes.len() / PAGE_SIZE).map(|slot| window.page(slot));
                        ram.fill(&Vec::from_iter(pages), bytes);
                    }
                    Ok(())
                })?;
            }
        }
        Ok(Some(Replacement { layer, pages }))
    }
}
