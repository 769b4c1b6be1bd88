//! The client against a real MinIO, and against small servers on loopback.

mod credentials;
mod google;
mod google_mock;
mod inside;
mod minio;
mod mock;
mod profiles;
mod requests;
mod versions;

use std::time::{Duration, Instant};

use forkling_bucket::{Address, Bucket};

/// Nothing listens there.
const NOWHERE: &str = "http://127.0.0.1:1";
/// Whatever a client falls back on, it asks no other host.
const GUARDS: [(&str, &str); 8] = [
    ("AWS_EC2_METADATA_SERVICE_ENDPOINT", NOWHERE),
    ("AWS_ENDPOINT_URL_SSO", NOWHERE),
    ("AWS_ENDPOINT_URL_SSO_OIDC", NOWHERE),
    ("AWS_ENDPOINT_URL_STS", NOWHERE),
    ("AWS_PROXY_URL", NOWHERE),
    ("AWS_PROXY_EXCLUDES", "127.0.0.1"),
    ("GOOGLE_PROXY_URL", NOWHERE),
    ("GOOGLE_PROXY_EXCLUDES", "127.0.0.1"),
];

/// An address that has these variables and none of this process's.
fn address(url: &str, variables: &[(&str, &str)]) -> Address {
    let mut address: Address = url.parse().unwrap();
    address.variables =
        GUARDS.iter().chain(variables).map(|(name, value)| (name.to_string(), value.to_string())).collect();
    address
}

#[track_caller]
fn eventually(what: &str, is_so: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_so() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Why the address cannot be used, whether that shows at once or at the first request.
#[track_caller]
fn failure(address: Address) -> String {
    Bucket::new(address).and_then(|bucket| bucket.put("key", Vec::new())).unwrap_err().to_string()
}

#[track_caller]
fn assert_says(message: &str, words: &str) {
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}

fn count(bucket: &Bucket, kind: &str) -> u64 {
    bucket.requests().into_iter().find(|(name, _)| *name == kind).unwrap().1
}
