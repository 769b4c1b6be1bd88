//! The family tree of sandboxes and checkpoints, and removing branches of it.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::catalog::Holding;
use crate::engine::Core;
use crate::lookup::Named;
use crate::{Engine, Error, ErrorKind, HolderKind, Result};

/// A sandbox or a checkpoint. A sandbox stays where it was made, and its checkpoints and forks descend from its head.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TreeNode {
    pub id: String,
    pub kind: HolderKind,
    pub name: Option<String>,
    /// A sandbox's state, or `sealed` or `durable`.
    pub state: String,
    /// Its nearest ancestor that still exists.
    pub origin: Option<String>,
    /// For a sandbox, the checkpoint that it last took or was rolled back to.
    pub head: Option<String>,
    /// RFC 3339, in UTC.
    pub created_at: String,
    /// The stored bytes that it was the first to need.
    pub added_bytes: u64,
    /// The stored bytes that nothing else needs.
    pub own_bytes: u64,
}

impl Engine {
    /// All that descends from `root`, or everything, oldest first.
    pub fn tree(&self, root: Option<&str>) -> Result<Vec<TreeNode>> {
        let root = root.map(|root| self.0.look_up(root)).transpose()?;
        let node = |id, kind, name, state: &str, created_at| {
            let (state, origin, head) = (state.to_owned(), None, None);
            TreeNode { id, kind, name, state, origin, head, created_at, added_bytes: 0, own_bytes: 0 }
        };
        let sandboxes = self.list().into_iter().map(|info| {
            node(info.id.to_string(), HolderKind::Sandbox, info.name, info.state.as_str(), info.created_at)
        });
        let checkpoints = self.checkpoints().into_iter().map(|info| {
            let state = info.state();
            node(info.id, HolderKind::Checkpoint, info.name, state, info.sealed_at)
        });
        let mut nodes: Vec<_> = sandboxes.chain(checkpoints).collect();
        nodes.sort_by(|a, b| a.created_at.cmp(&b.created_at));
        let (bytes, lineage) = (self.0.bytes_by_holder()?, self.0.catalog.lineage());
        if let Some(root) = root {
            let family: HashSet<_> = lineage.subtree(&root.id()).into_iter().collect();
            nodes.retain(|node| family.contains(&node.id));
        }
        for node in &mut nodes {
            let place = lineage.place(&node.id);
            (node.origin, node.head) = (place.origin, place.head);
            [node.added_bytes, node.own_bytes] = bytes.get(&node.id).copied().unwrap_or_default();
        }
        Ok(nodes)
    }

    /// Removes `root` and all that descends from it, and returns their ids. With `keep`, which must be among
    /// them, that one stays, and so do its head and the ancestors of both.
    pub fn remove_tree(&self, root: &str, keep: Option<&str>) -> Result<Vec<String>> {
        self.0.pull_all()?;
        let id_of = |reference| self.0.look_up(reference).map(|found| found.id());
        let (root_id, keep_id) = (id_of(root)?, keep.map(id_of).transpose()?);
        let mut doomed = self.0.catalog.lineage().subtree(&root_id);
        if let Some((keep, id)) = keep.zip(keep_id) {
            let path = self.0.catalog.lineage().path(&id);
            if !path.contains(&root_id) {
                return Err(Error::invalid(format!(
                    "{keep} does not descend from {root}; nothing was removed"
                )));
            }
            doomed.retain(|id| !path.contains(id));
        }
        // The youngest first, so that a failure leaves a tree that the same call can go on with.
        for id in doomed.iter().rev() {
            self.remove(id)
                .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        }
        Ok(doomed)
    }
}

impl Named {
    pub(crate) fn id(&self) -> String {
        match self {
            Self::Sandbox(sandbox) => sandbox.status().record.id.to_string(),
            Self::Checkpoint(entry) => entry.kept.checkpoint.id.to_string(),
        }
    }
}

impl Core {
    /// Each holder's added and own bytes.
    fn bytes_by_holder(&self) -> Result<HashMap<String, [u64; 2]>> {
        let (mut holdings, sizes) = (self.catalog.holdings()?, self.store.sizes()?);
        // A running sandbox only falls back to its template or checkpoint, so those come before it.
        holdings.sort_by_key(|Holding { holder, checkpoint, .. }| {
            (checkpoint.sealed_at, holder.kind == HolderKind::Sandbox)
        });
        // For each file, the first to need it, and whether another does.
        let (mut layers, mut checkpoints) = (HashMap::new(), HashMap::new());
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
}
