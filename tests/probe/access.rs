//! The daemon's port: TLS, limits, its description, its metrics and its log.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use rustix::process::Uid;

use crate::common::tls::Certificate;
use crate::common::{Forkling, Outcome};
use crate::inside::in_emulated_host;
use crate::twin::{MIB, Twin};

/// Returns the status and the body.
pub fn curl(forkling: &Forkling, arguments: &[&str], input: &[u8]) -> (String, String) {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--show-error", "--noproxy", "*", "--write-out", "%{http_code}", "--header"]);
    let mut body = Outcome::of(
        curl.arg(format!("Authorization: Bearer {}", forkling.client().key())).args(arguments),
        input,
    )
    .ok();
    (body.split_off(body.len() - 3), body)
}

pub fn status_without_key(forkling: &Forkling, path: &str) -> String {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--noproxy", "*", "--output", "/dev/null", "--write-out", "%{http_code}"]);
    Outcome::of(curl.arg(format!("{}{path}", forkling.client().status().url)), &[]).ok()
}

#[test]
fn only_health_and_readiness_need_no_key() {
    let forkling = Forkling::for_probes("health");
    forkling.serve(&[]);
    let statuses = ["/health", "/ready", "/metrics", "/forkling/v1/sandboxes/x/export"]
        .map(|path| status_without_key(&forkling, path));
    assert_eq!(statuses, ["200", "200", "401", "401"]);
}

#[test]
fn tls_is_served_on_the_same_port_on_both_hosts() {
    let certificate = Certificate::new("IP:127.0.0.1");
    let Certificate { authority, key, .. } = &certificate;
    let mut forkling = Forkling::for_probes("tls");
    forkling.run(&["serve", "--tls-cert", key, "--tls-key", key]).refused("key.pem for TLS");
    for host in [forkling.host, "emulated"] {
        forkling.host = host;
        let client = forkling.serve(&certificate.flags());
        let url = format!("{}/v2/sandboxes", client.status().url.replace("http:", "https:"));
        assert_eq!(curl(&forkling, &["--cacert", authority, &url], &[]), ("200".into(), "[]".into()));
        forkling.ok(&["stop"]);
    }
}

/// Inside the emulated host, where every address is still out of anyone's reach.
#[test]
#[ignore = "slow"]
fn listening_beyond_loopback_needs_tls_or_a_proxy_that_ends_it() {
    in_emulated_host(
        |_| (),
        |_| {
            let forkling = Forkling::for_probes("plain");
            for address in ["0.0.0.0", "::"] {
                forkling.run(&["serve", "--listen", address]).refused("without TLS");
            }
            let client = forkling.serve(&["--listen", "0.0.0.0", "--behind-tls-proxy"]);
            assert!(client.list().unwrap().is_empty());
        },
    );
}

/// Inside the emulated host, where the test is root and can be a second user.
#[test]
#[ignore = "slow"]
fn a_forwarded_port_refuses_other_users() {
    in_emulated_host(
        |_| (),
        |_| {
            let forkling = Forkling::for_probes("forward");
            let twin = Twin::create(&forkling.serve(&[]), 128 * MIB);
            let mut command = forkling.command(&["forward", &twin.id, "0:80"]);
            let mut forward = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            let address = BufReader::new(forward.stdout.take().unwrap()).lines().next().unwrap().unwrap();
            let connect = move || {
                rustix::thread::set_thread_uid(Uid::from_raw(1234)).unwrap();
                TcpStream::connect(address).unwrap()
            };
            let mut link = std::thread::spawn(connect).join().unwrap();
            let received = link.read(&mut [0]);
            let said = BufReader::new(forward.stderr.take().unwrap()).lines().next().unwrap().unwrap();
            forward.kill().and_then(|()| forward.wait()).unwrap();
            assert_eq!(received.unwrap(), 0);
            assert!(said.contains("refused a connection from user 1234"), "{said}");
        },
    );
}

#[test]
fn every_described_route_exists_and_any_other_is_refused() {
    let forkling = Forkling::for_probes("routes");
    let url = forkling.serve(&[]).status().url.clone();
    let description: serde_json::Value =
        serde_json::from_str(&curl(&forkling, &[&format!("{url}/forkling/v1/openapi.json")], &[]).1).unwrap();
    let paths = description["paths"].as_object().unwrap();
    assert!(paths.len() > 25);
    for (path, methods) in
        paths.iter().filter(|(path, _)| !path.ends_with("/shutdown") && !path.ends_with("/drain"))
    {
        for method in methods.as_object().unwrap().keys().filter(|key| *key != "parameters") {
            let target = format!("{url}{}", path.replace(['{', '}'], ""));
            let (status, body) = curl(
                &forkling,
                &["--request", &method.to_uppercase(), "--data", r#"{"unheard-of":1}"#, &target],
                &[],
            );
            let expected =
                if path.starts_with("/template-files/") { &["401"][..] } else { &["200", "400", "404"] };
            assert!(expected.contains(&status.as_str()), "{method} {path}: {status} {body}");
        }
    }
    let (status, body) = curl(&forkling, &[&format!("{url}/teams")], &[]);
    assert!(status == "501" && body.contains("does not support GET /teams"), "{status} {body}");
    let create =
        |body: &[u8]| curl(&forkling, &["--data-binary", "@-", &format!("{url}/v2/sandboxes")], body);
    assert!(create(br#"{"templateID":"probe","gpu":true}"#).1.contains("unknown field `gpu`"));
    assert!(create(br#"["probe"]"#).1.contains("must be an object"));
    assert_eq!(create(&vec![b' '; 2 << 20]).0, "413");
}

#[test]
fn metrics_time_each_phase_and_the_log_is_json_without_the_key() {
    let forkling = Forkling::for_probes("telemetry");
    let client = forkling.serve(&["--log-json", "--log-level", "debug"]);
    let twin = Twin::create(&client, 128 * MIB);
    twin.fork(&client, 2);
    client.pause(&twin.id).unwrap();
    let metrics = curl(&forkling, &[&format!("{}/metrics?key={}", client.status().url, client.key())], &[]).1;
    let stored = format!("forkling_store_bytes {}", client.usage().unwrap().stored_bytes);
    for line in [
        "forkling_phase_seconds_count{phase=\"fork\"} 1",
        "forkling_phase_seconds_count{phase=\"restore\"} 3",
        "forkling_sandboxes{state=\"running\"} 2",
        "forkling_guest_memory_bytes 268435456",
        &stored,
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} in {metrics}");
    }
    let log = forkling.logged();
    let mut records = log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    assert!(records.any(|record| record["path"] == "/metrics" && record["status"] == 200), "{log}");
    assert!(!log.contains(client.key()));
}
