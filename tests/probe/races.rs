//! Calls that race on one sandbox, and seals that race with the guest.

use std::sync::Barrier;
use std::thread;

use forkling_engine::{CheckpointOptions, ErrorKind, Result};
use forkling_guest_kernel::probe::{Probe, Touch};

use crate::common::size::{by_speed, sized};
use crate::common::{Forkling, Random, eventually};
use crate::twin::{MIB, Twin};

#[test]
fn racing_calls_each_succeed_or_say_that_the_sandbox_was_removed() {
    let forkling = Forkling::for_probes("racing");
    let client = &forkling.serve(&[]);
    let (mut random, mut survivors) = (Random(3), 0);
    let rounds = by_speed(sized(40, 10), 4);
    for round in 0..rounds {
        let mut twin = Twin::create(client, 128 * MIB);
        twin.write(client, 0, 200, round);
        let (is_removed, start) = (round % 2 == 0, &Barrier::new(8));
        let mut calls: Vec<_> = (0..8).map(|_| random.below(5)).collect();
        calls[random.index(8)] = if is_removed { 5 } else { 0 };
        let id = twin.id.as_str();
        let call = |which| -> Result<Option<String>> {
            start.wait();
            match which {
                0 => client.pause(id).map(|_| None),
                1 => client.resume(id).map(|_| None),
                2 => client.fork(id, 1).map(|children| Some(children[0].id.to_string())),
                3 => {
                    client.checkpoint(id, &CheckpointOptions::default()).map(|checkpoint| Some(checkpoint.id))
                }
                4 => client.console(id).map(|_| None),
                _ => client.remove(id).map(|()| None),
            }
        };
        let outcomes = thread::scope(|scope| {
            let threads: Vec<_> = calls.iter().map(|which| scope.spawn(|| call(*which))).collect();
            Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
        });
        let mut copies = Vec::from_iter((!is_removed).then(|| twin.id.clone()));
        for outcome in outcomes {
            match outcome {
                Ok(copy) => copies.extend(copy),
                Err(error) => {
                    assert!(is_removed && error.kind() == ErrorKind::NotFound, "{calls:?}: {error}")
                }
            }
        }
        for id in copies {
            let mut copy = Twin { id: id.clone(), ..twin.clone() }.fork(client, 1).remove(0);
            copy.check(client, 0, 200);
            client.remove(&id).and_then(|()| client.remove(&copy.id)).unwrap();
            survivors += 1;
        }
        assert_eq!((client.list().unwrap().len(), client.checkpoints().unwrap().len()), (0, 0));
    }
    assert!(survivors > rounds);
}

/// The probe spends most of a command's time in port accesses, and one done twice or not at all garbles it.
#[test]
fn seals_in_the_middle_of_port_access_and_of_paging_in_disturb_nothing() {
    let (span, forks) = by_speed((20_000, 25), (2000, 10));
    let forkling = Forkling::for_probes("mid-access");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.fill(&client, 0, span);
    let client = forkling.restart(&[]);
    let (id, mut probe) = (twin.id.clone(), Probe::new(client.console(&twin.id).unwrap()));
    let expected = twin.model.clone().checksum(0, span);
    thread::scope(|scope| {
        let forker =
            scope.spawn(|| Vec::from_iter((0..forks).map(|_| client.fork(&id, 1).unwrap().remove(0).id)));
        // These only read, so every child has the same pages whenever it was forked.
        for seed in (0..).take_while(|_| !forker.is_finished()) {
            let touch = Touch { seed, span, start: 0, reads: 20, writes: 0 };
            assert_eq!(probe.touch(touch).unwrap(), twin.model.touch(touch));
        }
        for child in forker.join().unwrap().into_iter().step_by(5) {
            // It may first finish its parent's command, and answer that.
            let mut probe = Probe::new(client.console(child.as_str()).unwrap());
            eventually("the child answered", || probe.checksum(0, span).is_ok_and(|sum| sum == expected));
        }
    });
}
