//! Buckets that keep old versions.

use std::thread;

use forkling_bucket::Bucket;

use crate::eventually;
use crate::minio::Minio;

fn deletions(bucket: &Bucket) -> u64 {
    bucket.requests().into_iter().find(|(kind, _)| *kind == "delete").unwrap().1
}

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
    assert_eq!((server.versions(), deletions(&bucket)), ([1, 0], 0));
}
