//! `gs://`, against a mock of Google's store.

use std::process::Command;

use forkling_bucket::{Address, Bucket, Error};

use crate::google_mock::Google;
use crate::mock::Machine;
use crate::{address, assert_says, count, eventually, failure};

#[test]
fn an_address_keeps_its_scheme() {
    assert_eq!("GS://a/b/".parse::<Address>().unwrap().join("c").url(), "gs://a/b/c");
    assert_says(&"gcs://a".parse::<Address>().unwrap_err().to_string(), "gs://BUCKET");
}

#[test]
fn a_write_a_read_and_a_listing_give_the_version_that_a_swap_takes() {
    let bucket = Google::start().bucket();
    bucket.check_conditional_writes("probe").unwrap();
    let first = bucket.swap("records/a", None, b"same".into()).unwrap();
    assert_eq!(bucket.get("records/a", 4).unwrap(), Some((b"same".into(), first.clone())));
    assert_eq!(bucket.list("records").unwrap()[0].version, first);

    let second = bucket.swap("records/a", Some(&first), b"same".into()).unwrap();
    assert_eq!(bucket.list("records").unwrap()[0].version, second);
    for (key, stale) in [("records/a", first.as_str()), ("records/a", "\"tag\""), ("b", &second), ("b", "0")]
    {
        let outcome = bucket.swap(key, Some(stale), Vec::new());
        assert!(matches!(outcome, Err(Error::Changed(_))), "{key} at {stale}: {outcome:?}");
    }
}

#[test]
fn every_page_of_a_listing_has_versions_and_counts() {
    let bucket = Google::start().bucket();
    let written = Vec::from_iter((0..7).map(|name| bucket.put(&format!("folder/{name}"), vec![]).unwrap()));
    let listed = bucket.list("folder").unwrap();
    assert_eq!(Vec::from_iter(listed.into_iter().map(|found| found.version)), written);
    assert_eq!(count(&bucket, "list"), 3);
    let later = bucket.list_after("folder", "4").unwrap();
    assert_eq!(Vec::from_iter(later.into_iter().map(|found| found.name)), ["5", "6"]);
}

#[test]
fn a_large_object_goes_up_in_parts_and_is_read_in_ranges() {
    let bucket = Google::start().bucket();
    let mut bytes = vec![1; 16 << 20];
    bytes.extend([2, 3]);
    bucket.upload("large", bytes.as_slice(), bytes.len() as u64).unwrap();
    assert_eq!(bucket.get_range("large", (16 << 20) - 1..17 << 20).unwrap(), [1, 2, 3]);
    bucket.delete("large").and_then(|()| bucket.delete("large")).unwrap();
    assert_eq!(bucket.get("large", 1).unwrap(), None);
}

#[test]
fn a_swap_that_comes_too_soon_after_another_is_tried_again() {
    let google = Google::start();
    let bucket = google.bucket();
    let first = bucket.put("record", vec![1]).unwrap();
    google.state.lock().throttled = 2;
    bucket.swap("record", Some(&first), vec![2]).unwrap();
    assert_eq!(count(&bucket, "put"), 4);
}

#[test]
fn a_transient_object_leaves_no_generations() {
    let google = Google::start();
    google.state.lock().is_versioned = true;
    let bucket = google.bucket();
    for round in 0..5 {
        bucket.put_transient("a b/lease", vec![round]).unwrap();
    }
    eventually("the old generations were deleted", || google.state.lock().noncurrent.is_empty());
    assert_eq!(bucket.get("a b/lease", 1).unwrap().unwrap().0, [4]);
    bucket.delete("a b/lease").unwrap();
    assert_eq!(google.state.lock().noncurrent, []);
}

#[test]
fn a_bucket_without_versions_is_not_asked_to_delete_each() {
    let bucket = Google::start().bucket();
    bucket.put_transient("first", Vec::new()).unwrap();
    // This waits to hear that the generation was not kept.
    bucket.delete("first").unwrap();
    for round in 0..5 {
        bucket.put_transient("lease", vec![round]).unwrap();
    }
    bucket.delete("lease").unwrap();
    assert_eq!(count(&bucket, "delete"), 3);
}

#[test]
fn a_service_accounts_key_signs_the_token() {
    let (google, machine) = (Google::start(), Machine::new());
    let key = Command::new("openssl")
        .args(["genpkey", "-algorithm", "RSA"])
        .output()
        .expect("openssl is installed");
    let account = serde_json::json!({
        "type": "service_account", "client_email": "a@example.com", "private_key_id": "1",
        "private_key": String::from_utf8(key.stdout).unwrap(),
    });
    let file = machine.write(".config/gcloud/application_default_credentials.json", &account.to_string());
    for variable in
        [("GOOGLE_APPLICATION_CREDENTIALS", file.as_str()), ("HOME", machine.home.path().to_str().unwrap())]
    {
        let address = address("gs://forkling", &[("GOOGLE_BASE_URL", &google.endpoint), variable]);
        Bucket::new(address).unwrap().put("key", Vec::new()).unwrap();
        assert_eq!(google.state.lock().authorization.split('.').count(), 3, "it is a signed token");
    }
}

#[test]
fn mistakes_are_named() {
    let (google, machine) = (Google::start(), Machine::new());
    let endpoint = ("GOOGLE_BASE_URL", google.endpoint.as_str());
    let absent = address("gs://absent", &[endpoint, ("GOOGLE_BEARER_TOKEN", "token")]);
    assert_says(&failure(absent), "there is no such bucket");
    let federated = machine.write("federated", r#"{"type": "external_account"}"#);
    for (file, words) in [(format!("{federated}-absent"), "No such file"), (federated, "external_account")] {
        let address = address("gs://forkling", &[endpoint, ("GOOGLE_APPLICATION_CREDENTIALS", &file)]);
        let message = Bucket::new(address).err().unwrap().to_string();
        assert_says(&message, "GOOGLE_APPLICATION_CREDENTIALS");
        assert_says(&message, words);
    }
}

#[test]
fn googles_s3_interface_is_refused_before_any_request() {
    let address = address("s3://forkling", &[("AWS_ENDPOINT_URL", "https://storage.googleapis.com")]);
    assert_says(&Bucket::new(address).err().unwrap().to_string(), "use gs://BUCKET");
}
