//! The client against a real MinIO, and against small servers on loopback.

mod minio;
mod requests;
mod versions;

use std::time::{Duration, Instant};

use forkling_bucket::Address;

/// An address that has these variables and none of this process's.
fn address(url: &str, variables: &[(&str, &str)]) -> Address {
    let mut address: Address = url.parse().unwrap();
    // Nothing listens there. A client that looks for the machine's role fails, and asks no other host.
    let guard = [("AWS_METADATA_ENDPOINT", "http://127.0.0.1:1")];
    address.variables =
        guard.iter().chain(variables).map(|(name, value)| (name.to_string(), value.to_string())).collect();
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
