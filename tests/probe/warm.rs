//! Kept workers and standbys: they are used, they are bounded, and losing one loses nothing.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use forkling_engine::{CheckpointOptions, State};
use forkling_guest_kernel::probe::Touch;
use forkling_server::{Client, HostKind};
use rustix::mount::MountFlags;
use rustix::process::{Pid, Signal, kill_process};

use crate::common::{Forkling, eventually, process_status};
use crate::inside::{beside_the_workers, in_emulated_host, mount};
use crate::twin::{MIB, Twin};

/// The workers that the kernel has been told to kill first.
fn cached_workers(forkling: &Forkling) -> Vec<u32> {
    let is_cached = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).is_ok_and(|score| score.trim() == "1000")
    };
    let is_native = forkling.client().status().host == HostKind::Native;
    forkling.children().into_iter().filter(|pid| is_native && is_cached(pid)).collect()
}

/// Returns how many there were. It does not wait, so the daemon may claim one that is dying.
pub fn kill_cached_workers(forkling: &Forkling) -> usize {
    let kill = |pid: &u32| kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL).is_ok();
    cached_workers(forkling).into_iter().filter(kill).count()
}

fn counts(client: &Client) -> (usize, usize) {
    let caches = client.caches().unwrap();
    (caches.kept_workers, caches.standbys)
}

fn checkpoint(client: &Client, twin: &Twin) -> Twin {
    Twin { id: client.checkpoint(&twin.id, &CheckpointOptions::default()).unwrap().id, ..twin.clone() }
}

#[test]
fn a_paused_sandbox_comes_back_in_its_own_worker_and_no_other_sandbox_gets_it() {
    let forkling = Forkling::for_probes("kept");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    let pid = twin.worker(&client).pid;
    for round in 0..3 {
        twin.write(&client, round * 100, 300, round);
        twin.save(&client, round * 100, 50, round * 50);
        client.pause(&twin.id).unwrap();
        assert_eq!(counts(&client).0, 1);
        let mut child = twin.fork(&client, 1).remove(0);
        assert_ne!(child.worker(&client).pid, pid);
        child.write(&client, 0, 600, 9);
        child.save(&client, 0, 200, 0);
        // A checkpoint gives the paused state another id.
        checkpoint(&client, &twin);
        twin.load(&client, 1000, 200, 0);
        twin.check(&client, 0, 1200);
        assert_eq!((twin.worker(&client).pid, counts(&client).0), (pid, 0));
    }
    client.pause(&twin.id).unwrap();
    assert!(forkling.ok(&["status"]).contains("(kept workers: 1, standbys: "));
    assert_eq!(forkling.json(&["status"])["caches"]["kept_workers"], 1);
    client.remove(&twin.id).unwrap();
    assert_eq!(counts(&client).0, 0);
}

#[test]
fn a_rollback_of_a_paused_sandbox_does_not_go_on_in_its_kept_worker() {
    let forkling = Forkling::for_probes("kept-rollback");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.write(&client, 0, 100, 1);
    let earlier = checkpoint(&client, &twin);
    twin.save(&client, 0, 100, 0);
    client.pause(&twin.id).unwrap();
    client.rollback(&twin.id, &earlier.id).unwrap();
    twin.model = earlier.model;
    twin.ping(&client);
    twin.load(&client, 50, 100, 0);
    twin.check(&client, 0, 200);
    assert_eq!(counts(&client).0, 0);
}

#[test]
fn a_checkpoint_in_use_gets_a_standby_that_has_its_pages_and_goes_with_it() {
    let forkling = Forkling::for_probes("standby");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.fill(&client, 0, 8192);
    checkpoint(&client, &twin);
    // Scattered over the fill, so that a plain start needs the pager.
    let scattered = Touch { seed: 1, span: 8192, start: 0, reads: 200, writes: 200 };
    twin.touch(&client, scattered);
    let source = checkpoint(&client, &twin);
    client.collect().unwrap();

    let faults_of_a_child = || {
        let mut child = source.fork(&client, 1).remove(0);
        child.touch(&client, scattered);
        let faults = child.worker(&client).faults;
        // What it used is noted by its first seal at the latest.
        client.pause(&child.id).unwrap();
        child.check(&client, 0, 8192);
        client.remove(&child.id).unwrap();
        eventually("a standby was made", || counts(&client) == (0, 1));
        faults
    };
    assert!(faults_of_a_child() > 0);
    eventually("a child needed no pager", || faults_of_a_child() == 0);
    // A running sandbox rests on its last checkpoint.
    [&twin.id, &source.id].into_iter().for_each(|id| client.remove(id).unwrap());
    eventually("the standby went", || counts(&client) == (0, 0));
}

#[test]
fn killing_a_kept_worker_or_a_standby_loses_nothing() {
    beside_the_workers(|| {
        let forkling = Forkling::for_probes("warm-kills");
        let client = forkling.serve(&[]);
        let mut twin = Twin::create(&client, 128 * MIB);
        for round in 0..8 {
            twin.write(&client, round * 50, 200, round);
            twin.save(&client, round * 50, 100, 0);
            client.remove(&twin.fork(&client, 1)[0].id).unwrap();
            eventually("a standby was made", || counts(&client).1 > 0);
            assert!(kill_cached_workers(&forkling) > 0);
            let mut child = twin.fork(&client, 1).remove(0);
            child.check(&client, 0, 600);

            let pid = twin.worker(&client).pid;
            client.pause(&twin.id).unwrap();
            assert!(cached_workers(&forkling).contains(&pid.cast_unsigned()));
            kill_cached_workers(&forkling);
            if round % 2 == 0 {
                eventually("the daemon noticed", || counts(&client).0 == 0);
                assert_eq!(client.inspect(&twin.id).unwrap().state, State::Paused);
            }
            twin.load(&client, 1000, 100, 0);
            twin.check(&client, 0, 1100);
            assert_ne!(twin.worker(&client).pid, pid);
        }
    });
}

#[test]
fn the_oldest_kept_workers_make_way_and_a_size_of_zero_keeps_none() {
    let forkling = Forkling::for_probes("warm-limit");
    let client = forkling.serve(&["--warm-cache", "40M"]);
    let mut twins = Vec::from_iter((0..6).map(|_| Twin::create(&client, 128 * MIB)));
    let pids = Vec::from_iter(twins.iter().map(|twin| twin.worker(&client).pid));
    for (seed, twin) in (0..).zip(&mut twins) {
        twin.write(&client, 0, 2500, seed);
        client.pause(&twin.id).unwrap();
        let caches = client.caches().unwrap();
        assert!(caches.kept_workers > 0 && (10 * MIB..=40 * MIB).contains(&caches.warm_bytes), "{caches:?}");
    }
    twins.iter_mut().rev().for_each(|twin| twin.check(&client, 0, 2500));
    assert_eq!([0, 5].map(|index| twins[index].worker(&client).pid == pids[index]), [false, true]);

    let client = forkling.restart(&["--warm-cache", "0B"]);
    twins[0].fork(&client, 1)[0].check(&client, 0, 2500);
    twins[0].ping(&client);
    client.pause(&twins[0].id).unwrap();
    assert_eq!((counts(&client), client.caches().unwrap().warm_bytes), ((0, 0), 0));
}

#[test]
#[ignore = "slow"]
fn cached_workers_go_when_memory_runs_short_and_running_guests_stay() {
    in_emulated_host(
        |_| (),
        |_| {
            let forkling = Forkling::for_probes("warm-pressure");
            let client = forkling.serve(&["--memory-reserve", "1G"]);
            let [mut paused, mut running] = [(); 2].map(|()| Twin::create(&client, 128 * MIB));
            paused.write(&client, 0, 500, 1);
            client.pause(&paused.id).unwrap();
            eventually("both kinds were cached", || counts(&client) == (1, 1));

            mount("ramfs", "/hog", "ramfs", MountFlags::empty(), "");
            let mut hog = File::create("/hog/file").unwrap();
            (0..1000).for_each(|_| hog.write_all(&[1; 1 << 20]).unwrap());
            eventually("they went", || counts(&client) == (0, 0));
            running.ping(&client);
            hog.set_len(0).unwrap();
            paused.check(&client, 0, 500);
        },
    );
}

#[test]
fn an_idle_daemon_with_cached_workers_never_wakes() {
    beside_the_workers(|| {
        let forkling = Forkling::for_probes("warm-idle");
        let client = forkling.serve(&[]);
        let twin = Twin::create(&client, 128 * MIB);
        client.pause(&twin.id).unwrap();
        eventually("both kinds were cached", || counts(&client) == (1, 1));
        let processes = [forkling.children(), vec![client.status().pid]].concat();
        let wakes = || -> u64 {
            let threads =
                processes.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task"))).flatten();
            let threads = threads.flatten().map(|thread| thread.file_name().into_string().unwrap());
            threads.filter_map(|id| process_status(id, "voluntary_ctxt_switches")?.parse::<u64>().ok()).sum()
        };
        eventually("nothing woke for longer than any of its periods", || {
            let before = wakes();
            std::thread::sleep(Duration::from_secs(3));
            wakes() == before
        });
        assert_eq!(counts(&client), (1, 1));
    });
}
