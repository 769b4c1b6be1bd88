//! The files of one mount that the kernel knows, and where each was last seen.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use forkling_protocol::volume::{Node, Place, ROOT_ID};

/// Moves by other sandboxes can leave a circle here.
const MAX_DEPTH: usize = 2048;

/// A folder's id, and a name in it.
type Name = (u64, Vec<u8>);

struct Known {
    name: Name,
    /// How often the kernel has been told of it.
    look_ups: u64,
}

#[derive(Default)]
pub struct Nodes {
    known: HashMap<u64, Known>,
    by_name: HashMap<Name, u64>,
    /// How often each file is open.
    open: HashMap<u64, u32>,
}

fn name_of(folder: u64, name: &OsStr) -> Name {
    (folder, name.as_bytes().to_vec())
}

impl Nodes {
    /// A file with no way to it gets a path that has nothing, and the host goes by its id.
    pub fn node(&self, id: u64) -> Node {
        let mut parts = Vec::new();
        let mut at = id;
        while at != ROOT_ID {
            let Some(Known { name: (folder, name), .. }) =
                self.known.get(&at).filter(|_| parts.len() < MAX_DEPTH)
            else {
                return Node { path: Vec::new().into(), id };
            };
            parts.push(&name[..]);
            at = *folder;
        }
        parts.reverse();
        Node { path: parts.join(&b'/').into(), id }
    }

    pub fn place(&self, folder: u64, name: &OsStr) -> Place {
        Place { folder: self.node(folder), name: name.as_bytes().to_vec().into() }
    }

    fn put(&mut self, id: u64, name: Name) {
        let known = self.known.entry(id).or_insert_with(|| Known { name: name.clone(), look_ups: 0 });
        let old = std::mem::replace(&mut known.name, name.clone());
        self.unname(id, &old);
        self.by_name.insert(name, id);
    }

    fn unname(&mut self, id: u64, name: &Name) {
        if self.by_name.get(name) == Some(&id) {
            self.by_name.remove(name);
        }
    }

    /// Notes that the kernel is being told of a file.
    pub fn found(&mut self, id: u64, folder: u64, name: &OsStr) {
        self.put(id, name_of(folder, name));
        self.known.entry(id).and_modify(|known| known.look_ups += 1);
    }

    pub fn forget(&mut self, id: u64, look_ups: u64) {
        let Some(known) = self.known.get_mut(&id) else { return };
        known.look_ups = known.look_ups.saturating_sub(look_ups);
        if known.look_ups == 0
            && let Some(known) = self.known.remove(&id)
        {
            self.unname(id, &known.name);
        }
    }

    pub fn renamed(&mut self, from: (u64, &OsStr), to: (u64, &OsStr), is_exchange: bool) {
        let [from, to] = [from, to].map(|(folder, name)| name_of(folder, name));
        let [moved, other] = [&from, &to].map(|name| self.by_name.get(name).copied());
        moved.into_iter().for_each(|id| self.put(id, to.clone()));
        other.into_iter().filter(|_| is_exchange).for_each(|id| self.put(id, from.clone()));
    }

    /// The open files that have this name. The kernel looks a name up just before it removes it.
    pub fn open_at(&self, folder: u64, name: &OsStr) -> Vec<u64> {
        self.by_name.get(&name_of(folder, name)).copied().into_iter().filter(|id| self.is_open(*id)).collect()
    }

    pub fn is_open(&self, id: u64) -> bool {
        self.open.contains_key(&id)
    }

    pub fn opened(&mut self, id: u64) {
        *self.open.entry(id).or_default() += 1;
    }

    /// Returns whether that was the last.
    pub fn closed(&mut self, id: u64) -> bool {
        let Some(count) = self.open.get_mut(&id) else { return false };
        *count -= 1;
        *count == 0 && self.open.remove(&id).is_some()
    }
}
