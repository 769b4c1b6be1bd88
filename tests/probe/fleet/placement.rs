//! Which daemon gets a new guest.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;

use forkling_engine::{ErrorKind, State};

use super::ask;
use crate::common::fleet::{Fleet, KEY, Member};
use crate::team::{ok, project, request};
use crate::twin::{MIB, Twin};

/// More than any test host has.
const FULL: &str = "--memory-reserve=1000G";

fn count_by_daemon(any: &Member) -> HashMap<String, usize> {
    let mut counts = HashMap::new();
    any.list()
        .unwrap()
        .into_iter()
        .flat_map(|info| info.daemon)
        .for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}

#[test]
fn a_wide_fork_spreads_and_each_daemon_fetches_the_shared_layers_once() {
    let fleet = Fleet::new("wide");
    let [a, b, c] = &fleet.members(&[]);
    let (mut parent, pages) = (Twin::create(a, 128 * MIB), 1024);
    parent.write(a, 0, pages, 1);
    let narrow = parent.fork(b, 4);
    assert_eq!(count_by_daemon(c), HashMap::from([(a.name.clone(), 5)]));
    narrow.iter().for_each(|child| c.remove(&child.id).unwrap());

    let mut children = parent.fork(b, 35);
    let counts = count_by_daemon(c);
    assert!([a, b, c].iter().all(|any| (11..=13).contains(&counts[&any.name])), "{counts:?}");
    for (child, any) in children.iter_mut().zip([a, b, c].into_iter().cycle()) {
        child.check(any, 0, pages);
    }
    for other in [b, c] {
        let fetched = other.line.received.load(SeqCst);
        assert!((pages * 4096..pages * 4096 * 5 / 2).contains(&fetched), "{fetched} bytes");
    }
    let tree = c.tree(Some(&parent.id)).unwrap();
    assert!(tree.len() == 36 && tree[1..].iter().all(|node| node.origin.as_ref() == Some(&parent.id)));

    let (status, forks) =
        ask(c, &format!("POST /sandboxes/{}/fork", parent.id), r#"{"count": 17, "timeout": 500}"#);
    assert_eq!(status, 201);
    for fork in forks.as_array().unwrap() {
        let info = b.inspect(fork["sandbox"]["sandboxID"].as_str().unwrap()).unwrap();
        assert_eq!(info.settings.lifetime.timeout_seconds, Some(500));
    }
}

#[test]
fn a_wide_fork_that_passes_a_quota_leaves_no_child_anywhere() {
    let fleet = Fleet::new("wide-quota");
    let [a, b] = &fleet.members(&[]);
    let client = b.with_key(&project(&a.forkling, "small"));
    ok(&a.forkling, "project set small --running 12");
    let parent = Twin::create(&client, 128 * MIB);
    assert_eq!(client.fork(&parent.id, 18).unwrap_err().kind(), ErrorKind::Quota);
    assert_eq!(client.list().unwrap().len(), 1);
}

#[test]
fn a_daemon_that_is_short_of_memory_passes_starts_on_and_a_full_fleet_says_when_to_come_back() {
    let fleet = Fleet::new("full");
    let mut a = fleet.member(0, &[]);
    let mut twins = [(); 3].map(|()| Twin::create(&a, 128 * MIB));
    for twin in &mut twins {
        twin.write(&a, 0, 100, 1);
        a.pause(&twin.id).unwrap();
    }
    a.forkling.ok(&["stop"]);
    a.flags.push(FULL.into());
    a.start_again();
    let other_full = fleet.member(1, &[FULL]);
    for any in [&a, &other_full] {
        for target in ["POST /sandboxes".to_owned(), format!("POST /sandboxes/{}/connect", twins[0].id)] {
            let body =
                if target.ends_with("connect") { r#"{"timeout": 60}"# } else { r#"{"templateID": "probe"}"# };
            let (status, answer) = request(&any.status().url, Some(KEY), &target, body);
            assert!(
                status == 503 && answer.contains("retry-after: 1") && answer.contains("short of memory"),
                "{answer}"
            );
        }
    }
    assert_eq!(a.inspect(&twins[0].id).unwrap().state, State::Paused);

    let roomy = fleet.member(2, &[]);
    twins[0].check(&other_full, 0, 200);
    twins[1].fork(&a, 1)[0].check(&a, 0, 200);
    Twin::create(&a, 128 * MIB);
    assert_eq!(count_by_daemon(&a), HashMap::from([(roomy.name.clone(), 3)]));
}

#[test]
#[ignore = "slow"]
fn a_guest_goes_to_no_processor_that_does_not_suit_it() {
    let fleet = Fleet::new("unlike");
    let [a, b] = &fleet.members(&[]);
    // The emulated host has a processor of its own.
    let mut home = fleet.home(2);
    assert_eq!(home.host, "native", "this test needs a KVM of the machine's own");
    home.host = "emulated";
    let unlike = fleet.join(home, 2, &[]);
    let mut twins = [(); 6].map(|()| Twin::create(a, 128 * MIB));
    twins.iter_mut().for_each(|twin| twin.write(&unlike, 0, 50, 1));
    twins[..3].iter().for_each(|twin| _ = a.pause(&twin.id).unwrap());
    a.forkling.ok(&["drain"]);
    twins.iter_mut().for_each(|twin| twin.check(&unlike, 0, 60));
    twins[0].fork(&unlike, 18);
    assert_eq!(count_by_daemon(&unlike), HashMap::from([(b.name.clone(), 24)]));
}
