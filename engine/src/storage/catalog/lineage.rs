//! Where each sandbox and checkpoint comes from, and the processor time that it and its family have used.
//!
//! All of it is kept in RAM, and what has changed goes to disk with the catalog's next write, so a checkpoint
//! has its place from the moment it is sealed. Nodes that a crash leaves without an owner are dropped at the next start.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use rusqlite::{Connection, Result, ToSql, params};
use serde::{Deserialize, Serialize};

use super::HEARD;
use super::records::span_micros;
use super::rows::{duration, number, query};
use crate::util::now_ms;

#[derive(Default)]
pub(crate) struct Lineage {
    nodes: HashMap<String, Node>,
    budgets: HashMap<String, Budget>,
    /// Ids of nodes and budgets that differ from their rows.
    changed: HashSet<String>,
}

#[derive(Clone, Default)]
pub(crate) struct Place {
    pub origin: Option<String>,
    /// What a sandbox's next checkpoint or fork descends from, if not from the sandbox itself.
    pub head: Option<String>,
    pub cpu: Duration,
    /// The sandbox that the budget was given to, which may be gone.
    budget: Option<String>,
}

#[derive(Default)]
struct Node {
    place: Place,
    /// The nodes that have this one as their origin or head.
    dependants: HashSet<String>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Budget {
    pub limit: Duration,
    pub spent: Duration,
    /// When its limit was last set, so that of two daemons the later one's stands.
    set_ms: u64,
    members: usize,
}

/// What a sandbox or checkpoint takes along to another daemon.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CpuUse {
    used: Duration,
    budget: Option<SharedBudget>,
}

#[derive(Clone, Serialize, Deserialize)]
struct SharedBudget {
    id: String,
    limit: Duration,
    spent: Duration,
    set_ms: u64,
}

impl CpuUse {
    pub fn limit(&self) -> Option<Duration> {
        self.budget.as_ref().map(|budget| budget.limit)
    }
}

/// The kind of the documents that hold each budget's `set_ms`.
const SET_AT: &str = "budget set";

impl Budget {
    pub fn is_spent(&self) -> bool {
        self.spent >= self.limit
    }
}

impl Lineage {
    pub fn place(&self, id: &str) -> Place {
        self.nodes.get(id).map(|node| node.place.clone()).unwrap_or_default()
    }

    pub fn has(&self, id: &str) -> bool {
        self.nodes.contains_key(id)
    }

    pub fn budget(&self, id: &str) -> Option<Budget> {
        self.budgets.get(self.nodes.get(id)?.place.budget.as_ref()?).copied()
    }

    /// `id` and all that descends from it, each before its descendants.
    pub fn subtree(&self, id: &str) -> Vec<String> {
        let mut all = vec![id.to_owned()];
        let mut next = 0;
        while let Some(id) = all.get(next).cloned() {
            let dependants = self.nodes.get(&id).into_iter().flat_map(|node| &node.dependants);
            let is_child = |other: &&String| self.nodes[*other].place.origin.as_ref() == Some(&id);
            all.extend(dependants.filter(is_child).cloned());
            next += 1;
        }
        all
    }

    /// `id`, its head, and the ancestors of both.
    pub fn path(&self, id: &str) -> HashSet<String> {
        [id.to_owned()]
            .into_iter()
            .chain(self.place(id).head)
            .flat_map(|start| self.upwards(&start))
            .collect()
    }

    /// Adds a fork or a checkpoint of `source`, or else a root.
    pub fn add(&mut self, id: &str, source: Option<&str>) {
        let source = source.and_then(|source| self.nodes.get_key_value(source));
        let origin = source.map(|(source, node)| node.place.head.as_ref().unwrap_or(source).clone());
        let budget = source.and_then(|(_, node)| node.place.budget.clone());
        self.nodes.insert(id.to_owned(), Node::default());
        self.edit(id, |place| (place.origin, place.budget) = (origin, budget));
    }

    /// Puts what another daemon made under the first of `ancestors` that is here.
    pub fn add_under<'a>(&mut self, id: &str, ancestors: impl IntoIterator<Item = &'a String>) {
        let origin = ancestors.into_iter().find(|other| *other != id && self.has(other)).cloned();
        let is_new = !self.has(id);
        self.nodes.entry(id.to_owned()).or_default();
        // A damaged record could make a circle.
        let is_below = |origin: &String| !is_new && self.upwards(origin).any(|above| above == id);
        if is_new
            || origin
                .as_ref()
                .is_some_and(|origin| self.place(id).origin != Some(origin.clone()) && !is_below(origin))
        {
            self.edit(id, |place| place.origin = origin);
        }
    }

    /// `id`, and then its ancestors.
    pub fn upwards(&self, id: &str) -> impl Iterator<Item = String> + use<'_> {
        std::iter::successors(Some(id.to_owned()), |id| self.nodes.get(id)?.place.origin.clone())
    }

    /// Gives nothing for one that has used no time and has no budget.
    pub fn cpu_use(&self, id: &str) -> Option<CpuUse> {
        let Place { cpu: used, budget: of, .. } = self.place(id);
        let budget = of.zip(self.budget(id)).map(|(id, Budget { limit, spent, set_ms, .. })| SharedBudget {
            id,
            limit,
            spent,
            set_ms,
        });
        (!used.is_zero() || budget.is_some()).then_some(CpuUse { used, budget })
    }

    /// Goes on from what another daemon has counted.
    pub fn adopt_cpu_use(&mut self, id: &str, CpuUse { used, budget }: &CpuUse) {
        self.edit(id, |place| {
            place.cpu = place.cpu.max(*used);
            place.budget = budget.as_ref().map(|budget| budget.id.clone());
        });
        if let Some(theirs) = budget
            && let Some(own) = self.budgets.get_mut(&theirs.id)
        {
            own.spent = own.spent.max(theirs.spent);
            if theirs.set_ms >= own.set_ms {
                (own.limit, own.set_ms) = (theirs.limit, theirs.set_ms);
            }
        }
    }

    /// All that the budget of `id` covers.
    pub fn covered_with(&self, id: &str) -> Vec<String> {
        let Some(budget) = self.place(id).budget else { return Vec::new() };
        let covered = self.nodes.iter().filter(|(_, node)| node.place.budget.as_ref() == Some(&budget));
        covered.map(|(id, _)| id.clone()).collect()
    }

    pub fn move_head(&mut self, sandbox: &str, checkpoint: &str) {
        let head = self.nodes.contains_key(checkpoint).then(|| checkpoint.to_owned());
        self.edit(sandbox, |place| place.head = head);
    }

    /// What descended from it moves up to its origin.
    pub fn remove(&mut self, id: &str) {
        let Some(Node { place: Place { origin, .. }, dependants }) = self.nodes.get(id) else { return };
        let origin = origin.clone();
        let dependants = dependants.clone();
        for other in dependants {
            self.edit(&other, |place| {
                for link in [&mut place.origin, &mut place.head] {
                    if link.as_deref() == Some(id) {
                        *link = origin.clone().filter(|origin| *origin != other);
                    }
                }
            });
        }
        self.edit(id, |place| *place = Place::default());
        self.nodes.remove(id);
    }

    pub fn charge(&mut self, sandbox: &str, time: Duration) {
        let Some(Node { place, .. }) = self.nodes.get_mut(sandbox).filter(|_| !time.is_zero()) else {
            return;
        };
        place.cpu += time;
        if let Some(budget) = place.budget.as_ref().and_then(|id| self.budgets.get_mut(id)) {
            budget.spent += time;
        }
        self.changed.extend(place.budget.clone().into_iter().chain([sandbox.to_owned()]));
    }

    /// Changes or lifts the budget that covers `id`, or else gives it and its descendants one. Fails with a
    /// descendant that has a budget of its own.
    pub fn limit(&mut self, id: &str, limit: Option<Duration>) -> Result<(), String> {
        match (self.place(id).budget, limit) {
            (None, None) => {}
            (Some(budget), Some(limit)) => {
                let own = self.budgets.entry(budget.clone()).or_default();
                (own.limit, own.set_ms) = (limit, now_ms().max(own.set_ms + 1));
                self.changed.insert(budget);
            }
            (Some(_), None) => {
                for member in self.covered_with(id) {
                    self.edit(&member, |place| place.budget = None);
                }
            }
            (None, Some(limit)) => {
                let family = self.subtree(id);
                if let Some(other) = family.iter().find(|member| self.budget(member).is_some()) {
                    return Err(other.clone());
                }
                for member in &family {
                    self.edit(member, |place| place.budget = Some(id.to_owned()));
                }
                self.budgets
                    .entry(id.to_owned())
                    .and_modify(|budget| (budget.limit, budget.set_ms) = (limit, now_ms()));
            }
        }
        Ok(())
    }

    /// Every change to a node's links goes through here, which keeps their other ends in step.
    fn edit(&mut self, id: &str, change: impl FnOnce(&mut Place)) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        let old = node.place.clone();
        change(&mut node.place);
        let new = node.place.clone();
        self.link(id, &old, &new);
        self.changed.extend([Some(id.to_owned()), old.budget, new.budget].into_iter().flatten());
    }

    fn link(&mut self, id: &str, old: &Place, new: &Place) {
        for target in old.origin.iter().chain(&old.head) {
            self.nodes.get_mut(target).map(|node| node.dependants.remove(id));
        }
        for target in new.origin.iter().chain(&new.head) {
            self.nodes.get_mut(target).map(|node| node.dependants.insert(id.to_owned()));
        }
        if let Some(budget) = &new.budget {
            self.budgets.entry(budget.clone()).or_default().members += 1;
        }
        if let Some(id) = &old.budget
            && let Some(budget) = self.budgets.get_mut(id)
        {
            budget.members -= 1;
            if budget.members == 0 {
                self.budgets.remove(id);
            }
        }
    }

    pub(super) fn load(connection: &Connection) -> Result<Self> {
        let statement = "SELECT *, CAST(coalesce(json, 0) AS INTEGER) set_ms FROM budgets \
                         LEFT JOIN documents ON kind = ? AND key = id";
        let budgets = query(connection, statement, [SET_AT], |row| {
            let set_ms = number(row, "set_ms")?;
            let limit = duration(row, "cpu_limit")?;
            Ok((row.get("id")?, Budget { limit, spent: duration(row, "cpu_spent")?, set_ms, members: 0 }))
        })?;
        let places: Vec<(String, Place)> = query(connection, "SELECT * FROM lineage", [], |row| {
            let origin = row.get("origin")?;
            let head = row.get("head")?;
            let budget = row.get("budget")?;
            Ok((row.get("id")?, Place { origin, head, budget, cpu: duration(row, "cpu")? }))
        })?;
        let mut lineage = Self { budgets: budgets.into_iter().collect(), ..Self::default() };
        for (id, place) in &places {
            lineage.nodes.insert(id.clone(), Node { place: place.clone(), ..Node::default() });
        }
        places.iter().for_each(|(id, place)| lineage.link(id, &Place::default(), place));

        let statement = "SELECT id FROM sandboxes UNION ALL SELECT checkpoint FROM kept \
                         UNION ALL SELECT substr(key, instr(key, '/') + 1) FROM documents WHERE kind = ?";
        let owners = HashSet::<String>::from_iter(query(connection, statement, [HEARD], |row| row.get(0))?);
        places.iter().filter(|(id, _)| !owners.contains(id)).for_each(|(id, _)| lineage.remove(id));
        Ok(lineage)
    }

    /// Writes what has changed, and returns that for [`Self::unsave`] in case the transaction fails.
    pub(super) fn save(&mut self, connection: &Connection) -> Result<HashSet<String>> {
        let run = |statement, values: &[&dyn ToSql]| connection.prepare_cached(statement)?.execute(values);
        for id in &self.changed {
            if let Some(Node { place: Place { origin, head, cpu, budget }, .. }) = self.nodes.get(id) {
                let values = params![id, origin, head, span_micros(*cpu), budget];
                run("REPLACE INTO lineage VALUES (?, ?, ?, ?, ?)", values)?;
            } else {
                run("DELETE FROM lineage WHERE id = ?", params![id])?;
            }
            if let Some(Budget { limit, spent, set_ms, .. }) = self.budgets.get(id) {
                let values = params![id, span_micros(*limit), span_micros(*spent)];
                run("REPLACE INTO budgets VALUES (?, ?, ?)", values)?;
                run("REPLACE INTO documents VALUES (?, ?, ?)", params![SET_AT, id, set_ms.to_string()])?;
            } else if run("DELETE FROM budgets WHERE id = ?", params![id])? > 0 {
                run("DELETE FROM documents WHERE kind = ? AND key = ?", params![SET_AT, id])?;
            }
        }
        Ok(std::mem::take(&mut self.changed))
    }

    pub(super) fn unsave(&mut self, ids: HashSet<String>) {
        self.changed.extend(ids);
    }
}
