//! Which names have resolved to which addresses, for one guest.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

/// An answer is remembered for one to two generations.
const GENERATION: Duration = Duration::from_secs(3600);
const GENERATION_SIZE: usize = 4096;
/// Names under a wildcard can be made up without end.
const NAMES_PER_ADDRESS: usize = 256;

pub(crate) struct Names {
    /// The newer is first.
    generations: [HashMap<Ipv4Addr, BTreeSet<String>>; 2],
    begun: Instant,
    added: usize,
}

impl Names {
    pub fn new() -> Self {
        Self { generations: Default::default(), begun: Instant::now(), added: 0 }
    }

    fn rotate(&mut self) {
        self.generations[1] = std::mem::take(&mut self.generations[0]);
        self.begun = Instant::now();
        self.added = 0;
    }

    fn age(&mut self) {
        for _ in 0..(self.begun.elapsed().as_secs() / GENERATION.as_secs()).min(2) {
            self.rotate();
        }
    }

    pub fn learn(&mut self, name: &str, address: Ipv4Addr) {
        self.age();
        if self.added >= GENERATION_SIZE {
            self.rotate();
        }
        let names = self.generations[0].entry(address).or_default();
        if names.len() >= NAMES_PER_ADDRESS && !names.contains(name) {
            names.pop_first();
        }
        self.added += usize::from(names.insert(name.to_owned()));
    }

    pub fn of(&mut self, address: Ipv4Addr) -> Vec<String> {
        self.age();
        self.generations.iter().filter_map(|generation| generation.get(&address)).flatten().cloned().collect()
    }
}
