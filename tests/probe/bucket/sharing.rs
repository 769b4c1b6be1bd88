//! What one daemon stores, another lists, resumes and forks.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::SeqCst;

use forkling_engine::State;
use forkling_guest_kernel::probe::Touch;

use super::Machine;
use crate::access::curl;
use crate::common::s3::S3;
use crate::common::size::by_speed;
use crate::common::{Forkling, eventually};
use crate::twin::{MIB, Twin};

#[test]
fn a_sandbox_goes_up_in_increments_and_comes_down_on_demand_after_its_home_is_gone() {
    let s3 = S3::start();
    let first = Machine::on(&s3, "moves-a", &[]);
    let pages = by_speed(16_384, 4096);
    let mut twin = first.paused(pages);
    let whole = first.line.sent.load(SeqCst);
    twin.write(&first, 100, 256, 2);
    first.pause(&twin.id).unwrap();
    let step = first.line.sent.load(SeqCst) - whole;
    assert!(whole > pages * 4096 && (MIB..2 * MIB).contains(&step), "{whole} bytes, and then {step}");
    drop(first);

    // No daemon has run on this home, and its file names the store.
    let mut second = Forkling::for_probes("moves-b");
    let line = s3.connect(&mut second);
    second.environment.push(("FORKLING_STORE", String::new()));
    second.home.create().unwrap();
    fs::write(second.home.path().join("config.toml"), "store = \"s3://forkling/\"\n").unwrap();
    let listing = second.ok(&["ls"]);
    assert_eq!(
        Vec::from_iter(listing.lines().nth(1).unwrap().split_whitespace().take(4)),
        [&twin.id, "-", "paused", "bucket"]
    );
    assert_eq!(second.json(&["status"])["store"], "s3://forkling");
    let client = second.client();
    twin.ping(&client);
    assert!(line.received.load(SeqCst) < whole / 10, "{:?} of {whole} bytes", line.received);
    twin.check(&client, 0, pages + 616);
    assert!(second.ok(&["verify"]).ends_with("all is sound"));
}

#[test]
fn a_guest_that_keeps_missing_gets_the_rest_of_its_layer_unasked() {
    let s3 = S3::start();
    let [a, b] = Machine::pair(&s3, "read-ahead");
    let pages = by_speed(16_000, 4096);
    let mut twin = a.paused(pages);
    twin.touch(&b, Touch { seed: 1, span: pages, start: 0, reads: 20, writes: 0 });
    eventually("the layer came down", || b.line.received.load(SeqCst) > pages * 4096);
    assert!(twin.worker(&b).fetched_pages < pages / 10, "it went to the disk, and not into RAM");
    twin.check(&b, 0, pages);
}

#[test]
fn both_fork_one_checkpoint_and_see_what_the_other_made_and_removed() {
    let s3 = S3::start();
    let [a, b] = Machine::pair(&s3, "forks");
    let mut parent = Twin::create(&a, 128 * MIB);
    parent.write(&a, 0, 1000, 1);
    a.forkling.ok(&["checkpoint", &parent.id, "--name", "start", "--wait"]);
    assert!(b.forkling.ok(&["ls", "--checkpoints"]).contains("start  durable  bucket"));
    let start = Twin { id: "start".into(), ..parent.clone() };
    let [mut ours, mut theirs] = [&a, &b].map(|machine| start.fork(machine, 1).remove(0));
    ours.write(&a, 0, 10, 2);
    theirs.write(&b, 5, 10, 3);
    a.pause(&ours.id).unwrap();
    b.pause(&theirs.id).unwrap();
    for machine in [&a, &b] {
        assert_eq!(machine.tree(Some("start")).unwrap().len(), 3);
    }
    b.forkling.run(&["create", "-t", "probe", "--name", "start"]).refused("belongs to a checkpoint");

    b.remove("start").unwrap();
    a.forkling.run(&["fork", "start"]).refused("there is no sandbox");
    ours.check(&b, 0, 1100);
    theirs.check(&a, 0, 1100);
    a.remove(&theirs.id).unwrap();
    assert!(b.list().unwrap().iter().all(|info| info.id.as_str() != theirs.id));
}

#[test]
fn a_template_is_used_retagged_and_removed_from_another_daemon() {
    let s3 = S3::start();
    let [a, b] = Machine::pair(&s3, "shared-template");
    let twin = a.paused(300);
    a.forkling.ok(&["template", "build", "mine", "--from", &twin.id]);
    let mut made = Twin { id: b.forkling.ok(&["create", "-t", "mine"]), ..twin };
    made.write(&b, 200, 200, 2);
    b.forkling.ok(&["template", "build", "mine", "--from", &made.id]);
    Twin { id: a.forkling.ok(&["create", "-t", "mine"]), ..made }.check(&a, 0, 500);
    a.forkling.ok(&["template", "tag", "mine", "good"]);
    assert!(b.forkling.ok(&["template", "ls"]).contains("default,good"));
    b.forkling.ok(&["template", "rm", "mine"]);
    a.forkling.run(&["create", "-t", "mine"]).refused("there is no template");
}

#[test]
fn e2bs_routes_find_a_sandbox_of_another_daemon_and_only_its_owner_times_it_out() {
    let s3 = S3::start();
    let [a, b] = Machine::pair(&s3, "shared-e2b");
    let post = |machine: &Machine, path: &str, body: &str| {
        curl(&machine.forkling, &["--data", body, &format!("{}{path}", machine.status().url)], &[])
    };
    let (_, made) = post(&a, "/sandboxes", r#"{"templateID": "probe", "timeout": 600, "autoPause": true}"#);
    let made: serde_json::Value = serde_json::from_str(&made).unwrap();
    let id = made["sandboxID"].as_str().unwrap();
    assert_eq!(post(&a, &format!("/sandboxes/{id}/pause"), "{}").0, "204");
    assert_eq!(post(&b, &format!("/sandboxes/{id}/connect"), r#"{"timeout": 600}"#).0, "201");
    let (status, refusal) = post(&a, &format!("/sandboxes/{id}/connect"), r#"{"timeout": 600}"#);
    assert!(status == "409" && refusal.contains("is running on the daemon"), "{status} {refusal}");

    assert_eq!(post(&b, &format!("/sandboxes/{id}/timeout"), r#"{"timeout": 2}"#).0, "204");
    eventually("its owner paused it", || a.inspect(id).unwrap().state == State::Paused);
    assert!(a.checkpoints().unwrap().is_empty());
    assert_eq!(post(&a, &format!("/sandboxes/{id}/connect"), r#"{"timeout": 600}"#).0, "201");
}

#[test]
fn the_home_is_a_cache_that_keeps_to_its_size() {
    let s3 = S3::start();
    let machine = Machine::on(&s3, "small-cache", &["--cache-size", "20M"]);
    let mut twins = [(); 4].map(|()| machine.paused(4096));
    let store = machine.forkling.home.store();
    let used = || {
        fs::read_dir(&store)
            .unwrap()
            .flatten()
            .flat_map(|file| file.metadata())
            .map(|file| file.blocks() * 512)
            .sum::<u64>()
    };
    eventually("layers were evicted", || used() <= 20 * MIB);
    let client = machine.forkling.restart(&["--cache-size", "20M"]);
    twins.iter_mut().for_each(|twin| twin.check(&client, 0, 4200));
    client.collect().unwrap();
    assert!(used() <= 20 * MIB && s3.bytes_in("layers") > 64 * MIB);
}

#[test]
fn drain_takes_what_a_home_had_before_it_had_a_store_and_what_runs() {
    let (s3, mut first) = (S3::start(), Forkling::for_probes("drain-a"));
    let client = first.serve(&[]);
    let [mut older, mut running] = [(); 2].map(|()| Twin::create(&client, 128 * MIB));
    older.write(&client, 0, 300, 1);
    assert!(!client.pause(&older.id).unwrap().in_bucket && first.ok(&["ls"]).contains(" here "));
    first.ok(&["drain"]);
    s3.connect(&mut first);
    running.write(&first.serve(&[]), 0, 400, 2);
    first.ok(&["drain"]);
    assert!(!first.home.is_locked() && s3.bucket.list("daemons").unwrap().is_empty());

    first.environment.push(("FORKLING_STORE", String::new()));
    first.run(&["serve"]).refused("keeps its sandboxes in s3://forkling");
    first.run(&["serve", "--store", "s3://forkling/another"]).refused("is another or has been emptied");
    drop(first);
    let second = Machine::on(&s3, "drain-b", &[]);
    assert_eq!(Vec::from_iter(second.list().unwrap().iter().map(|info| info.state)), [State::Paused; 2]);
    older.check(&second, 0, 500);
    running.check(&second, 0, 500);
}

#[test]
fn a_checkpoints_score_reaches_the_other_daemon_whenever_it_changes() {
    let s3 = S3::start();
    let [a, b] = Machine::pair(&s3, "scores");
    a.forkling.ok(&["checkpoint", &a.paused(16).id, "--name", "noted", "--wait", "--score", "1"]);
    let score = |machine: &Machine| machine.checkpoints().unwrap()[0].settings.score;
    assert_eq!(score(&b), Some(1.0));
    b.forkling.ok(&["set", "noted", "--score", "2"]);
    eventually("the first daemon saw the change", || score(&a) == Some(2.0));
    let (witness, id) = (Machine::on(&s3, "scores-c", &[]), a.checkpoints().unwrap().remove(0).id);
    a.forkling.ok(&["set", &id, "--score", "3"]);
    eventually("the bucket had the next", || score(&witness) == Some(3.0));
    b.forkling.ok(&["set", &id, "--label", "by=b"]);
    assert_eq!(score(&b), Some(3.0));
}
