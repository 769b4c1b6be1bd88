//! Who needs which stored bytes, and whether those are sound.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use forkling_snapshot::{Checkpoint, CheckpointId, LayerId, Sizes, Verifier};

use super::{Holding, Storage};
use crate::host::memory;
use crate::{Damage, Holder, HolderKind, HolderUsage, Project, Result, Usage, Verification};

type Held = ((Project, Holder), Vec<CheckpointId>, HashSet<LayerId>);

/// Joins the checkpoints of a holder that has several, and keeps the order.
fn by_holder(holdings: Vec<Holding>) -> Vec<Held> {
    let mut all = Vec::<Held>::new();
    let mut places = HashMap::new();
    for Holding { holder, project, checkpoint, layers } in holdings {
        let holder = (project, holder);
        let place = *places.entry(holder.clone()).or_insert(all.len());
        if place == all.len() {
            all.push((holder, Vec::new(), HashSet::new()));
        }
        all[place].1.push(checkpoint.id);
        all[place].2.extend(layers);
    }
    all
}

impl Storage {
    /// The store's files, and the disk logs beside it.
    pub fn sizes(&self) -> Result<Sizes> {
        let mut sizes = self.store.sizes()?;
        self.journals.add_to(&mut sizes);
        Ok(sizes)
    }

    /// The bytes that each group of holders needs, without those of the templates that come with Forkling.
    pub fn stored_by<K: Eq + Hash>(&self, group: impl Fn(&Holding) -> Option<K>) -> Result<HashMap<K, u64>> {
        let is_built_in =
            |it: &Holding| it.holder.kind == HolderKind::Template && !it.holder.id.contains('@');
        let (built_in, others): (Vec<_>, Vec<_>) =
            self.catalog.holdings()?.into_iter().partition(is_built_in);
        let mut groups = HashMap::<K, (HashSet<_>, HashSet<_>)>::new();
        for holding in others.iter().filter(|holding| holding.holder.kind != HolderKind::BuildCache) {
            let Some(key) = group(holding) else { continue };
            let (checkpoints, layers) = groups.entry(key).or_default();
            checkpoints.insert(holding.checkpoint.id);
            layers.extend(&holding.layers);
        }
        let sizes = self.sizes()?;
        let bytes = |(mut checkpoints, mut layers): (HashSet<CheckpointId>, HashSet<LayerId>)| {
            for free in &built_in {
                checkpoints.remove(&free.checkpoint.id);
                free.layers.iter().for_each(|layer| _ = layers.remove(layer));
            }
            let layers = layers.iter().filter_map(|id| sizes.layers.get(id));
            layers.chain(checkpoints.iter().filter_map(|id| sizes.checkpoints.get(id))).sum()
        };
        Ok(groups.into_iter().map(|(key, files)| (key, bytes(files))).collect())
    }

    /// The totals are the whole home's, and the holders are the project's.
    pub fn usage(&self, project: &Project) -> Result<Usage> {
        let holdings = by_holder(self.catalog.holdings()?);
        let sizes = self.sizes()?;
        let mut layer_users = HashMap::<_, usize>::new();
        let mut checkpoint_users = HashMap::<_, usize>::new();
        for (_, checkpoints, layers) in &holdings {
            checkpoints.iter().for_each(|id| *checkpoint_users.entry(*id).or_default() += 1);
            layers.iter().for_each(|layer| *layer_users.entry(*layer).or_default() += 1);
        }
        let usage_of = |((_, holder), checkpoints, layers): Held| {
            let files = layers.iter().map(|layer| (sizes.layers.get(layer), layer_users[layer]));
            let mut own_bytes = 0;
            let mut total_bytes = 0;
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
            available_bytes: self.budget.available()?,
            resident_bytes: self.store.resident_bytes(),
            available_memory_bytes: memory::available(),
            holders: holdings.into_iter().filter(|((own, _), ..)| own == project).map(usage_of).collect(),
        })
    }

    /// Each holder's added and own bytes.
    pub fn bytes_by_holder(&self) -> Result<HashMap<String, [u64; 2]>> {
        let mut holdings = self.catalog.holdings()?;
        let sizes = self.sizes()?;
        // A running sandbox only falls back to its template or checkpoint, so those come before it.
        holdings.sort_by_key(|Holding { holder, checkpoint, .. }| {
            (checkpoint.sealed_at, holder.kind == HolderKind::Sandbox)
        });
        // For each file, the first to need it, and whether another does.
        let mut layers = HashMap::new();
        let mut checkpoints = HashMap::new();
        for (index, holding) in holdings.iter().enumerate() {
            let share = |user: &mut (usize, bool)| user.1 = true;
            checkpoints.entry(holding.checkpoint.id).and_modify(share).or_insert((index, false));
            for layer in &holding.layers {
                layers.entry(*layer).and_modify(share).or_insert((index, false));
            }
        }
        let layers = layers.iter().map(|(id, user)| (sizes.layers.get(id), user));
        let mut bytes = HashMap::<_, [u64; 2]>::new();
        for (size, (first, is_shared)) in
            layers.chain(checkpoints.iter().map(|(id, user)| (sizes.checkpoints.get(id), user)))
        {
            let [added, own] = bytes.entry(holdings[*first].holder.id.clone()).or_default();
            *added += size.unwrap_or(&0);
            *own += size.filter(|_| !is_shared).unwrap_or(&0);
        }
        Ok(bytes)
    }

    /// Some holders have nothing that cannot be made again when it is next needed.
    pub fn drop_if_replaceable(&self, project: &Project, holder: &Holder) -> Result<()> {
        match holder.kind {
            HolderKind::Template => {
                let (template, shape) = holder.id.split_once(',').unwrap_or_default();
                self.catalog.write_freeing(|change| {
                    change.remove_template(&format!("{},{shape}", project.qualify(template)))
                })
            }
            HolderKind::BuildCache => self.catalog.write_freeing(|change| change.keep_steps(0)),
            _ => Ok(()),
        }
    }

    /// `others` has what the catalog lacks: each holder with its checkpoint, which is fetched only now.
    pub fn verify(
        &self,
        others: impl Iterator<Item = (Project, Holder, Result<Arc<Checkpoint>>)>,
    ) -> Result<Verification> {
        let mut verifier = Verifier::new(&self.store);
        let mut found = HashMap::new();
        let mut damaged = Vec::new();
        for (project, holder, checkpoint) in others {
            let problems = match checkpoint {
                Ok(checkpoint) => {
                    found.entry(checkpoint.id()).or_insert_with(|| verifier.check(checkpoint.id())).clone()
                }
                Err(error) => vec![error.to_string()],
            };
            damaged.extend((!problems.is_empty()).then_some(Damage { holder, project, problems }));
            self.gc.request();
        }
        for Holding { checkpoint, .. } in self.catalog.holdings()? {
            found.entry(checkpoint.id).or_insert_with(|| verifier.check(checkpoint.id));
        }
        // Asked again, since the files of a checkpoint that was let go meanwhile are rightly missing.
        let damage_of = |((project, holder), checkpoints, _): Held| {
            let mut problems: Vec<_> =
                checkpoints.iter().filter_map(|id| found.get(id)).flatten().cloned().collect();
            problems.sort();
            problems.dedup();
            (!problems.is_empty()).then_some(Damage { holder, project, problems })
        };
        damaged.extend(by_holder(self.catalog.holdings()?).into_iter().filter_map(damage_of));
        damaged.iter().try_for_each(|damage| self.drop_if_replaceable(&damage.project, &damage.holder))?;
        Ok(Verification { checkpoints: found.len(), layers: verifier.layers_read(), damaged })
    }
}
