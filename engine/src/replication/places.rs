//! Gives what other daemons made its place in the tree, though records come in any order.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::cluster::Entry;
use crate::storage::Catalog;
use crate::util::uptime;

/// An origin that has not come by then was removed.
const PATIENCE: Duration = Duration::from_secs(600);

pub(super) struct Places {
    catalog: Arc<Catalog>,
    /// Those whose origin or head is missing, by id, each with the time at which it came.
    unsettled: Mutex<HashMap<String, (Arc<Entry>, Duration)>>,
}

impl Places {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog, unsettled: Mutex::default() }
    }

    /// Adds, moves or removes the node `id`.
    pub fn follow(&self, id: &str, entry: Option<&Arc<Entry>>) {
        let mut unsettled = self.unsettled.lock();
        unsettled.remove(id);
        let mut lineage = self.catalog.lineage();
        let Some(entry) = entry.filter(|entry| !entry.body.is_removed()) else { return lineage.remove(id) };
        lineage.add_under(id, entry.lineage());
        if let Some(head) = &entry.head {
            lineage.move_head(id, head);
        }
        if entry.origin.iter().chain(&entry.head).any(|other| !lineage.has(other)) {
            unsettled.insert(id.to_owned(), (entry.clone(), uptime()));
        }
    }

    /// Links up those whose origins and heads have come since.
    pub fn settle(&self) {
        let mut unsettled = self.unsettled.lock();
        let (mut lineage, now) = (self.catalog.lineage(), uptime());
        unsettled.retain(|id, (entry, came)| {
            if !lineage.has(id) {
                return false;
            }
            lineage.add_under(id, entry.lineage());
            if let Some(head) =
                entry.head.as_ref().filter(|head| lineage.has(head) && lineage.place(id).head.is_none())
            {
                lineage.move_head(id, head);
            }
            now - *came < PATIENCE && entry.origin.iter().chain(&entry.head).any(|other| !lineage.has(other))
        });
    }
}
