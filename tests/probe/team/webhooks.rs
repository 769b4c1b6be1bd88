//! Webhooks, against a receiver on loopback.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;

use serde_json::Value;

use super::{ok, run_as};
use crate::common::{Forkling, Outcome, eventually};

/// Takes one delivery, checks its signature as E2B's documents do, and answers with `status`.
pub fn receive(receiver: &TcpListener, secret: &str, status: u16) -> Value {
    let mut link = BufReader::new(receiver.accept().unwrap().0);
    let lines = (&mut link).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let headers = HashMap::<_, _>::from_iter(lines.filter_map(|line| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
    }));
    let mut body = vec![0; headers["content-length"].parse().unwrap()];
    link.read_exact(&mut body).unwrap();
    write!(link.get_ref(), "HTTP/1.1 {status} So\r\nContent-Length: 0\r\n\r\n").unwrap();
    let sign = "openssl dgst -sha256 -binary | base64 | tr -d =";
    let signature = Outcome::of(Command::new("sh").args(["-c", sign]), &[secret.as_bytes(), &body].concat());
    assert_eq!(headers["e2b-signature"], signature.ok());
    serde_json::from_slice(&body).unwrap()
}

#[test]
fn deliveries_are_signed_retried_in_order_and_outlive_a_crash() {
    let forkling = Forkling::for_probes("webhooks");
    let receiver = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = receiver.local_addr().unwrap().port();
    let add = format!("webhook add http://127.0.0.1:{port}/hook --event created,killed");
    forkling.serve(&[]);
    run_as(&forkling, "", &add).refused("the operator can list it");
    run_as(&forkling, "", &format!("webhook add http://localhost:{port}/"))
        .refused("the operator can list it");
    let config = forkling.home.path().join("config.toml");
    fs::write(&config, format!("webhooks = ['localhost:{port}']")).unwrap();
    forkling.restart(&[]);
    let added = ok(&forkling, &add);
    let (_, secret) = added.split_once('\n').unwrap();

    let id = ok(&forkling, "create -t probe --label job=7");
    ok(&forkling, &format!("pause {id}"));
    ok(&forkling, &format!("rm {id}"));
    let refused = receive(&receiver, secret, 500);
    assert_eq!([&refused["type"], &refused["sandbox_id"]], ["sandbox.lifecycle.created", &id]);
    assert_eq!(refused["event_data"]["sandbox_metadata"]["job"], "7");
    eventually("the failure was shown", || ok(&forkling, "webhook ls").contains("it answered 500"));
    assert_eq!(receive(&receiver, secret, 503), refused);
    forkling.kill_daemon();
    drop(receiver);

    let receiver = TcpListener::bind(("127.0.0.1", port)).unwrap();
    forkling.serve(&[]);
    assert_eq!(receive(&receiver, secret, 200), refused);
    assert_eq!(receive(&receiver, secret, 200)["type"], "sandbox.lifecycle.killed");
    assert!(!ok(&forkling, "webhook ls --json").contains(secret));

    // Each delivery asks again whether it may.
    fs::remove_file(config).unwrap();
    forkling.restart(&[]);
    ok(&forkling, "create -t probe");
    eventually("the refusal was shown", || ok(&forkling, "webhook ls").contains("failing: "));
    receiver.set_nonblocking(true).unwrap();
    assert!(receiver.accept().is_err());
}
