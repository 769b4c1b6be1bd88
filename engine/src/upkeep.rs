//! Looking after the store: `df`, `gc` and `verify`, and the collection that runs by itself.

use std::collections::{HashMap, HashSet};

use forkling_snapshot::{CheckpointId, LayerId, Pins, Verifier};
use serde::{Deserialize, Serialize};

use crate::catalog::Holding;
use crate::engine::Core;
use crate::{Result, merges};

/// Something that keeps a checkpoint in the store.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Holder {
    pub kind: HolderKind,
    /// For a template, its name and shape.
    pub id: String,
    pub name: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HolderKind {
    Sandbox,
    Checkpoint,
    /// One shape of a template, which can be booted again.
    Template,
    /// One build of a user's template.
    BuiltTemplate,
    BuildCache,
}

impl HolderKind {
    pub(crate) const ALL: [Self; 5] =
        [Self::Sandbox, Self::Checkpoint, Self::Template, Self::BuiltTemplate, Self::BuildCache];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Sandbox => "sandbox",
            Self::Checkpoint => "checkpoint",
            Self::Template => "template",
            Self::BuiltTemplate => "built_template",
            Self::BuildCache => "build_cache",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// All files in the store.
    pub stored_bytes: u64,
    /// What the store's file system has left.
    pub available_bytes: u64,
    /// Layers in RAM.
    pub resident_bytes: u64,
    /// The memory that the host has left.
    pub available_memory_bytes: u64,
    pub holders: Vec<HolderUsage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HolderUsage {
    #[serde(flatten)]
    pub holder: Holder,
    /// The stored bytes that nothing else needs.
    pub own_bytes: u64,
    /// All the stored bytes that it needs.
    pub total_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Collection {
    pub freed_bytes: u64,
    pub stored_bytes: u64,
    #[serde(default)]
    pub freed_in_bucket_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verification {
    pub checkpoints: usize,
    pub layers: usize,
    pub damaged: Vec<Damage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Damage {
    #[serde(flatten)]
    pub holder: Holder,
    /// Each names a file and what is wrong with it.
    pub problems: Vec<String>,
}

type Held = (Holder, Vec<CheckpointId>, HashSet<LayerId>);

/// Joins the checkpoints of a holder that has several, and keeps the order.
fn by_holder(holdings: Vec<Holding>) -> Vec<Held> {
    let (mut all, mut places) = (Vec::<Held>::new(), HashMap::new());
    for Holding { holder, checkpoint, layers } in holdings {
        let place = *places.entry(holder.clone()).or_insert(all.len());
        if place == all.len() {
            all.push((holder, Vec::new(), HashSet::new()));
        }
        all[place].1.push(checkpoint.id);
        all[place].2.extend(layers);
    }
    all
}

impl Core {
    /// Frees the files and the RAM that nothing needs.
    pub(crate) fn collect_now(&self) -> Result<()> {
        let stored = self.catalog.needed(Pins::default);
        self.runtime.drop_unneeded(&stored);
        drop(self.hot.take_unneeded(&stored));
        self.hot.trim(&self.store, || self.runtime.drop_oldest());
        self.storage.compactor.forget_unneeded(&self.catalog.needed(|| self.store.pins()));
        self.store.collect(|| self.catalog.needed(|| self.store.pins()))?;
        self.storage.journals.collect()?;
        self.catalog.restock();
        self.evict()
    }

    pub(crate) fn collect_or_warn(&self) {
        self.collect_now().unwrap_or_else(|error| tracing::warn!("cannot collect unused layers: {error}"));
    }

    pub(crate) fn collect_thoroughly(&self) -> Result<Collection> {
        let before = self.store.sizes()?.total;
        self.catalog.write_freeing(|change| change.keep_steps(0))?;
        // They may map layers that nothing else needs.
        self.runtime.clear_cache();
        self.storage.compactor.catch_up();
        self.storage.compactor.forget_all();
        self.jobs.if_idle(|| _ = std::fs::remove_dir_all(self.home.downloads()));
        self.collect_now()?;
        let sandboxes = self.sandboxes.read().all();
        // One sandbox that is damaged must not keep the others from being seen to.
        let merges: Vec<_> = sandboxes.iter().map(|sandbox| merges::if_paused(self, sandbox)).collect();
        self.collect_now()?;
        // This also waits for a compression that was under way, and so kept its layer from being collected.
        self.store.compress()?;
        self.collect_now()?;
        merges.into_iter().collect::<Result<()>>()?;
        let (freed_in_bucket_bytes, stored_bytes) = (self.collect_in_bucket()?, self.store.sizes()?.total);
        Ok(Collection {
            freed_bytes: before.saturating_sub(stored_bytes),
            stored_bytes,
            freed_in_bucket_bytes,
        })
    }

    pub(crate) fn usage(&self) -> Result<Usage> {
        let (holdings, sizes) = (by_holder(self.catalog.holdings()?), self.store.sizes()?);
        let (mut layer_users, mut checkpoint_users) =
            (HashMap::<_, usize>::new(), HashMap::<_, usize>::new());
        for (_, checkpoints, layers) in &holdings {
            checkpoints.iter().for_each(|id| *checkpoint_users.entry(*id).or_default() += 1);
            layers.iter().for_each(|layer| *layer_users.entry(*layer).or_default() += 1);
        }
        let usage_of = |(holder, checkpoints, layers): Held| {
            let files = layers.iter().map(|layer| (sizes.layers.get(layer), layer_users[layer]));
            let (mut own_bytes, mut total_bytes) = (0, 0);
            for (size, users) in
                files.chain(checkpoints.iter().map(|id| (sizes.checkpoints.get(id), checkpoint_users[id])))
            {
                total_bytes += size.unwrap_or(&0);
                own_bytes += size.filter(|_| users == 1).unwrap_or(&0);
            }
            HolderUsage { holder, own_bytes, total_bytes }
        };
        Ok(Usage {
            stored_bytes: sizes.total,
            available_bytes: self.storage.budget.available()?,
            resident_bytes: self.store.resident_bytes(),
            available_memory_bytes: crate::room::available(),
            holders: holdings.into_iter().map(usage_of).collect(),
        })
    }

    /// Some holders have nothing that cannot be made again when it is next needed.
    pub(crate) fn drop_if_replaceable(&self, holder: &Holder) -> Result<()> {
        match holder.kind {
            HolderKind::Template => self.catalog.write_freeing(|change| change.remove_template(&holder.id)),
            HolderKind::BuildCache => self.catalog.write_freeing(|change| change.keep_steps(0)),
            _ => Ok(()),
        }
    }

    pub(crate) fn verify(&self) -> Result<Verification> {
        let (mut verifier, mut found) = (Verifier::new(&self.store), HashMap::new());
        for Holding { checkpoint, .. } in self.catalog.holdings()? {
            found.entry(checkpoint.id).or_insert_with(|| verifier.check(checkpoint.id));
        }
        // Asked again, since the files of a checkpoint that was let go meanwhile are rightly missing.
        let damage_of = |(holder, checkpoints, _): Held| {
            let mut problems: Vec<_> =
                checkpoints.iter().filter_map(|id| found.get(id)).flatten().cloned().collect();
            problems.sort();
            problems.dedup();
            (!problems.is_empty()).then_some(Damage { holder, problems })
        };
        let damaged: Vec<_> = by_holder(self.catalog.holdings()?).into_iter().filter_map(damage_of).collect();
        damaged.iter().try_for_each(|damage| self.drop_if_replaceable(&damage.holder))?;
        Ok(Verification { checkpoints: found.len(), layers: verifier.layers_read(), damaged })
    }
}
