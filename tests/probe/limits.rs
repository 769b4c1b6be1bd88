//! Sleeping when idle, meters and budgets.

use std::fs::File;
use std::io::Write;

use forkling_engine::{State, Stats};
use forkling_server::Client;
use rustix::mount::MountFlags;

use crate::common::size::by_speed;
use crate::common::{Forkling, eventually};
use crate::inside::{in_emulated_host, mount};
use crate::twin::{MIB, Twin};

fn stats(client: &Client, twin: &Twin) -> Stats {
    client.stats().unwrap().into_iter().find(|stats| stats.id.as_str() == twin.id).unwrap()
}

fn state(client: &Client, twin: &Twin) -> (State, String) {
    client.inspect(&twin.id).map(|info| (info.state, info.reason.unwrap_or_default())).unwrap()
}

#[test]
fn an_idle_sandbox_and_its_forks_sleep_and_wake_with_their_state() {
    let forkling = Forkling::for_probes("idle");
    let client = forkling.serve(&[]);
    let [mut twin, mut bystander] = [(); 2].map(|()| Twin::create(&client, 128 * MIB));
    forkling.run(&["set", &twin.id, "--idle", "10ms"]).refused("at least 1s");
    forkling.ok(&["set", &twin.id, "--idle", "1s"]);
    twin.write(&client, 0, 300, 1);
    let (held, mut fork) = (twin.probe(&client), twin.fork(&client, 1).remove(0));
    eventually("the fork slept", || state(&client, &fork) == (State::Paused, "it was idle for 1s".into()));
    assert_eq!(state(&client, &twin).0, State::Running, "an open console is a request");
    drop(held);

    let client = forkling.restart(&[]);
    for twin in [&mut twin, &mut fork, &mut bystander] {
        twin.check(&client, 0, 300);
    }
    forkling.ok(&["set", &fork.id, "--idle", "off"]);
    fork.ping(&client);
    twin.ping(&client);
    eventually("it slept again", || state(&client, &twin).0 == State::Paused);
    assert_eq!([&fork, &bystander].map(|twin| state(&client, twin).0), [State::Running; 2]);
}

#[test]
#[ignore = "slow"]
fn when_memory_is_short_idle_sandboxes_sleep_early() {
    in_emulated_host(
        |_| (),
        |_| {
            let forkling = Forkling::for_probes("pressure");
            let client = forkling.serve(&["--memory-reserve", "1G"]);
            let [mut sleeper, other] = [(); 2].map(|()| Twin::create(&client, 128 * MIB));
            sleeper.write(&client, 0, 500, 1);
            forkling.ok(&["set", &sleeper.id, "--idle", "1h"]);

            mount("ramfs", "/hog", "ramfs", MountFlags::empty(), "");
            let mut hog = File::create("/hog/file").unwrap();
            (0..950).for_each(|_| hog.write_all(&[1; 1 << 20]).unwrap());
            eventually("it slept", || state(&client, &sleeper).1.contains("short of memory"));
            assert_eq!(state(&client, &other).0, State::Running);
            hog.set_len(0).unwrap();
            sleeper.check(&client, 0, 500);
        },
    );
}

#[test]
fn a_budget_pauses_a_whole_family_with_its_state_until_it_is_raised() {
    let forkling = Forkling::for_probes("budget");
    let client = forkling.serve(&[]);
    let [mut parent, mut bystander] = [(); 2].map(|()| Twin::create(&client, 128 * MIB));
    let (pages, seconds) = by_speed((8192, 1.0), (512, 8.0));
    parent.write(&client, 0, pages, 1);
    let before = stats(&client, &parent);
    assert!(before.cpu_seconds > 0.0 && before.private_bytes >= pages * 4096, "{before:?}");
    assert!(before.resident_bytes >= before.private_bytes && before.cpu_budget.is_none(), "{before:?}");
    let checkpoint = Twin { id: forkling.ok(&["checkpoint", &parent.id]), ..parent.clone() };
    forkling.ok(&["set", &parent.id, "--cpu-budget", &format!("{seconds}s")]);

    // Forks that are removed again cannot take their time with them.
    let spent = || stats(&client, &parent).cpu_budget.unwrap().spent_seconds;
    let sibling = checkpoint.fork(&client, 1).remove(0);
    sibling.probe(&client).checksum(0, pages).unwrap();
    let used = stats(&client, &sibling).cpu_seconds;
    client.remove(&sibling.id).unwrap();
    assert!(0.0 < used && used <= spent());

    let child = parent.fork(&client, 1).remove(0);
    let (mut probe, sum) = (child.probe(&client), child.model.clone().checksum(0, pages));
    while let Ok(found) = probe.checksum(0, pages) {
        assert_eq!(found, sum);
    }
    eventually("all paused", || [&parent, &child].iter().all(|twin| state(&client, twin).0 == State::Paused));
    assert!(spent() >= seconds && state(&client, &parent).1.contains(&format!("CPU budget of {seconds}s")));
    bystander.ping(&client);

    let client = forkling.restart(&[]);
    for command in [
        &["resume", &child.id][..],
        &["fork", &checkpoint.id],
        &["fork", &parent.id],
        &["rollback", &parent.id, &checkpoint.id],
    ] {
        forkling.run(command).refused("is spent");
    }
    assert!(stats(&client, &parent).stored_bytes >= pages * 4096 && stats(&client, &child).cpu_seconds > 0.0);
    forkling.ok(&["set", &child.id, "--cpu-budget", "1h"]);
    parent.check(&client, 0, pages);
    assert!(forkling.ok(&["stats"]).contains(" of 3600 s"));
    forkling.ok(&["set", &parent.id, "--cpu-budget", "off"]);
    assert!(stats(&client, &child).cpu_budget.is_none());

    let id =
        forkling.ok(&["create", "-t", "probe", "--name", "thrifty", "--cpu-budget", "90s", "--idle", "5m"]);
    assert_eq!(stats(&client, &Twin { id, ..child }).cpu_budget.unwrap().limit_seconds, 90.0);
    forkling
        .run(&["create", "-t", "probe", "--name", "thrifty", "--idle", "6m"])
        .refused("another idle time");
}
