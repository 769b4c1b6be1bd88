//! A daemon dies, or is cut off.

use std::sync::atomic::Ordering::SeqCst;

use forkling_engine::{CheckpointOptions, EventOptions, State};
use rustix::process::Signal;

use super::{ask, metric};
use crate::common::fleet::{Fleet, Member, is_ready};
use crate::common::s3::S3;
use crate::common::{eventually, signal};
use crate::twin::{MIB, Twin};

const LEASE: u32 = 9;

/// A running sandbox as it is at its recovery point in the bucket, and that point's id. The guest has gone on since.
fn saved_and_gone_on(member: &Member) -> (Twin, String) {
    let mut twin = Twin::create(member, 128 * MIB);
    twin.write(member, 0, 100, 1);
    member.pause(&twin.id).unwrap();
    let point = member.resume(&twin.id).unwrap().checkpoint.id;
    twin.clone().write(member, 0, 50, 2);
    (twin, point)
}

#[test]
fn a_lost_daemons_sandboxes_come_back_from_the_bucket_and_the_caller_is_told_once() {
    let fleet = Fleet::on(S3::with_times(LEASE, 3600), "lost");
    let [a, b, c] = fleet.members(&[]);
    let [(mut asked_for, point), (mut unasked, _), (mut resumed, _)] =
        [(); 3].map(|()| saved_and_gone_on(&a));
    let mut durable = CheckpointOptions::default();
    durable.wait = true;
    let mut other = Twin::create(&a, 128 * MIB);
    other.write(&a, 0, 30, 3);
    let key = format!("records/sandboxes/{}", other.id);
    let kept = Twin { id: a.checkpoint(&other.id, &durable).unwrap().id, ..other.clone() };
    // As if it had written one more record, and died before it announced that.
    let (record, unannounced) = (fleet.s3.bucket.get(&key, 1 << 20).unwrap().unwrap().0, "0".repeat(20));
    let [key, record] =
        [key, String::from_utf8(record).unwrap()].map(|it| it.replace(&other.id, &unannounced));
    fleet.s3.bucket.put(&key, record.into()).unwrap();
    drop(a);

    // It waits for the lease to run out.
    let told = b.console(&asked_for.id).unwrap_err().to_string();
    assert!(told.contains(&format!("went back to its recovery point {point}")), "{told}");
    asked_for.check(&c, 0, 200);
    kept.fork(&b, 1)[0].check(&c, 0, 40);

    let recoveries = || metric(&b, "recoveries_total") + metric(&c, "recoveries_total");
    eventually("the others came back", || recoveries() >= 5);
    let listed = b.list().unwrap();
    assert_eq!(Vec::from_iter(listed.iter().map(|info| info.state)), [State::Running; 6], "with the fork");
    assert_eq!(recoveries(), 5);
    b.resume(&unannounced).unwrap();
    Twin { id: unannounced, ..kept }.check(&b, 0, 40);
    assert!(c.inspect(&unasked.id).unwrap().reason.unwrap().contains("its daemon was lost"));
    let connect =
        |any: &Member| ask(any, &format!("POST /sandboxes/{}/connect", unasked.id), r#"{"timeout": 60}"#).0;
    assert_eq!([connect(&b), connect(&c)], [409, 200]);
    unasked.check(&b, 0, 200);
    assert!(b.resume(&resumed.id).unwrap().reason.unwrap().contains("its daemon was lost"));
    resumed.check(&c, 0, 200);
    let events = c.events(&EventOptions::default()).unwrap();
    assert_eq!(
        events.iter().filter(|it| it.reason.as_ref().is_some_and(|why| why.contains(&point))).count(),
        1
    );
}

#[test]
fn a_daemon_that_is_back_at_once_brings_its_own_sandboxes_back() {
    let fleet = Fleet::new("crash");
    let [a, b] = &fleet.members(&[]);
    let (mut twin, point) = saved_and_gone_on(a);
    a.forkling.kill_daemon();
    a.start_again();
    assert!(b.console(&twin.id).unwrap_err().to_string().contains(&point));
    twin.check(b, 0, 200);
}

#[test]
#[ignore = "slow"]
fn a_daemon_that_has_lost_only_the_store_keeps_its_sandboxes_and_serves_them() {
    let fleet = Fleet::on(S3::with_times(LEASE, 3600), "no-store");
    let [a, b] = &fleet.members(&[]);
    let mut twin = Twin::create(a, 128 * MIB);
    let (mut paused, _) = saved_and_gone_on(a);
    paused.model.write(0, 50, 2);
    a.pause(&paused.id).unwrap();
    assert_eq!(b.list().unwrap().len(), 2);
    a.line.is_cut.store(true, SeqCst);
    eventually("its lease had long run out", || {
        twin.write(b, 0, 10, 1);
        let leases = fleet.s3.bucket.list("daemons").unwrap();
        let times = || leases.iter().map(|lease| lease.written_at);
        times().max().unwrap().duration_since(times().min().unwrap()).unwrap().as_secs()
            > u64::from(LEASE) + 3
    });
    assert_eq!(b.runner_of(&twin.id), a.name);
    assert_eq!(a.runner_of(&Twin::create(a, 128 * MIB).id), b.name);
    paused.check(b, 0, 200);
    a.line.is_cut.store(false, SeqCst);
    twin.check(b, 0, 20);
}

#[test]
#[ignore = "slow"]
fn a_frozen_owner_that_wakes_overwrites_nothing() {
    let fleet = Fleet::on(S3::with_times(LEASE, 3600), "frozen-owner");
    let [a, b] = &fleet.members(&[]);
    let (mut twin, _) = saved_and_gone_on(a);
    // On the emulated host, the daemon proper is inside QEMU.
    let daemon = if a.forkling.host == "native" { a.status().pid } else { a.forkling.children()[0] };
    signal(daemon, Signal::STOP);
    eventually("it came back elsewhere", || b.daemons().unwrap()[0].running == 1);
    b.resume(&twin.id).unwrap();
    twin.write(b, 20, 100, 3);
    signal(daemon, Signal::CONT);
    eventually("the old owner's state was kept", || !b.checkpoints().unwrap().is_empty());
    twin.check(a, 0, 200);
    a.pause(&twin.id).unwrap();
    twin.check(a, 0, 200);
    assert_eq!(a.runner_of(&twin.id), b.name);
}

#[test]
#[ignore = "slow"]
fn through_an_outage_of_the_store_running_guests_are_served_and_none_goes_back() {
    let fleet = Fleet::on(S3::with_times(6, 3600), "outage");
    let members: [Member; 2] = fleet.members(&[]);
    let [a, b] = &members;
    let mut twin = Twin::create(a, 128 * MIB);
    members.iter().for_each(|member| member.line.is_cut.store(true, SeqCst));
    eventually("both leases had lapsed", || {
        twin.write(b, 0, 10, 1);
        members.iter().all(|member| member.forkling.logged().contains("cannot renew"))
    });
    assert!(members.iter().all(|member| is_ready(member) && metric(member, "store_reachable") == 0));
    twin.write(b, 5, 10, 2);
    // The first to come back finds the other's lease lapsed.
    for member in [b, a] {
        member.line.is_cut.store(false, SeqCst);
        eventually("it reached the store", || metric(member, "store_reachable") == 1);
        twin.check(b, 0, 20);
    }
    assert!(b.pause(&twin.id).unwrap().in_bucket);
}
