//! Rollback, and the tree of sandboxes and checkpoints.

use std::collections::BTreeMap;
use std::path::Path;

use forkling_emulator::{Access, EmulatedHost, Job, Share};
use forkling_engine::{Cache, CheckpointOptions, State};
use forkling_guest_kernel::probe::Touch;

use crate::common::size::{by_speed, sized};
use crate::common::{Forkling, PROGRAM, eventually};
use crate::twin::{MIB, Twin};

/// Writes pages and takes a checkpoint, which the result stands for.
fn step(forkling: &Forkling, twin: &mut Twin, name: &str) -> Twin {
    twin.write(&forkling.client(), 100 * u64::from(name.as_bytes()[0] % 8), 256, name.as_bytes()[0].into());
    Twin { id: forkling.ok(&["checkpoint", &twin.id, "--name", name]), ..twin.clone() }
}

fn go_to(forkling: &Forkling, twin: &mut Twin, checkpoint: &Twin) {
    forkling.ok(&["rollback", &twin.id, &checkpoint.id]);
    twin.model = checkpoint.model.clone();
    twin.check(&forkling.client(), 0, 1100);
}

/// Each node's name, or its kind, with that of its origin.
fn origins(forkling: &Forkling) -> String {
    let nodes = forkling.client().tree(None).unwrap();
    let names: BTreeMap<_, _> =
        nodes.iter().map(|node| (&node.id, node.name.as_deref().unwrap_or(node.kind.as_str()))).collect();
    let origin = |node: &forkling_engine::TreeNode| node.origin.as_ref().map_or("", |id| names[id]);
    Vec::from_iter(nodes.iter().map(|node| format!("{}<{}", names[&node.id], origin(node)))).join(" ")
}

#[test]
fn a_rollback_works_from_every_state_to_any_branch_and_is_durable() {
    let forkling = Forkling::for_probes("rollback");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    let [a, b] = ["a", "b"].map(|name| step(&forkling, &mut twin, name));
    go_to(&forkling, &mut twin, &a);
    let mut fork = b.fork(&client, 1).remove(0);
    let c = step(&forkling, &mut fork, "c");
    client.pause(&twin.id).unwrap();
    go_to(&forkling, &mut twin, &c);
    twin.probe(&client).crash().unwrap();
    eventually("it exited", || client.inspect(&twin.id).unwrap().state == State::Exited);
    go_to(&forkling, &mut twin, &b);

    // A checkpoint of the abandoned branch that is saved late must not become what it falls back to.
    step(&forkling, &mut twin, "d");
    go_to(&forkling, &mut twin, &a);
    eventually("all became durable", || client.checkpoints().unwrap().iter().all(|kept| kept.durable));
    forkling.kill_daemon();
    let client = forkling.serve(&[]);
    assert_eq!(client.inspect(&twin.id).unwrap().checkpoint.id, a.id);
    go_to(&forkling, &mut twin, &b);

    let wider = forkling.ok(&["create", "-t", "probe", "--cpus", "2"]);
    forkling.run(&["rollback", &wider, "a"]).refused("fork the checkpoint instead");
    let mut other = Twin::create(&client, 256 * MIB);
    other.write(&client, 0, 10, 1);
    forkling.run(&["set", &other.id, "--memory", "1G"]).refused("a probe guest keeps its size");
    forkling.run(&["rollback", &other.id, &twin.id]).refused("there is no checkpoint");
    other.check(&client, 0, 10);
}

#[test]
fn the_tree_follows_rollbacks_removals_and_restarts() {
    let forkling = Forkling::for_probes("tree");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    let [a, _, _] = ["a", "b", "c"].map(|name| step(&forkling, &mut twin, name));
    go_to(&forkling, &mut twin, &a);
    step(&forkling, &mut twin, "d");
    let mut fork = twin.fork(&client, 1).remove(0);
    let [_, f] = ["e", "f"].map(|name| step(&forkling, &mut fork, name));
    let client = forkling.restart(&[]);
    assert_eq!(origins(&forkling), "sandbox< a<sandbox b<a c<b d<a sandbox<d e<sandbox f<e");

    let drawn = forkling.ok(&["tree"]);
    let marks: Vec<_> = drawn
        .lines()
        .skip(1)
        .map(|line| line.split(|c: char| c.is_ascii_alphanumeric()).next().unwrap())
        .collect();
    assert_eq!(marks, ["● ", "○ ", "├─○ ", "│ ○ ", "└─○ ", "  ● ", "  ○ ", "  ○ "], "{drawn}");
    let nodes = client.tree(Some("b")).unwrap();
    assert_eq!(
        Vec::from_iter(nodes.iter().map(|node| (node.added_bytes / MIB, node.own_bytes / MIB))),
        [(1, 0), (1, 1)]
    );

    forkling.ok(&["rm", "d"]);
    assert_eq!(origins(&forkling), "sandbox< a<sandbox b<a c<b sandbox<a e<sandbox f<e");
    forkling.run(&["rm", "--tree", "b", "--keep", "e"]).refused("e does not descend from b");
    assert_eq!(forkling.ok(&["rm", "--tree", &twin.id, "--keep", &fork.id]).lines().count(), 2);
    forkling.kill_daemon();
    let client = forkling.serve(&[]);
    assert_eq!(origins(&forkling), "sandbox< a<sandbox sandbox<a e<sandbox f<e");
    f.fork(&client, 1)[0].check(&client, 0, 1100);
    forkling.ok(&["rm", "--tree", "a"]);
    assert_eq!(origins(&forkling), "sandbox<");
    twin.check(&client, 0, 1100);
}

#[test]
fn a_checkpoint_expires_across_a_restart_and_its_fork_stays() {
    let forkling = Forkling::for_probes("expiry");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.write(&client, 0, 50, 1);
    forkling.ok(&["checkpoint", &twin.id, "--name", "lasting", "--expire", "100years"]);
    forkling.ok(&["checkpoint", &twin.id, "--name", "brief", "--expire", "2s"]);
    let mut fork = twin.fork(&client, 1).remove(0);
    let client = forkling.restart(&[]);
    eventually("it expired", || client.checkpoints().unwrap().len() == 1);
    assert_eq!(origins(&forkling), "sandbox< lasting<sandbox sandbox<lasting");
    fork.check(&client, 0, 50);
}

/// In the long form, a trunk of 1,000, and from every tenth of its nodes a branch of 90: 10,000 in all.
#[test]
fn many_checkpoints_stay_small_survive_a_restart_and_verify() {
    const DIRTY: u64 = 4;
    let (knots, branch, span) = by_speed(sized((100, 90, 16_384), (5, 20, 2048)), (3, 10, 1024));
    let total = knots * (10 + branch);
    let forkling = Forkling::for_probes("ten-thousand");
    let client = forkling.serve(&[]);
    let (mut twin, mut count) = (Twin::create(&client, 128 * MIB), 0);
    let before = client.usage().unwrap().stored_bytes;
    let mut grow = |twin: &mut Twin, steps| {
        for _ in 0..steps {
            count += 1;
            // Scattered, and incompressible.
            (0..DIRTY).for_each(|page| twin.write(&client, (count * DIRTY + page) * 7919 % span, 1, count));
            client.checkpoint(&twin.id, &CheckpointOptions::default()).unwrap();
        }
        Twin { id: client.checkpoints().unwrap().pop().unwrap().id, ..twin.clone() }
    };
    let mut samples = Vec::new();
    for place in 0..knots {
        let knot = grow(&mut twin, 10);
        samples.extend(Some(grow(&mut twin, branch)).filter(|_| place % 33 == 0));
        client.rollback(&twin.id, &knot.id).unwrap();
        twin.model = knot.model;
    }

    let client = forkling.restart(&[]);
    let (nodes, catalog) = (client.tree(None).unwrap(), forkling.home.path().join("catalog.sqlite"));
    let mut depths = BTreeMap::new();
    for node in &nodes {
        depths.insert(&node.id, node.origin.as_ref().map_or(0, |origin| depths[origin] + 1));
    }
    assert_eq!((nodes.len() as u64, depths.into_values().max()), (total + 1, Some(knots * 10 + branch)));
    let stored = client.usage().unwrap().stored_bytes - before + catalog.metadata().unwrap().len();
    println!("{} bytes a node", stored / total);
    assert!(stored <= total * (2 * DIRTY * 4096 + (32 << 10)), "{} bytes a node", stored / total);
    assert!(forkling.ok(&["verify"]).ends_with("all is sound"));
    assert!(forkling.ok(&["tree"]).lines().all(|line| line.len() < 120));
    twin.touch(&client, Touch { seed: 1, span, start: 0, reads: span, writes: 0 });
    samples.iter().for_each(|sample| sample.fork(&client, 1)[0].check(&client, 0, span));
}

mod long {
    use super::*;

    /// It embeds the engine, so all of it runs where Linux guests can.
    #[test]
    fn the_example_of_the_library_runs() {
        let (cache, programs) = (Cache::from_env().unwrap(), Path::new(PROGRAM).parent().unwrap());
        crate::inside::load_libraries_of_forkling();
        let job = Job {
            init: Some(PROGRAM.into()),
            program: Some(programs.join("examples/library")),
            environment: vec![("FORKLING_CACHE".into(), cache.path().display().to_string())],
            shares: [programs, cache.path()]
                .map(|path| Share { path: path.into(), access: Access::Read })
                .to_vec(),
            ..Job::default()
        };
        let mut host = EmulatedHost::start(&cache.kernel().unwrap(), 3 << 30, &job, None).unwrap();
        let output = Vec::from_iter(std::iter::from_fn(|| host.next_line())).join("\n");
        assert!(output.ends_with("Removed: /root/notes\nafter the rollback: precious"), "{output}");
        assert_eq!(host.wait().unwrap(), 0);
    }
}
