//! However long a loop of forks or checkpoints runs, RAM and the store stay near what is live.

use forkling_engine::CheckpointOptions;
use forkling_server::Client;

use crate::common::size::{by_speed, sized};
use crate::common::{Forkling, eventually};
use crate::twin::{MIB, Twin};

/// Each round rewrites the same pages but one, so every layer stays in use for that one page.
fn stays_bounded(name: &str, mut branch: impl FnMut(&Client, &mut Twin)) {
    let forkling = Forkling::for_probes(name);
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    let (rounds, pages) = by_speed((sized(1000, 16), 16_384), (8, 6000));
    for round in 1..=rounds {
        twin.write(&client, round, pages, round);
        branch(&client, &mut twin);
        if round % (rounds / 2) == 0 {
            let limit = 3 * (pages + round) * 4096;
            eventually("RAM and the store held at most three times what is live", || {
                let usage = client.usage().unwrap();
                usage.resident_bytes <= limit && usage.stored_bytes <= limit
            });
        }
    }
    twin.check(&client, 0, pages + rounds);
    twin.check(&forkling.restart(&[]), 0, pages + rounds);
}

#[test]
#[ignore = "slow"]
fn in_a_loop_of_forks() {
    stays_bounded("fork-loop", |client, twin| client.remove(&twin.fork(client, 1)[0].id).unwrap());
}

#[test]
#[ignore = "slow"]
fn in_a_loop_that_goes_on_in_a_fork_of_each_checkpoint() {
    let mut previous = None;
    stays_bounded("checkpoint-loop", |client, twin| {
        let kept = client.checkpoint(&twin.id, &CheckpointOptions::default()).unwrap().id;
        client.remove(&twin.id).unwrap();
        twin.id = client.fork(&kept, 1).unwrap().remove(0).id.to_string();
        previous.replace(kept).inspect(|old| client.remove(old).unwrap());
    });
}
