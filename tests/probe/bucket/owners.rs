//! One daemon runs a sandbox at a time.

use std::sync::Barrier;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use forkling_engine::{ErrorKind, State};
use rustix::process::Signal;

use super::Machine;
use crate::common::s3::S3;
use crate::common::size::{by_speed, sized};
use crate::common::{eventually, signal};
use crate::twin::Twin;

#[test]
fn of_two_racing_resumes_one_wins_and_no_pause_is_lost() {
    let s3 = S3::start();
    let machines = Machine::pair(&s3, "race");
    let mut twin = machines[0].paused(100);
    for round in 0..by_speed(sized(20, 5), 3) {
        // Both know the present state, so neither has a head start.
        machines.iter().for_each(|machine| _ = machine.inspect(&twin.id).unwrap());
        let start = Barrier::new(2);
        let resume = |machine: &Machine| (start.wait(), machine.resume(&twin.id)).1;
        let outcomes = thread::scope(|scope| {
            machines
                .each_ref()
                .map(|machine| scope.spawn(|| resume(machine)))
                .map(|racer| racer.join().unwrap())
        });
        let (winner, loser) = match &outcomes {
            [Ok(_), Err(error)] if error.kind() == ErrorKind::Conflict => (&machines[0], &machines[1]),
            [Err(error), Ok(_)] if error.kind() == ErrorKind::Conflict => (&machines[1], &machines[0]),
            _ => panic!("{outcomes:#?}"),
        };
        assert!(
            loser.inspect(&twin.id).unwrap().daemon.is_some()
                && loser.forkling.ok(&["ls"]).contains("elsewhere")
        );
        for command in ["resume", "pause", "fork", "rm"] {
            loser.forkling.run(&[command, &twin.id]).refused("is running on the daemon");
        }
        twin.write(winner, round * 10, 20, round + 2);
        winner.pause(&twin.id).unwrap();
    }
    twin.check(&machines[1], 0, 300);
}

/// Has `b` take the sandbox once `a`'s lease has run out. Returns the sandbox as `b` paused it.
fn take_over(b: &Machine, mut acknowledged: Twin) -> Twin {
    eventually("the lease ran out", || b.inspect(&acknowledged.id).unwrap().state == State::Interrupted);
    b.forkling.run(&["fork", &acknowledged.id]).refused("interrupted");
    b.resume(&acknowledged.id).unwrap();
    acknowledged.write(b, 50, 100, 3);
    b.pause(&acknowledged.id).unwrap();
    acknowledged
}

/// The new owner's state stands, and the old one's is a checkpoint that both can fork.
fn check_both_states(a: &Machine, b: &Machine, mut theirs: Twin, ours: Twin) {
    let mut rescued = None;
    eventually("the old owner's state was kept", || {
        rescued = b.checkpoints().unwrap().pop();
        rescued.is_some()
    });
    let name = rescued.unwrap().name.unwrap();
    assert!(name.starts_with("rescued-") && a.forkling.logged().contains(&name));
    Twin { id: name, ..ours }.fork(b, 1)[0].check(b, 0, 300);
    theirs.check(a, 0, 300);
}

#[test]
fn a_cut_off_owner_runs_on_and_cannot_overwrite_a_new_owner() {
    let s3 = S3::with_times(12, 3600);
    let [a, b] = Machine::pair(&s3, "cut-off");
    let (acknowledged, mut untaken) = (a.paused(100), a.paused(10));
    let mut ours = acknowledged.clone();
    ours.write(&a, 0, 200, 2);
    untaken.write(&a, 0, 20, 2);
    a.line.is_cut.store(true, SeqCst);

    let theirs = take_over(&b, acknowledged);
    ours.write(&a, 100, 20, 4);
    untaken.write(&a, 10, 20, 4);

    a.line.is_cut.store(false, SeqCst);
    check_both_states(&a, &b, theirs, ours);
    assert_eq!(a.inspect(&untaken.id).unwrap().state, State::Running);
    a.pause(&untaken.id).unwrap();
    untaken.check(&b, 0, 30);
}

#[test]
fn an_owner_that_was_frozen_finds_out_and_overwrites_nothing() {
    let s3 = S3::with_times(12, 3600);
    let [a, b] = Machine::pair(&s3, "frozen");
    let acknowledged = a.paused(100);
    let mut ours = acknowledged.clone();
    ours.write(&a, 0, 200, 2);
    // On the emulated host, the daemon proper is inside QEMU.
    let daemon = if a.forkling.host == "native" { a.status().pid } else { a.forkling.children()[0] };
    signal(daemon, Signal::STOP);
    let theirs = take_over(&b, acknowledged);
    signal(daemon, Signal::CONT);
    check_both_states(&a, &b, theirs, ours);
}

#[test]
fn a_daemon_that_crashed_takes_its_own_sandboxes_back_at_once() {
    let s3 = S3::start();
    let [a, b] = Machine::pair(&s3, "crashed");
    let mut twin = a.paused(100);
    twin.clone().write(&a, 0, 50, 2);
    a.forkling.kill_daemon();
    let client = a.forkling.serve(&[]);
    assert_eq!(client.inspect(&twin.id).unwrap().state, State::Interrupted);
    client.resume(&twin.id).unwrap();
    twin.write(&client, 90, 20, 3);
    client.pause(&twin.id).unwrap();
    twin.check(&b, 0, 200);
}

#[test]
fn a_drain_uploads_what_an_interrupted_guest_had_synced() {
    let s3 = S3::start();
    let [a, b] = Machine::pair(&s3, "drain-synced");
    let mut twin = a.paused(100);
    twin.save(&a, 0, 10, 0);
    a.forkling.kill_daemon();
    a.forkling.serve(&[]);
    a.forkling.ok(&["drain"]);
    drop(a);

    let name = b.checkpoints().unwrap().pop().unwrap().name.unwrap();
    assert!(name.starts_with("disk-"), "{name}");
    let mut booted = Twin { id: name, model: twin.model.rebooted(), ..twin }.fork(&b, 1).remove(0);
    booted.load(&b, 4096, 10, 0);
    booted.check(&b, 4096, 10);
}
