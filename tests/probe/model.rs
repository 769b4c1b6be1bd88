//! Random trees of every operation, with interrupts on. Each sandbox must have exactly its own memory and disk.

use forkling_engine::CheckpointOptions;
use forkling_guest_kernel::probe::Touch;
use forkling_server::Client;

use crate::common::size::{by_speed, sized};
use crate::common::{Forkling, Random, eventually};
use crate::inside::in_emulated_host;
use crate::twin::{MIB, Twin};
use crate::warm::kill_cached_workers;

/// The part of the arena that the trees work in. It is small so that their writes overlap, and large enough
/// for a write that is sealed as large ones are.
const SPAN: u64 = 10_000;
const DISK_SPAN: u64 = 1500;

struct Tree<'a> {
    forkling: Forkling,
    options: &'a [&'a str],
    client: Client,
    random: Random,
    sandboxes: Vec<Twin>,
    checkpoints: Vec<Twin>,
}

impl Tree<'_> {
    /// Half the steps go to the newest sandbox, which makes the tree deep as well as wide.
    fn pick(&mut self) -> usize {
        let count = self.sandboxes.len();
        if self.random.below(2) == 0 { count - 1 } else { self.random.index(count) }
    }

    fn work(&mut self, index: usize) {
        let (twin, random, client) = (&mut self.sandboxes[index], &mut self.random, &self.client);
        let longest = [4, 4, 100, 100, 2000, SPAN][random.index(6)];
        let count = 1 + random.below(longest);
        let first = random.below(SPAN - count + 1);
        let moved = count.min(DISK_SPAN / 2);
        match random.below(12) {
            0..3 => twin.write(client, first, count, random.next()),
            3 => twin.zero(client, first, count),
            4..8 => {
                // Few seeds, so that starts repeat and the daemon comes to expect their pages.
                let (seed, reads, writes) = (random.below(2), random.below(300), random.below(200));
                twin.touch(client, Touch { seed, span: SPAN, start: 0, reads, writes });
            }
            8..10 => twin.save(client, first, moved, random.below(DISK_SPAN - moved)),
            10 => twin.load(client, first, moved, random.below(DISK_SPAN - moved)),
            _ => twin.check(client, first, count),
        }
    }

    fn add(&mut self, source: &Twin) {
        let children = source.fork(&self.client, 1 + self.random.index(2));
        self.sandboxes.extend(children);
        while self.sandboxes.len() > by_speed(8, 4) {
            let mut gone = self.sandboxes.remove(self.random.index(self.sandboxes.len()));
            self.check(&mut gone);
            self.client.remove(&gone.id).unwrap();
        }
        // Mostly the next start is to find a standby.
        if self.random.below(4) > 0 {
            eventually("a standby was made", || self.client.caches().unwrap().standbys > 0);
        }
    }

    fn step(&mut self) {
        let index = self.pick();
        let twin = self.sandboxes[index].clone();
        let checkpoint = self.checkpoints[self.random.index(self.checkpoints.len())].clone();
        match self.random.below(40) {
            0..16 => self.work(index),
            16..22 => self.add(&twin),
            22..24 => self.add(&checkpoint),
            24..27 => {
                let id = self.client.checkpoint(&twin.id, &CheckpointOptions::default()).unwrap().id;
                self.checkpoints.push(Twin { id, ..twin });
            }
            27..30 => {
                self.client.rollback(&twin.id, &checkpoint.id).unwrap();
                self.sandboxes[index].model = checkpoint.model;
            }
            30..35 => drop(self.client.pause(&twin.id).unwrap()),
            35..37 => drop(self.client.resume(&twin.id).unwrap()),
            37 => drop(self.client.collect().unwrap()),
            38 => drop(kill_cached_workers(&self.forkling)),
            _ => self.client = self.forkling.restart(self.options),
        }
    }

    fn check(&self, twin: &mut Twin) {
        twin.ping(&self.client);
        twin.check(&self.client, 0, SPAN + 600);
        twin.load(&self.client, 0, DISK_SPAN, 0);
        twin.check(&self.client, 0, DISK_SPAN);
    }
}

fn random_tree(seed: u64, steps: usize, options: &[&str]) {
    let forkling = Forkling::for_probes(&format!("tree-{seed}"));
    let client = forkling.serve(options);
    let mut first = Twin::create(&client, 128 * MIB);
    first.turn_interrupts_on(&client);
    first.fill(&client, 0, SPAN / 2);
    let id = client.checkpoint(&first.id, &CheckpointOptions::default()).unwrap().id;
    let checkpoints = vec![Twin { id, ..first.clone() }];
    let mut tree =
        Tree { forkling, options, client, random: Random(seed), sandboxes: vec![first], checkpoints };
    (0..steps).for_each(|_| tree.step());
    for mut twin in std::mem::take(&mut tree.sandboxes) {
        tree.check(&mut twin);
        let is_lazy = twin.worker(&tree.client).lazy;
        assert_eq!(is_lazy, options.is_empty(), "`forkling doctor` says how to allow lazy paging");
    }
}

#[test]
fn every_sandbox_in_a_random_tree_has_its_own_memory_and_disk() {
    (1..=by_speed(sized(12, 2), 1)).for_each(|seed| random_tree(seed, by_speed(200, 60), &[]));
}

#[test]
#[ignore = "slow"]
fn the_same_holds_without_userfaultfd() {
    (21..=by_speed(sized(24, 21), 21)).for_each(|seed| random_tree(seed, by_speed(150, 40), &["--eager"]));
}

/// There KVM has nested paging, and so maps pages ahead.
#[test]
#[ignore = "slow"]
fn the_same_holds_on_the_emulated_host() {
    in_emulated_host(
        |_| (),
        |_| (31..=sized(33, 31)).for_each(|seed| random_tree(seed, sized(200, 30), &[])),
    );
}
