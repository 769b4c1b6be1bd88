//! What a request costs does not depend on how much the bucket holds.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;

use forkling_engine::State;

use super::Machine;
use crate::access::curl;
use crate::common::s3::S3;
use crate::common::{Forkling, eventually};

#[test]
fn no_request_lists_the_records_and_a_daemon_reads_no_manifest_that_it_does_not_use() {
    let s3 = S3::start();
    let a = Machine::on(&s3, "scale-a", &[]);
    let mut twin = a.paused(10);
    twin.fork(&a, 12).iter().for_each(|child| _ = a.pause(&child.id).unwrap());
    a.forkling.ok(&["template", "build", "mine", "--from", &twin.id]);
    let b = Machine::on(&s3, "scale-b", &[]);
    assert_eq!(b.list().unwrap().len(), 13);
    let manifests = |lines: &[String]| lines.iter().filter(|line| line.contains("/manifests/")).count();
    assert!(manifests(&b.line.requests.lock().unwrap()) <= 2, "only the template's");

    // Nor does a daemon that starts again, which has its place in the feed.
    b.forkling.ok(&["stop"]);
    b.line.requests.lock().unwrap().clear();
    a.forkling.ok(&["create", "-t", "probe", "--name", "late"]);
    a.pause("late").unwrap();
    let client = b.forkling.serve(&[]);
    let url = format!("{}/sandboxes", client.status().url);
    assert_eq!(curl(&b.forkling, &["--data", r#"{"templateID": "mine"}"#, &url], &[]).0, "201");
    b.forkling.ok(&["create", "-t", "mine", "--name", "new"]);
    b.forkling.run(&["create", "-t", "missing"]).refused("there is no template");
    b.forkling.run(&["resume", "missing"]).refused("there is no sandbox");
    assert_eq!(client.resume("late").unwrap().state, State::Running);
    twin.id.truncate(9);
    twin.check(&client, 0, 20);
    assert_eq!(client.tree(None).unwrap().len(), 16);
    b.forkling.ok(&["template", "rm", "mine"]);
    let requests = b.line.requests.lock().unwrap().clone();
    let folder =
        |line: &String| Some(line.split_once("prefix=")?.1.split(['%', '&', '/', ' ']).next()?.to_owned());
    let listed: HashSet<_> = requests.iter().filter_map(folder).collect();
    assert_eq!(listed, ["changes", "collecting", "daemons"].map(String::from).into());
}

#[test]
#[ignore = "slow"]
fn what_a_crashed_daemon_wrote_and_never_announced_is_found() {
    let s3 = S3::with_times(6, 40);
    let [a, b] = Machine::pair(&s3, "unannounced");
    assert!(b.list().unwrap().is_empty());
    b.line.is_cut.store(true, SeqCst);
    let twin = a.paused(10);
    drop(a);
    s3.bucket
        .list("changes")
        .unwrap()
        .iter()
        .for_each(|it| s3.bucket.delete(&format!("changes/{}", it.name)).unwrap());
    b.line.is_cut.store(false, SeqCst);
    eventually("it was listed", || b.list().unwrap().iter().any(|info| info.id.as_str() == twin.id));
}

#[test]
#[ignore = "slow"]
fn a_sandbox_whose_daemon_is_gone_still_expires() {
    let s3 = S3::with_times(6, 16);
    let [a, b] = Machine::pair(&s3, "expires");
    let url = format!("{}/sandboxes", a.status().url);
    curl(&a.forkling, &["--data", r#"{"templateID": "probe", "timeout": 6}"#, &url], &[]);
    a.forkling.ok(&["drain"]);
    eventually("it timed out", || b.list().unwrap().is_empty());
    assert!(b.forkling.logged().contains("its time is up"));
}

#[test]
fn a_bucket_is_not_converted_under_a_daemon_of_an_earlier_release() {
    let s3 = S3::with_times(600, 3600);
    s3.bucket.put("daemons/earlier", b"0123456789abcdef".into()).unwrap();
    let mut forkling = Forkling::for_probes("under-an-earlier");
    s3.connect(&mut forkling);
    forkling.run(&["serve"]).refused("the daemon earlier is of an earlier release");
}

#[test]
#[ignore = "slow"]
fn the_claims_of_names_that_are_gone_and_old_changes_are_collected() {
    let s3 = S3::with_times(30, 6);
    let [a, b] = Machine::pair(&s3, "claims");
    for name in ["stays", "goes"] {
        a.forkling.ok(&["create", "-t", "probe", "--name", name]);
        a.pause(name).unwrap();
    }
    b.remove("goes").unwrap();
    let count = |folder| s3.bucket.list(folder).unwrap().len();
    eventually("they were collected", || a.collect().is_ok() && [count("names"), count("changes")] == [1, 0]);
    let c = Machine::on(&s3, "claims-c", &[]);
    c.forkling.run(&["checkpoint", &c.paused(1).id, "--name", "stays"]).refused("belongs to a sandbox");
    c.forkling.ok(&["create", "-t", "probe", "--name", "goes"]);
}
