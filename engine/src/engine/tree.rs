//! The family tree of sandboxes and checkpoints, and removing branches of it.

use std::collections::HashSet;

use super::Engine;
use crate::storage::Place;
use crate::{ErrorKind, HolderKind, Result, TreeNode};

impl Engine {
    /// All that descends from `root`, or everything, oldest first.
    pub fn tree(&self, root: Option<&str>) -> Result<Vec<TreeNode>> {
        let root = root.map(|root| self.replicator.find_anywhere(&self.project, root)).transpose()?;
        let sandboxes = self.list();
        let checkpoints = self.checkpoints();
        let bytes = self.storage.bytes_by_holder()?;
        let lineage = self.storage.catalog.lineage();
        let node = |id: String, kind, name, state: &str, created_at| {
            let Place { origin, head, .. } = lineage.place(&id);
            let [added_bytes, own_bytes] = bytes.get(&id).copied().unwrap_or_default();
            TreeNode { id, kind, name, state: state.into(), origin, head, created_at, added_bytes, own_bytes }
        };
        let sandboxes = sandboxes.into_iter().map(|info| {
            node(info.id.to_string(), HolderKind::Sandbox, info.name, info.state.as_str(), info.created_at)
        });
        let checkpoints = checkpoints.into_iter().map(|info| {
            let state = info.state();
            node(info.id, HolderKind::Checkpoint, info.name, state, info.sealed_at)
        });
        let mut nodes: Vec<_> = sandboxes.chain(checkpoints).collect();
        nodes.sort_by(|a, b| a.created_at.cmp(&b.created_at));
        if let Some(root) = root {
            let family: HashSet<_> = lineage.subtree(&root.id()).into_iter().collect();
            nodes.retain(|node| family.contains(&node.id));
        }
        Ok(nodes)
    }

    /// Removes `root` and all that descends from it, and returns their ids. With `keep`, which must be among
    /// them, that one stays, and so do its head and the ancestors of both.
    pub fn remove_tree(&self, root: &str, keep: Option<&str>) -> Result<Vec<String>> {
        self.replicator.pull_all()?;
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
