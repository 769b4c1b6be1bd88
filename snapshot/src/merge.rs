//! Keeps a long line of pauses from piling up layers and dead pages.
//!
//! Only layers that nothing else needs are merged, since a copy of a shared one would free nothing.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use crate::layer_file::LayerFile;
use crate::page::PageSet;
use crate::{Checkpoint, Image, Layer, LayerId, Result, Store};

/// More layers than this are merged for their number alone.
const MANY: usize = 24;
/// Fewer dead pages than this are not worth a file.
const WORTH_FREEING: usize = 1024;

struct Use<'a> {
    layer: &'a Layer,
    live: usize,
    dead: usize,
}

/// A layer that is mostly dead goes, which copies less than it frees. Of many layers the small ones go,
/// up to the first that outweighs them, so that a page is copied again only when its layer has doubled.
fn choose(mut layers: Vec<Use<'_>>) -> Vec<&Layer> {
    layers.sort_by_key(|used| used.live);
    let mut small = 0;
    if layers.len() > MANY {
        let mut gathered = 0;
        while small < MANY / 2 || layers.get(small).is_some_and(|next| next.live <= gathered) {
            (gathered, small) = (gathered + layers[small].live, small + 1);
        }
    }
    let sparse = || layers[small..].iter().filter(|used| used.dead > used.live);
    let is_worth_it = small > 0 || sparse().map(|used| used.dead).sum::<usize>() >= WORTH_FREEING;
    layers[..small].iter().chain(sparse().filter(|_| is_worth_it)).map(|used| used.layer).collect()
}

impl Store {
    /// A checkpoint with the same contents in fewer layers, if some of `unshared` are worth merging.
    /// It is on disk only after [`Self::persist`].
    pub fn merge(
        &self,
        checkpoint: &Checkpoint,
        unshared: &HashSet<LayerId>,
    ) -> Result<Option<Arc<Checkpoint>>> {
        let Checkpoint { id: _, memory, disk, state } = checkpoint;
        Ok(match (self.merge_image(memory, unshared)?, self.merge_image(disk, unshared)?) {
            (None, None) => None,
            (new_memory, new_disk) => Some(self.checkpoint(
                new_memory.unwrap_or_else(|| memory.clone()),
                new_disk.unwrap_or_else(|| disk.clone()),
                state.clone(),
            )),
        })
    }

    fn merge_image(&self, image: &Image, unshared: &HashSet<LayerId>) -> Result<Option<Image>> {
        let mut counts = BTreeMap::new();
        for (layer, count) in image.owners() {
            counts.entry(layer.id()).or_insert((layer, 0)).1 += count;
        }
        let uses = counts.into_values().filter(|(layer, _)| unshared.contains(&layer.id()));
        let uses = uses
            .map(|(layer, live)| Ok(Use { layer, live, dead: layer.pages()?.count().saturating_sub(live) }));
        let chosen = choose(uses.collect::<Result<_>>()?);
        if chosen.is_empty() {
            return Ok(None);
        }
        let _phase = tracing::debug_span!("merge");
        let (ids, mut pages): (HashSet<_>, _) =
            (chosen.iter().map(|layer| layer.id()).collect(), PageSet::default());
        for (window, leaf) in image.map.leaves() {
            let merged = leaf.owners().filter(|(layer, _)| ids.contains(&layer.id()));
            merged.for_each(|(layer, _)| pages.add(window, leaf.pages_of(Some(layer))));
        }
        let layer = Layer::stored(self, LayerId::new());
        LayerFile::write(&self.layer_path(layer.id()), layer.id(), &pages, false, |first, bytes| {
            image.read(first, bytes)
        })?;
        self.compress_later(layer.id());
        // The next resume is to be no slower for this.
        if chosen.iter().all(|layer| layer.is_complete()) {
            layer.fetch_all()?;
        }
        let mut merged = image.clone();
        pages.windows().for_each(|(window, mask)| merged.map.assign(window, mask, Some(&layer)));
        Ok(Some(merged))
    }
}
