//! The family tree of sandboxes and checkpoints, and removing branches of it.

use std::collections::{HashMap, HashSet};

use smart_default::SmartDefault;

use super::Engine;
use crate::model::has_label;
use crate::sandbox::Named;
use crate::storage::Place;
use crate::{Annotations, ErrorKind, HolderKind, Result, Settings, TreeNode};

/// Which nodes to give. The ancestors of those are given too, so that they make a tree.
#[derive(Clone, Debug, SmartDefault)]
#[non_exhaustive]
pub struct TreeOptions {
    /// Each is `NAME=VALUE`, or `NAME` for any value. A node must have them all.
    pub labels: Vec<String>,
    /// Only those with at least this score.
    pub min_score: Option<f64>,
    /// Of those, only so many, with the highest scores.
    pub best: Option<usize>,
    /// Whether to count their bytes, which reads the size of every stored file.
    #[default(true)]
    pub sizes: bool,
}

impl TreeOptions {
    /// Leaves in `nodes` what it selects, and the ancestors of that.
    pub fn filter(&self, nodes: &mut Vec<TreeNode>) {
        let is_wanted = |node: &&TreeNode| {
            self.labels.iter().all(|label| has_label(&node.labels, label))
                && self.min_score.is_none_or(|least| node.score >= Some(least))
                && (self.best.is_none() || node.score.is_some())
        };
        let mut wanted = Vec::from_iter(nodes.iter().filter(is_wanted));
        if let Some(best) = self.best {
            wanted.sort_by(|a, b| b.score.partial_cmp(&a.score).expect("scores are finite"));
            wanted.truncate(best);
        }
        let origins: HashMap<_, _> = nodes.iter().map(|node| (&node.id, node.origin.as_ref())).collect();
        let mut kept = HashSet::new();
        for node in wanted {
            let mut next = Some(&node.id);
            while let Some(id) = next.filter(|id| kept.insert((*id).clone())) {
                next = origins.get(id).copied().flatten();
            }
        }
        nodes.retain(|node| kept.contains(&node.id));
    }
}

impl Engine {
    /// All that descends from `root`, or everything, oldest first.
    pub fn tree(&self, root: Option<&str>) -> Result<Vec<TreeNode>> {
        self.tree_with(root, &TreeOptions::default())
    }

    /// [`Self::tree`], with options.
    pub fn tree_with(&self, root: Option<&str>, options: &TreeOptions) -> Result<Vec<TreeNode>> {
        let root = root.map(|root| self.replicator.find_anywhere(&self.project, root)).transpose()?;
        let sandboxes = self.list();
        let checkpoints = self.checkpoints();
        let bytes = if options.sizes { self.storage.bytes_by_holder()? } else { HashMap::new() };
        let lineage = self.storage.catalog.lineage();
        let node = |id: String, kind, name, state: &str, created_at, settings: &Settings| {
            let Place { origin, head, .. } = lineage.place(&id);
            let [added_bytes, own_bytes] = bytes.get(&id).copied().unwrap_or_default();
            let (state, labels, score) = (state.into(), settings.metadata.clone(), settings.score);
            TreeNode {
                id,
                kind,
                name,
                state,
                origin,
                head,
                created_at,
                labels,
                score,
                added_bytes,
                own_bytes,
            }
        };
        let sandboxes = sandboxes.into_iter().map(|it| {
            node(
                it.id.to_string(),
                HolderKind::Sandbox,
                it.name,
                it.state.as_str(),
                it.created_at,
                &it.settings,
            )
        });
        let checkpoints = checkpoints.into_iter().map(|info| {
            let state = info.state();
            node(info.id, HolderKind::Checkpoint, info.name, state, info.sealed_at, &info.settings)
        });
        let mut nodes: Vec<_> = sandboxes.chain(checkpoints).collect();
        if let Some(root) = root {
            let family: HashSet<_> = lineage.subtree(&root.id()).into_iter().collect();
            nodes.retain(|node| family.contains(&node.id));
        }
        drop(lineage);
        nodes.sort_by(|a, b| a.created_at.cmp(&b.created_at));
        options.filter(&mut nodes);
        Ok(nodes)
    }

    /// Changes the labels, the score or the output of a sandbox or a checkpoint, durably.
    pub fn annotate(&self, reference: &str, changes: &Annotations) -> Result<()> {
        let _actor = self.act();
        match self.replicator.find(&self.project, reference)? {
            Named::Sandbox(sandbox) => self
                .sandboxes
                .configure(&self.sandboxes.lock(&sandbox)?, |settings| changes.apply(settings))
                .map(drop),
            Named::Checkpoint(checkpoint) => {
                self.replicator.pull_annotations(&checkpoint)?;
                self.sandboxes.configure_checkpoint(&checkpoint, |settings| changes.applied_to(settings))
            }
        }
    }

    /// Removes `root` and all that descends from it, and returns their ids. With `keep`, which must be among
    /// them, that one stays, and so do its head and the ancestors of both.
    pub fn remove_tree(&self, root: &str, keep: Option<&str>) -> Result<Vec<String>> {
        self.replicator.refresh(Some(&self.project))?;
        let id_of =
            |reference| self.replicator.find_anywhere(&self.project, reference).map(|found| found.id());
        let root_id = id_of(root)?;
        let mut doomed = self.storage.catalog.lineage().subtree(&root_id);
        if let Some(keep) = keep {
            let id = id_of(keep)?;
            let path = self.storage.catalog.lineage().path(&id);
            let descends = path.contains(&root_id);
            ensure!(descends, invalid!("{keep} does not descend from {root}; nothing was removed"));
            doomed.retain(|id| !path.contains(id));
        }
        // The youngest first, so that a failure leaves a tree that the same call can go on with.
        for id in doomed.iter().rev() {
            match self.remove(id) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(doomed)
    }
}
