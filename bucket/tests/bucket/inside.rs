//! Addresses for a machine inside this one. Its gateway is loopback here, and it has only the variables.

use std::net::Ipv4Addr;

use forkling_bucket::{Address, Bucket};

use crate::google_mock::Google;
use crate::mock::{Machine, keys_as_json, writer};
use crate::{assert_says, eventually, failure};

const RELAY: &str = "FORKLING_STORE_RELAY";

fn inside(outside: &Address) -> Address {
    let variables = outside.seen_through(Ipv4Addr::LOCALHOST).variables;
    for name in ["HOME", "AWS_PROFILE", "AWS_CONFIG_FILE", "GOOGLE_BEARER_TOKEN"] {
        assert!(!variables.contains_key(name), "{name} went inside");
    }
    let variables = Vec::from_iter(variables.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    crate::address(&outside.url(), &variables)
}

#[test]
fn plain_keys_go_inside_as_they_are_and_loopback_becomes_the_gateway() {
    let keys = [("AWS_ACCESS_KEY_ID", "PLAIN"), ("AWS_SECRET_ACCESS_KEY", "secret")];
    let machine = Machine::new();
    assert_eq!(writer(&Bucket::new(inside(&machine.address(&keys))).unwrap()), "PLAIN/us-east-1");
    let variables = machine.address(&keys).seen_through(Ipv4Addr::new(127, 0, 0, 2)).variables;
    assert!(variables["AWS_ENDPOINT_URL_S3"].starts_with("http://127.0.0.2:"));
    assert_eq!((variables["AWS_ALLOW_HTTP"].as_str(), variables.get(RELAY)), ("true", None));
}

#[test]
fn a_profile_works_inside_and_its_keys_are_renewed() {
    let machine = Machine::new();
    let keys = machine.write("keys", &keys_as_json("FIRST", 8));
    let settings =
        format!("credential_process = cat '{keys}'\nregion = eu-west-1\nendpoint_url = {}", machine.store);
    machine.write(".aws/config", &format!("[profile work]\n{settings}"));
    let mut outside = machine.address(&[("AWS_PROFILE", "work")]);
    outside.variables.remove("AWS_ENDPOINT_URL_S3");
    let mut inside = inside(&outside);
    let bucket = Bucket::new(inside.clone()).unwrap();
    assert_eq!(writer(&bucket), "FIRST/eu-west-1");
    machine.write("keys", &keys_as_json("SECOND", 3600));
    eventually("the keys were renewed", || writer(&bucket) == "SECOND/eu-west-1");

    let relay = inside.variables.get_mut(RELAY).unwrap();
    *relay = format!("{}/{}", relay.split_once('/').unwrap().0, "0".repeat(64));
    assert_says(&failure(inside), "wrong secret");
}

#[test]
fn what_is_wrong_outside_is_reported_inside() {
    let machine = Machine::new();
    let outside = machine.address(&[("AWS_PROFILE", "work")]);
    assert_says(&failure(inside(&outside)), "there is no profile work");
    machine.write(".aws/config", "[profile work]\ncredential_process = echo locked >&2; exit 1");
    assert_says(&failure(inside(&outside)), "locked");
    assert!(!*machine.was_role_asked.lock());
}

#[test]
fn googles_token_reaches_the_machine_inside() {
    let google = Google::start();
    Bucket::new(inside(&google.address())).unwrap().check_conditional_writes("probe").unwrap();
    assert_eq!(google.state.lock().authorization, "Bearer token");
}
