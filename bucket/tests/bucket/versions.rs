//! Buckets that keep old versions.

use std::{fs, thread};

use forkling_bucket::Bucket;

use crate::minio::Minio;
use crate::mock::between;
use crate::{count, eventually};

#[test]
fn a_transient_object_keeps_one_version_where_another_keeps_all() {
    let server = Minio::start();
    server.set_versioning("Enabled");
    let bucket = server.bucket();
    for round in 0..10 {
        bucket.put("kept", vec![round]).unwrap();
    }
    assert_eq!(server.versions(), [10, 0]);

    let versions =
        Vec::from_iter((0..10).map(|round| bucket.put_transient("a b/lease", vec![round]).unwrap()));
    eventually("the old versions were deleted", || server.versions() == [11, 0]);
    assert_eq!(bucket.get("a b/lease", 1).unwrap(), Some((vec![9], versions[9].clone())));
}

#[test]
fn writes_that_overtake_each_other_never_delete_the_object() {
    let server = Minio::start();
    server.set_versioning("Enabled");
    let bucket = server.bucket();
    let renew = || {
        for round in 0..10 {
            bucket.put_transient("lease", vec![round]).unwrap();
            assert!(bucket.get("lease", 1).unwrap().is_some());
        }
    };
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(renew)));
    bucket.put_transient("lease", b"last".into()).unwrap();
    eventually("one version was left", || server.versions() == [1, 0]);
    assert_eq!(bucket.get("lease", 4).unwrap().unwrap().0, b"last");
}

#[test]
fn nothing_is_deleted_while_versioning_is_off_or_suspended() {
    let server = Minio::start();
    let bucket = server.bucket();
    for round in 0..10 {
        if round == 5 {
            server.set_versioning("Suspended");
        }
        bucket.put_transient("lease", vec![round]).unwrap();
    }
    assert_eq!(bucket.get("lease", 1).unwrap().unwrap().0, [9]);
    assert_eq!((server.versions(), count(&bucket, "delete")), ([1, 0], 0));
}

#[test]
fn deleting_a_transient_object_leaves_only_a_marker() {
    let server = Minio::start();
    server.set_versioning("Enabled");
    let bucket = server.bucket();
    bucket.put_transient("lease", b"1".into()).unwrap();
    bucket.delete("lease").unwrap();
    assert_eq!(server.versions(), [0, 1]);

    bucket.put("kept", b"1".into()).unwrap();
    bucket.delete("kept").unwrap();
    assert_eq!(server.versions(), [1, 2]);
    bucket.swap("kept", None, b"2".into()).expect("a marker counts as absent");
}

#[test]
fn a_client_that_may_not_delete_versions_writes_on_and_warns_once() {
    let log = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).init();
    let warnings =
        || fs::read_to_string(&log).unwrap().matches("team/refused (403 Forbidden); allow s3:Delete").count();
    let server = Minio::start();
    server.set_versioning("Enabled");
    let policy = r#"{"Version":"2012-10-17","Statement":[
        {"Effect":"Allow","Action":["s3:PutObject","s3:GetObject"],"Resource":["arn:aws:s3:::*"]}]}"#;
    let policy = String::from_iter(policy.bytes().map(|byte| format!("%{byte:02X}")));
    let answer =
        server.ask("POST", "/", &format!("Action=AssumeRole&Version=2011-06-15&Policy={policy}")).unwrap();
    let mut address = server.address();
    for (name, tag) in [
        ("AWS_ACCESS_KEY_ID", "AccessKeyId"),
        ("AWS_SECRET_ACCESS_KEY", "SecretAccessKey"),
        ("AWS_SESSION_TOKEN", "SessionToken"),
    ] {
        address.variables.insert(name.into(), between(&answer, &format!("<{tag}>"), "<").into());
    }
    let bucket = Bucket::new(address).unwrap();
    bucket.put_transient("refused", vec![0]).unwrap();
    bucket.put_transient("refused", vec![1]).unwrap();
    eventually("it warned", || warnings() > 0);
    for round in 2..20 {
        bucket.put_transient("refused", vec![round]).unwrap();
    }
    assert_eq!((server.versions(), warnings()), ([20, 0], 1));
    // Versions from before the refusal get their one try.
    assert!(count(&bucket, "delete") <= 3, "{:?}", bucket.requests());
}
