//! The counts of requests.

use std::io::Read;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use forkling_bucket::Bucket;

use crate::minio::Minio;
use crate::mock::{answer, serve};
use crate::{NOWHERE, address, count};

#[test]
fn every_request_and_part_is_counted_under_its_kind() {
    let server = Minio::start();
    let bucket = server.bucket();
    bucket.put("folder/a", b"one".into()).unwrap();
    bucket.get("folder/a", 10).unwrap();
    bucket.get("folder/absent", 10).unwrap();
    bucket.get_range("folder/a", 0..1).unwrap();
    bucket.list("folder").unwrap();
    bucket.delete("folder/a").unwrap();
    assert_eq!(bucket.requests(), [("get", 3), ("put", 1), ("post", 0), ("delete", 1), ("list", 1)]);

    bucket.upload("large", std::io::repeat(7).take(17 << 20), 17 << 20).unwrap();
    assert_eq!(bucket.requests(), [("get", 3), ("put", 3), ("post", 2), ("delete", 1), ("list", 1)]);
}

#[test]
fn retries_count_unless_they_cannot_connect() {
    let connect = |endpoint| {
        let variables =
            [("AWS_ENDPOINT_URL", endpoint), ("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b")];
        Bucket::new(address("s3://forkling", &variables)).unwrap()
    };
    let seen = AtomicU64::new(0);
    let busy = serve(move |_| answer(if seen.fetch_add(1, SeqCst) < 2 { 503 } else { 204 }, ""));
    let bucket = connect(&busy);
    bucket.delete("key").unwrap();
    assert_eq!(count(&bucket, "delete"), 3);

    let bucket = connect(NOWHERE);
    bucket.get("key", 1).unwrap_err();
    assert_eq!(count(&bucket, "get"), 0);
}
