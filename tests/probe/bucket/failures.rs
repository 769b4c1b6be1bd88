//! A store that is absent, dies, lies or hands out damage.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use forkling_engine::State;

use super::Machine;
use crate::access::status_without_key;
use crate::common::s3::{S3, listen};
use crate::common::{Forkling, eventually};
use crate::twin::{MIB, Twin};

#[test]
fn a_store_that_cannot_serve_is_refused_at_the_start() {
    let (s3, mut forkling) = (S3::start(), Forkling::for_probes("bad-store"));
    let line = s3.connect(&mut forkling);
    forkling.run(&["serve", "--store", "/mnt/shared"]).refused("write s3://BUCKET");
    forkling.run(&["serve", "--store", "s3://absent"]).refused("there is no such bucket");
    forkling.environment.push(("AWS_SECRET_ACCESS_KEY", "mistyped".into()));
    forkling.run(&["serve"]).refused("SignatureDoesNotMatch");
    line.is_cut.store(true, SeqCst);
    let before = line.sent.load(SeqCst);
    forkling.run(&["ls"]).refused("the store failed on s3://forkling/");
    assert!((2000..100_000).contains(&(line.sent.load(SeqCst) - before)), "it tries again, and backs off");

    let agreeable = listen(|stream| {
        let (mut reader, mut len) = (BufReader::new(&stream), 0);
        for line in reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
            len = line.strip_prefix("content-length: ").map_or(len, |len| len.parse().unwrap());
        }
        reader.read_exact(&mut vec![0; len]).unwrap();
        (&stream)
            .write_all(b"HTTP/1.1 200 OK\r\netag: \"1\"\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
            .unwrap();
    });
    s3.point(&mut forkling, agreeable);
    forkling.run(&["serve"]).refused("does not honour conditional writes");
    assert!(!forkling.home.has_store());
}

#[test]
#[ignore = "slow"]
fn a_store_killed_in_mid_upload_loses_nothing_and_the_upload_is_made_up_for() {
    let mut s3 = S3::start();
    let a = Machine::on(&s3, "killed-a", &[]);
    let acknowledged = a.paused(100);
    let mut twin = acknowledged.clone();
    twin.write(&a, 0, 10_000, 2);
    a.line.stalls_at.store(a.line.sent.load(SeqCst) + 20 * MIB, SeqCst);
    thread::scope(|scope| {
        let pause = scope.spawn(|| a.forkling.run(&["pause", &twin.id]));
        eventually("half was uploaded", || a.line.is_stalled());
        s3.server.kill();
        a.line.stalls_at.store(0, SeqCst);
        pause.join().unwrap().refused("not yet in the bucket");
    });
    let info = a.inspect(&twin.id).unwrap();
    assert!(info.state == State::Paused && !info.in_bucket);
    eventually("it was not ready", || status_without_key(&a.forkling, "/ready") == "503");
    assert_eq!(status_without_key(&a.forkling, "/health"), "200");
    a.forkling.run(&["drain"]).refused("not all is in the bucket");

    // With the daemon dead too, the bucket has the last pause that was acknowledged, whole.
    a.forkling.kill_daemon();
    s3.server.restart().unwrap();
    let b = Machine::on(&s3, "killed-b", &[]);
    assert_ne!(b.inspect(&twin.id).unwrap().checkpoint.id, info.checkpoint.id);
    assert!(b.forkling.ok(&["verify"]).ends_with("all is sound"));
    a.forkling.ok(&["drain"]);
    drop(a);
    twin.check(&b, 0, 10_100);
    assert_eq!(status_without_key(&b.forkling, "/ready"), "200");
}

#[test]
fn a_guest_waits_for_a_page_while_the_store_is_away() {
    let s3 = S3::with_times(600, 3600);
    let [a, b] = Machine::pair(&s3, "waits");
    let mut twin = a.paused(4096);
    twin.ping(&b);
    b.line.is_cut.store(true, SeqCst);
    let id = twin.id.clone();
    thread::scope(|scope| {
        scope.spawn(|| twin.check(&b, 0, 4200));
        eventually("it said why it waits", || b.forkling.ok(&["inspect", &id]).contains("the store failed"));
        b.line.is_cut.store(false, SeqCst);
    });
    assert_eq!(twin.worker(&b).waiting, None);
}

#[test]
fn a_damaged_or_missing_object_is_named_and_never_reaches_a_guest() {
    let s3 = S3::start();
    let [a, b] = Machine::pair(&s3, "damaged-object");
    let mut twin = a.paused(5000);
    let largest = s3.bucket.list("layers").unwrap().into_iter().max_by_key(|found| found.size).unwrap();
    let key = format!("layers/{}", largest.name);
    let (sound, _) = s3.bucket.get(&key, 64 * MIB).unwrap().unwrap();
    let mut damaged = sound.clone();
    damaged[sound.len() / 2] ^= 1;
    s3.bucket.put(&key, damaged).unwrap();
    assert!(twin.probe(&b).checksum(0, 5000).is_err(), "the guest was given a damaged page");
    eventually("it was interrupted", || b.inspect(&twin.id).unwrap().state == State::Interrupted);
    assert!(b.inspect(&twin.id).unwrap().reason.unwrap().contains(&key));

    s3.bucket.delete(&key).unwrap();
    let verdict = b.forkling.run(&["verify"]);
    assert!(verdict.code == 125 && verdict.stdout.contains(&key), "{verdict:#?}");
    s3.bucket.put(&key, sound).unwrap();
    b.resume(&twin.id).unwrap();
    twin.check(&b, 0, 5100);
}

#[test]
fn a_layer_that_is_damaged_here_is_never_acknowledged_as_in_the_bucket() {
    let (s3, mut forkling) = (S3::start(), Forkling::for_probes("damaged-upload"));
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.write(&client, 0, 500, 1);
    client.pause(&twin.id).unwrap();
    client.collect().unwrap();
    forkling.ok(&["stop"]);
    let files = forkling.stored().into_iter().map(|file| forkling.home.store().join(file));
    let layer = files.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let mut damaged = std::fs::read(&layer).unwrap();
    damaged[1 << 20] ^= 1;
    std::fs::write(&layer, damaged).unwrap();

    s3.connect(&mut forkling);
    let client = forkling.serve(&[]);
    forkling.run(&["drain"]).refused("does not match its checksum");
    assert!(!client.inspect(&twin.id).unwrap().in_bucket);
}

#[test]
fn a_request_whose_answer_is_lost_is_made_again_and_counts_once() {
    let s3 = S3::start();
    let [a, b] = Machine::pair(&s3, "lost-answers");
    let mut twin = a.paused(100);
    [&a, &b].into_iter().for_each(|machine| machine.line.loses_answers.store(true, SeqCst));
    for (round, machine) in (2..).zip([&b, &a, &b, &a]) {
        twin.write(machine, round * 10, 30, round);
        machine.pause(&twin.id).unwrap();
    }
    twin.check(&b, 0, 200);
    b.collect().unwrap();
    assert!(b.checkpoints().unwrap().is_empty(), "a daemon took its own write for another's");
    b.remove(&twin.id).unwrap();
    assert!(a.list().unwrap().is_empty());
}
