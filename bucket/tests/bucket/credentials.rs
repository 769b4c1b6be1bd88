//! Amazon's credentials without a profile, and their renewal.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use forkling_bucket::Bucket;

use crate::mock::{Machine, answer, header, in_seconds, keys_as_json, pairs, serve, writer};
use crate::{assert_says, eventually};

const CONTAINER: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";

#[test]
fn the_machines_role_is_used_when_nothing_else_is_set() {
    let machine = Machine::new();
    machine.assert_refused(&[("AWS_ACCESS_KEY_ID", "HALF")], "AWS_SECRET_ACCESS_KEY is not");
    machine.assert_refused(
        &[("AWS_EC2_METADATA_DISABLED", "true")],
        "no keys or profile are set: IMDS disabled",
    );
    machine.write(".aws/config", "[default]\nregion = eu-west-1");
    assert_eq!(machine.writer(&[]), "MACHINE/eu-west-1");
}

#[test]
fn a_pods_token_is_exchanged_for_keys_and_read_again_when_they_expire() {
    let machine = Machine::new();
    let sts = serve(|request| {
        let form = pairs(str::from_utf8(request.body()).unwrap());
        let keys = format!(
            "<AccessKeyId>{}</AccessKeyId><SecretAccessKey>secret</SecretAccessKey>\
             <SessionToken>token</SessionToken><Expiration>{}</Expiration>",
            form["WebIdentityToken"],
            in_seconds(6)
        );
        let action = &form["Action"];
        answer(
            200,
            format!(
                "<{action}Response><{action}Result><Credentials>{keys}</Credentials></{action}Result></{action}Response>"
            ),
        )
    });
    machine
        .write(".aws/credentials", "[default]\naws_access_key_id = DEFAULT\naws_secret_access_key = secret");
    let file = machine.write("token", "first");
    let token = ("AWS_WEB_IDENTITY_TOKEN_FILE", file.as_str());
    machine.assert_refused(&[token], "AWS_ROLE_ARN is not");
    let role = ("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/a");
    machine.assert_refused(&[token, role], "Connection refused");

    let bucket = Bucket::new(machine.address(&[token, role, ("AWS_ENDPOINT_URL_STS", &sts)])).unwrap();
    assert_eq!(writer(&bucket), "first/us-east-1");
    machine.write("token", "second");
    eventually("the new token was used", || writer(&bucket) == "second/us-east-1");
}

#[test]
fn a_containers_service_gives_keys_with_a_token_or_without() {
    let machine = Machine::new();
    let service = serve(|request| match header(&request, "authorization") {
        "wrong" => answer(403, ""),
        token => answer(200, keys_as_json(&format!("CONTAINER{token}"), 3600)),
    });
    let (service, file) = ((CONTAINER, service.as_str()), machine.write("token", "file"));
    assert_eq!(machine.writer(&[service]), "CONTAINER/us-east-1");
    let from_file = machine.writer(&[service, ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &file)]);
    assert_eq!(from_file, "CONTAINERfile/us-east-1");
    machine
        .assert_refused(&[service, ("AWS_CONTAINER_AUTHORIZATION_TOKEN", "wrong")], "the container's role");
}

#[test]
fn many_requests_share_one_fetch() {
    let (machine, fetches) = (Machine::new(), Arc::new(AtomicU64::new(0)));
    let counted = fetches.clone();
    let service = serve(move |_| answer(200, keys_as_json(&counted.fetch_add(1, SeqCst).to_string(), 3600)));
    let bucket = Bucket::new(machine.address(&[(CONTAINER, &service)])).unwrap();
    thread::scope(|scope| {
        (0..16).for_each(|_| _ = scope.spawn(|| assert_eq!(writer(&bucket), "0/us-east-1")))
    });
    assert_eq!(fetches.load(SeqCst), 1);
}

#[test]
fn keys_serve_while_renewal_fails_until_they_expire_and_a_new_login_is_noticed() {
    let machine = Machine::new();
    let (keys, runs) = (machine.write("keys", &keys_as_json("OLD", 12)), machine.write("runs", ""));
    machine.write(".aws/config", &format!("[default]\ncredential_process = echo >>'{runs}'; cat '{keys}'"));
    let bucket = Bucket::new(machine.address(&[])).unwrap();
    assert_eq!(writer(&bucket), "OLD/us-east-1");

    std::fs::remove_file(keys).unwrap();
    eventually("renewal began", || {
        assert_eq!(writer(&bucket), "OLD/us-east-1");
        std::fs::read(&runs).unwrap().len() > 1
    });
    assert_eq!(writer(&bucket), "OLD/us-east-1");
    eventually("the keys expired", || bucket.put("key", Vec::new()).is_err());
    assert_says(&bucket.put("key", Vec::new()).unwrap_err().to_string(), "the profile default");

    machine.write("keys", &keys_as_json("NEW", 3600));
    eventually("new keys came", || bucket.put("key", Vec::new()).is_ok_and(|by| by == "NEW/us-east-1"));
    assert!(std::fs::read(&runs).unwrap().len() < 20, "it pauses after a failure");
}
