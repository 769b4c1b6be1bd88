//! The counts of requests.

use std::io::Read;

use crate::minio::Minio;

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
