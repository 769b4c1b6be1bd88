//! Nothing acknowledged is lost, wherever the daemon or a worker dies and whichever write fails.

use std::collections::BTreeSet;
use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use forkling_engine::{FAILPOINT_VARIABLE, State};
use forkling_guest_kernel::probe::Probe;
use forkling_server::Client;
use rustix::process::{Pid, Signal, kill_process};

use crate::common::size::{by_speed, sized};
use crate::common::{Forkling, Random, eventually, has_ended, signal};
use crate::inside::beside_the_workers;
use crate::ledger::{Ledger, Step};
use crate::twin::{MIB, Twin};

fn life(ledger: &mut Ledger, client: &Client) -> Result<(), Box<dyn Error>> {
    let write = |seed| Step::Write { seed };
    ledger.create(client)?;
    let steps = [
        (0, write(60_000)),
        (0, Step::Pause),
        (0, write(3100)),
        (0, Step::Checkpoint { wait: true }),
        (0, write(1250)),
        (0, Step::Fork),
        (1, Step::Pause),
        (0, Step::RemoveCheckpoint),
        (0, Step::Remove),
        (0, Step::Collect),
    ];
    steps.into_iter().try_for_each(|(index, step)| ledger.take(client, index, step))
}

/// Lives the same life again and again, failing one step later each time, until none is left to fail.
fn fail_at_every_step(action: &str) {
    let forkling = Forkling::for_probes(&format!("failpoints-{action}"));
    let client = forkling.serve(&[]);
    client.remove(&Twin::create(&client, 128 * MIB).id).unwrap();
    let (mut steps, stride) = (Vec::new(), by_speed(sized(1, 3), 9));
    loop {
        forkling.ok(&["stop"]);
        let (mut ledger, mut daemon) = (Ledger::default(), forkling.command(&["serve", "--tied"]));
        daemon.env(FAILPOINT_VARIABLE, format!("{action}:{}", steps.len() * stride));
        let client = forkling.try_to_serve(daemon);
        let outcome = client.as_ref().map(|client| life(&mut ledger, client));
        if let (Some(client), Some(Err(error)), "error") = (&client, outcome, action) {
            assert!(error.to_string().contains("Input/output error"), "{error}");
            assert_eq!(ledger.audit(client), 0, "every sandbox ran on after: {error}");
        }
        forkling.kill_daemon();
        ledger.audit(&forkling.serve(&[]));
        ledger.close(&forkling);
        let log = forkling.logged();
        match log.lines().filter_map(|line| line.strip_prefix("failpoint: ")).nth(steps.len()) {
            Some(step) => steps.push(step.to_owned()),
            None => break,
        }
    }
    assert!(steps.len() * stride > 45, "{steps:?}");
    let kinds = Vec::from_iter(BTreeSet::from_iter(steps)).join(", ");
    let all = "collect a file, commit, create a file, go on after a commit, rename a file, sync a file, sync the folder, write a file";
    assert!(stride > 1 || kinds == all, "{kinds}");
}

#[test]
fn the_daemon_may_die_at_any_step_of_pause_checkpoint_removal_and_collection() {
    beside_the_workers(|| fail_at_every_step("kill"));
}

#[test]
fn any_of_those_steps_may_fail_and_every_sandbox_runs_on() {
    beside_the_workers(|| fail_at_every_step("error"));
}

fn random_step(ledger: &Ledger, random: &mut Random) -> Step {
    match random.below(16) {
        0..6 => Step::Write { seed: random.next() },
        6..10 => Step::Pause,
        10..12 => Step::Checkpoint { wait: random.below(2) == 0 },
        12..14 if ledger.len() < 3 => Step::Fork,
        12..14 => Step::Remove,
        14 => Step::RemoveCheckpoint,
        _ => Step::Collect,
    }
}

#[test]
fn many_kills_of_the_daemon_or_a_worker_at_random_moments_lose_nothing_acknowledged() {
    beside_the_workers(|| {
        let forkling = Forkling::for_probes("kills");
        let (mut client, mut ledger, mut random) = (forkling.serve(&[]), Ledger::default(), Random(7));
        let (mut kills, mut interrupted) = (0, 0);
        let (wanted, longest_delay) = by_speed((sized(200, 20), 80_000), (10, 2_000_000));
        while kills < wanted {
            if ledger.len() == 0 {
                ledger.create(&client).unwrap();
            }
            let (delay, is_daemon, choice) =
                (Duration::from_micros(random.below(longest_delay)), random.below(2) == 0, random.next());
            let killed = AtomicBool::new(false);
            let victims = thread::scope(|scope| {
                let killer = scope.spawn(|| {
                    thread::sleep(delay);
                    let mut victims = forkling.children();
                    victims.insert(0, client.status().pid);
                    if !is_daemon {
                        victims = Vec::from_iter(
                            victims.get(1 + Random(choice).index((victims.len() - 1).max(1))).copied(),
                        );
                    }
                    let hit = victims.first().is_some_and(|pid| {
                        kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL).is_ok()
                    });
                    killed.store(true, Ordering::Relaxed);
                    (hit, victims)
                });
                let mut random = Random(choice);
                while !killed.load(Ordering::Relaxed) {
                    let (index, step) = (random.index(ledger.len()), random_step(&ledger, &mut random));
                    if ledger.take(&client, index, step).is_err() {
                        break;
                    }
                }
                let (hit, victims) = killer.join().unwrap();
                kills += usize::from(hit);
                victims
            });
            eventually("no process was left over", || victims.iter().all(has_ended));
            if is_daemon {
                forkling.kill_daemon();
                client = forkling.serve(&[]);
            }
            interrupted += ledger.audit(&client);
        }
        assert!(interrupted > wanted / 4, "the kills hit only {interrupted} running sandboxes");
        ledger.close(&forkling);
    });
}

#[test]
fn a_guest_that_waits_for_a_page_dies_with_the_daemon_and_never_gets_zeros() {
    beside_the_workers(|| {
        let forkling = Forkling::for_probes("pending-fault");
        let client = forkling.serve(&[]);
        let mut twin = Twin::create(&client, 256 * MIB);
        let pages = by_speed(50_000, 5000);
        twin.fill(&client, 0, pages);
        let client = forkling.restart(&[]);
        let mut probe = Probe::new(client.console(&twin.id).unwrap());
        let (worker, before) = (twin.worker(&client).pid, twin.worker(&client).faults);

        let reader = thread::spawn(move || probe.checksum(0, pages));
        eventually("it was paging in", || twin.worker(&client).faults > before + 20);
        signal(client.status().pid, Signal::STOP);
        let waits = |thread: std::fs::DirEntry| {
            std::fs::read_to_string(thread.path().join("wchan"))
                .is_ok_and(|place| place.contains("userfault") || place.contains("kvm_vcpu_block"))
        };
        eventually("a fault was pending", || {
            std::fs::read_dir(format!("/proc/{worker}/task")).unwrap().flatten().any(waits)
        });
        forkling.kill_daemon();
        eventually("the worker died", || has_ended(worker));
        assert!(reader.join().unwrap().is_err());

        let client = forkling.serve(&[]);
        assert_eq!(client.inspect(&twin.id).unwrap().state, State::Interrupted);
        client.resume(&twin.id).unwrap();
        twin.check(&client, 0, pages);
    });
}
