//! A daemon that is told to stop hands its sandboxes over.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use forkling_engine::{CheckpointOptions, State};
use rustix::process::Signal;

use super::ask;
use crate::common::fleet::{Fleet, Member, is_ready};
use crate::common::s3::S3;
use crate::common::size::sized;
use crate::common::{eventually, signal};
use crate::twin::{MIB, Twin};

#[test]
fn through_a_rolling_restart_no_request_fails_and_no_write_is_lost() {
    let fleet = Fleet::new("rolling");
    let members: [Member; 3] = fleet.members(&[]);
    let (is_done, stopping, steps) =
        (AtomicBool::new(false), AtomicUsize::new(usize::MAX), AtomicUsize::new(0));
    // As a load balancer, which sends nothing to a daemon that has been told to stop.
    let next = AtomicUsize::new(0);
    let any = || {
        let places = std::iter::repeat_with(|| next.fetch_add(1, SeqCst) % 3);
        &members[places.into_iter().find(|place| *place != stopping.load(SeqCst)).unwrap()]
    };
    thread::scope(|scope| {
        let work = |first: &Member| {
            let mut twin = Twin::create(first, 128 * MIB);
            for round in (0..).take_while(|_| !is_done.load(SeqCst)) {
                twin.write(any(), round % 200, 8, round);
                assert_eq!(any().inspect(&twin.id).unwrap().state, State::Running);
                if round % 4 == 0 {
                    let id = any().checkpoint(&twin.id, &CheckpointOptions::default()).unwrap().id;
                    let mut child = Twin { id: id.clone(), ..twin.clone() }.fork(any(), 1).remove(0);
                    child.check(any(), 0, 256);
                    [child.id, id].iter().for_each(|id| any().remove(id).unwrap());
                }
                steps.fetch_add(1, SeqCst);
            }
            twin.check(any(), 0, 256);
        };
        let workers = members.each_ref().map(|first| scope.spawn(move || work(first)));
        let has_failed = || workers.iter().any(|worker| worker.is_finished());
        for place in (0..3).cycle().take(sized(12, 3)) {
            let before = steps.load(SeqCst);
            eventually("the work went on", || steps.load(SeqCst) > before + 12 || has_failed());
            stopping.store(place, SeqCst);
            signal(members[place].forkling.client().status().pid, Signal::TERM);
            eventually("it stopped", || !members[place].forkling.home.is_locked());
            members[place].start_again();
            stopping.store(usize::MAX, SeqCst);
        }
        is_done.store(true, SeqCst);
    });
    assert!(members.iter().all(|member| member.forkling.logged().contains("runs on in the daemon")));
    assert_eq!(members[0].list().unwrap().len(), 3);
    assert!(members[1].checkpoints().unwrap().is_empty());
}

#[test]
fn a_drain_waits_for_a_stream_and_a_sandbox_keeps_its_time_out_budget_and_lease() {
    let fleet = Fleet::new("streams");
    let [a, b] = &fleet.members(&[]);
    let [mut busy, mut leased] = [(); 2].map(|()| Twin::create(a, 128 * MIB));
    assert_eq!(ask(b, &format!("POST /sandboxes/{}/timeout", busy.id), r#"{"timeout": 900}"#).0, 204);
    b.forkling.ok(&["set", &busy.id, "--cpu-budget", "500s"]);
    let lifetime = a.inspect(&busy.id).unwrap().settings.lifetime.clone();
    let (mut stream, lease) = (busy.probe(b), b.lease(&leased.id).unwrap());
    thread::scope(|scope| {
        let drain = scope.spawn(|| a.forkling.ok(&["drain"]));
        eventually("the other was handed over", || b.runner_of(&leased.id) == b.name);
        assert!(!is_ready(a) && a.runner_of(&busy.id) == a.name);
        assert_eq!(a.runner_of(&Twin::create(a, 128 * MIB).id), b.name);
        stream.write(0, 100, 5).unwrap();
        busy.model.write(0, 100, 5);
        assert!(!drain.is_finished());
        drop(stream);
    });
    busy.check(b, 0, 200);
    assert_eq!(b.inspect(&busy.id).unwrap().settings.lifetime, lifetime);
    let stats = b.stats().unwrap().remove(0);
    assert!(
        stats.cpu_budget.is_some_and(|budget| budget.limit_seconds == 500.0 && budget.spent_seconds > 0.0)
    );
    leased.ping(b);
    drop(lease);
    eventually("the lease's end removed it", || b.inspect(&leased.id).is_err());
}

#[test]
fn a_stream_that_outlasts_the_drain_time_is_cut_and_its_sandbox_runs_on() {
    let fleet = Fleet::new("drain-time");
    let [a, b] = &fleet.members(&["--drain-time=1s"]);
    let mut twin = Twin::create(a, 128 * MIB);
    twin.write(a, 0, 100, 1);
    let mut stream = twin.probe(b);
    a.forkling.ok(&["stop"]);
    assert!(stream.ping().is_err());
    assert_eq!(b.runner_of(&twin.id), b.name);
    twin.check(b, 0, 200);
}

#[test]
fn what_the_last_daemon_ran_goes_on_by_itself_in_the_next_and_what_was_paused_stays_so() {
    let fleet = Fleet::new("last");
    let a = fleet.member(0, &[]);
    let [mut running, paused] = [(); 2].map(|()| Twin::create(&a, 128 * MIB));
    running.write(&a, 0, 100, 1);
    a.pause(&paused.id).unwrap();
    a.forkling.ok(&["drain"]);
    drop(a);
    let b = fleet.member(1, &[]);
    eventually("it ran again", || b.daemons().unwrap()[0].running == 1);
    assert_eq!(
        Vec::from_iter(b.list().unwrap().iter().map(|info| info.state)),
        [State::Running, State::Paused]
    );
    running.check(&b, 0, 200);
}

#[test]
fn a_budget_that_was_raised_during_a_pause_is_the_one_that_the_next_daemon_has() {
    let fleet = Fleet::new("budget");
    let [a, b] = &fleet.members(&[]);
    let twin = Twin::create(a, 128 * MIB);
    b.forkling.ok(&["set", &twin.id, "--cpu-budget", "100s"]);
    b.pause(&twin.id).unwrap();
    b.forkling.ok(&["set", &twin.id, "--cpu-budget", "200s"]);
    a.forkling.ok(&["drain"]);
    b.resume(&twin.id).unwrap();
    assert_eq!(b.stats().unwrap().remove(0).cpu_budget.unwrap().limit_seconds, 200.0);
}

#[test]
#[ignore = "slow"]
fn a_daemon_lets_go_of_a_sandbox_that_has_moved_and_can_take_it_back() {
    let fleet = Fleet::on(S3::with_times(30, 16), "lets-go");
    let [a, b] = &fleet.members(&[]);
    let mut twin = Twin::create(a, 128 * MIB);
    twin.write(a, 0, 100, 1);
    a.forkling.ok(&["stop"]);
    a.start_again();
    let holds_it = || a.usage().unwrap().holders.iter().any(|it| it.holder.id == twin.id);
    eventually("it let go", || !holds_it());
    assert_eq!(a.list().unwrap()[0].daemon.as_ref(), Some(&b.name));
    twin.write(a, 50, 100, 2);
    b.forkling.ok(&["drain"]);
    twin.check(a, 0, 200);
}
