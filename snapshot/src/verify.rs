//! Reads stored checkpoints to the last byte, as they are on disk and not as they may be in RAM.

use std::collections::{BTreeSet, HashMap};

use crate::layer_file::FRAME_PAGES;
use crate::{Checkpoint, CheckpointId, Layer, LayerId, Mask, PageSet, Store, parallel};

/// Checks stored checkpoints. It reads each layer once, however many checkpoints name it.
pub struct Verifier {
    store: Store,
    layers: HashMap<LayerId, Verdict>,
}

#[derive(Default)]
struct Verdict {
    sound: PageSet,
    /// The first thing found wrong.
    damage: Option<String>,
}

impl Verifier {
    /// A verifier that has read nothing yet.
    pub fn new(store: &Store) -> Self {
        Self { store: store.clone(), layers: HashMap::new() }
    }

    /// How many layers the checks so far have read.
    pub fn layers_read(&self) -> usize {
        self.layers.len()
    }

    /// What keeps any part of the checkpoint from being read. Damage to pages it does not use is not listed.
    pub fn check(&mut self, id: CheckpointId) -> Vec<String> {
        let path = self.store.folder().checkpoint_path(id);
        let checkpoint = match Checkpoint::read(self.store.layers(), &path, id) {
            Ok(checkpoint) => checkpoint,
            Err(error) => return vec![error.to_string()],
        };
        let mut problems = BTreeSet::new();
        for map in [&checkpoint.memory.map, &checkpoint.disk.map] {
            for (window, _) in map.leaves() {
                for (slots, layer) in map.extents(window) {
                    let Some(id) = layer.map(Layer::id) else { continue };
                    let verdict = self.layers.entry(id).or_insert_with(|| examine(&self.store, id));
                    if !(Mask::of(slots) & !verdict.sound.mask(window)).is_empty() {
                        let path = self.store.folder().layer_path(id);
                        let lacking = || format!("{} lacks pages that it should hold", path.display());
                        problems.insert(verdict.damage.clone().unwrap_or_else(lacking));
                    }
                }
            }
        }
        Vec::from_iter(problems)
    }
}

fn examine(store: &Store, id: LayerId) -> Verdict {
    let mut verdict = Verdict::default();
    let read = store.folder().open_layer(id).and_then(|file| {
        file.read_ahead()?;
        let frames = Vec::from_iter(0..file.frame_count());
        parallel::map(&frames, frames.len() * FRAME_PAGES, |(): &mut (), &frame| {
            Ok(file.read_frame(frame, |_| file.frame_pages(frame)))
        })
    });
    for frame in read.unwrap_or_else(|error| vec![Err(error)]) {
        match frame {
            Ok(pages) => pages.into_iter().for_each(|page| verdict.sound.add_run(page, 1)),
            Err(error) => _ = verdict.damage.get_or_insert_with(|| error.to_string()),
        }
    }
    if verdict.damage.is_some() {
        if store.drop_copy(id) {
            return examine(store, id);
        }
        store.note_damage(id);
    }
    verdict
}
