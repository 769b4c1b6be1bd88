//! Any daemon answers any request.

use std::collections::HashSet;
use std::process::Command;
use std::thread;

use forkling_engine::{CheckpointOptions, CreateOptions, ErrorKind, ListOptions, PROBE_TEMPLATE, State};

use super::{ask, metric};
use crate::access::curl;
use crate::common::fleet::{Fleet, KEY, Member};
use crate::common::{Outcome, eventually};
use crate::team::{json_of, ok, request};
use crate::twin::{MIB, Twin};

#[test]
fn a_sandboxs_whole_life_goes_through_a_different_daemon_at_each_step() {
    let fleet = Fleet::new("anywhere");
    let [a, b, c] = &fleet.members(&[]);
    let mut twin = Twin::create(a, 128 * MIB);
    twin.write(b, 0, 300, 1);
    assert_eq!([b, c].map(|other| other.runner_of(&twin.id)), [a.name.clone(), a.name.clone()]);
    assert!(metric(b, "forwarded_requests_total") > 0 && metric(a, "forwarded_requests_total") == 0);
    let mut usage = ListOptions::default();
    usage.usage = true;
    let listed = c.list_with(&usage).unwrap().remove(0);
    assert!(listed.state == State::Running && listed.usage.unwrap().resident_bytes > MIB);
    assert!(c.stats().unwrap()[0].private_bytes > MIB && ok(&c.forkling, "ls").contains(" running "));

    // Neither waits for the bucket.
    let mut named = CheckpointOptions::default();
    named.name = Some("start".into());
    c.checkpoint(&twin.id[..8], &named).unwrap();
    let start = Twin { id: "start".into(), ..twin.clone() };
    let mut child = start.fork(b, 1).remove(0);
    child.write(c, 10, 10, 2);
    let step = b.checkpoint(&child.id, &CheckpointOptions::default()).unwrap().id;
    let tree = c.tree(Some(&twin.id)).unwrap();
    let origins = Vec::from_iter(tree.iter().map(|node| node.origin.as_deref()));
    assert_eq!(origins, [None, Some(&*twin.id), Some(&tree[1].id), Some(&child.id)]);

    // It is gone by the time that a new daemon reads the records.
    b.remove(&child.id).unwrap();
    assert_eq!(c.inspect(&child.id).unwrap_err().kind(), ErrorKind::NotFound);
    let late = fleet.member(3, &[]);
    assert_eq!(late.tree(None).unwrap().last().unwrap().origin.as_ref(), Some(&tree[1].id));

    let mut other = Twin::create(c, 128 * MIB);
    b.rollback(&other.id, &step).unwrap();
    other.model = child.model;
    other.check(a, 0, 400);
    assert!(b.pause(&twin.id).unwrap().in_bucket);
    assert_eq!(c.list().unwrap()[0].state, State::Paused);
    twin.check(c, 0, 400);
    assert_eq!(b.runner_of(&twin.id), a.name, "it resumes where its layers are");
    let copy = c.import(b.export(&twin.id).unwrap(), &Default::default()).unwrap().id;
    Twin { id: copy, ..twin.clone() }.check(a, 0, 400);

    assert_eq!(late.remove_tree(&twin.id, None).unwrap().len(), 3);
    assert!(
        [a, b, c, &late]
            .iter()
            .all(|any| any.list().unwrap().len() == 2 && any.checkpoints().unwrap().is_empty())
    );
}

#[test]
fn a_name_is_given_once_however_many_daemons_are_asked_at_once() {
    let fleet = Fleet::new("one-name");
    let members: [Member; 3] = fleet.members(&[]);
    let mut options = CreateOptions::default();
    (options.template, options.name) = (PROBE_TEMPLATE.into(), Some("work".into()));
    let mut seen = HashSet::new();
    for round in 0..3 {
        let made = thread::scope(|scope| {
            members
                .each_ref()
                .map(|any| scope.spawn(|| any.create(&options).unwrap().id))
                .map(|it| it.join().unwrap())
        });
        assert!(made.iter().all(|id| *id == made[0]) && seen.insert(made[0].clone()), "{made:?}");
        let other = ok(&members[round].forkling, "create -t probe");
        members[round]
            .forkling
            .run(&["checkpoint", &other, "--name", "work"])
            .refused("belongs to a sandbox");
        members[round].remove("work").unwrap();
    }
}

#[test]
fn e2bs_routes_tokens_and_idempotency_keys_hold_on_every_daemon() {
    let fleet = Fleet::new("e2b-anywhere");
    let members: [Member; 3] = fleet.members(&[]);
    let [a, b, c] = &members;
    let made = members.each_ref().map(|any| {
        let url = format!("{}/sandboxes", any.status().url);
        let (_, made) = curl(
            &any.forkling,
            &["-H", "Idempotency-Key: 7", "--data", r#"{"templateID": "probe"}"#, &url],
            &[],
        );
        serde_json::from_str::<serde_json::Value>(&made).unwrap()
    });
    assert!(made.iter().all(|it| *it == made[0]), "{made:#?}");
    let [id, token] = ["sandboxID", "envdAccessToken"].map(|field| made[0][field].as_str().unwrap());
    for any in &members {
        let files = |token: &str| {
            let headers = [format!("E2b-Sandbox-Id: {id}"), format!("X-Access-Token: {token}")];
            let url = format!("{}/files?path=/x", any.status().url);
            curl(&any.forkling, &["-H", &headers[0], "-H", &headers[1], &url], &[])
        };
        assert!(files("wrong").0 == "401" && files(token).1.contains("is a probe guest"));
    }
    assert_eq!(ask(a, &format!("POST /sandboxes/{id}/pause"), "{}").0, 204);
    assert_eq!(ask(b, &format!("POST /sandboxes/{id}/pause"), "{}").0, 409);
    assert_eq!(ask(c, &format!("POST /v2/sandboxes/{id}/connect"), r#"{"timeout": 600}"#).0, 201);
    assert_eq!(ask(a, &format!("POST /sandboxes/{id}/snapshots"), r#"{"name": "clean"}"#).0, 201);
    assert_eq!(ask(b, "POST /sandboxes", r#"{"templateID": "clean:default"}"#).0, 201);
    let snapshot = format!(r#"{{"templateID": "{}"}}"#, c.checkpoints().unwrap()[0].id);
    assert_eq!(ask(b, "POST /v3/templates", r#"{"name": "clean"}"#).0, 409);
    assert_eq!(ask(c, "DELETE /templates/clean", "").0, 204);
    assert!(members.iter().all(|any| ask(any, "POST /sandboxes", &snapshot).0 == 404));
    assert_eq!(ask(c, "GET /v2/sandboxes", "").1.as_array().unwrap().len(), 2);
    assert_eq!(ask(b, &format!("POST /sandboxes/{id}/timeout"), r#"{"timeout": 1}"#).0, 204);
    eventually("it timed out", || {
        members.iter().all(|any| ask(any, &format!("GET /sandboxes/{id}"), "").0 == 404)
    });
}

#[test]
fn a_build_a_ticket_and_a_lease_begin_on_one_daemon_and_end_on_another() {
    let fleet = Fleet::new("several-steps");
    let members: [Member; 3] = fleet.members(&[]);
    for (place, first) in members.iter().enumerate() {
        let [second, third] = [1, 2].map(|step| &members[(place + step) % 3]);
        let (_, ticket) = ask(first, "POST /forkling/v1/tickets", "");
        let redeem = |any: &Member| {
            request(
                &any.status().url,
                None,
                "POST /forkling/v1/sessions",
                &format!(r#"{{"ticket": {ticket}}}"#),
            )
        };
        assert_eq!(json_of(&redeem(second).1)["key"], KEY);
        assert_eq!(redeem(third).0, 401);

        let (_, build) = ask(first, "POST /v3/templates", r#"{"name": "web"}"#);
        let path = link_of(second);
        assert!(path.starts_with(&second.status().url), "{path}");
        let upload = format!("PUT /template-files/{}", path.split_once("/template-files/").unwrap().1);
        assert_eq!(request(&third.status().url, None, &upload, "an archive").0, 200);
        let status = format!("GET /templates/web/builds/{}/status", build["buildID"].as_str().unwrap());
        assert_eq!(ask(third, &status, "").1["status"], "waiting");

        let mut twin = Twin::create(first, 128 * MIB);
        twin.write(first, 0, 50, place as u64);
        ok(&second.forkling, &format!("template build mine --from {}", twin.id));
        Twin { id: ok(&third.forkling, "create -t mine"), ..twin.clone() }.check(first, 0, 60);
        drop(third.lease(&twin.id).unwrap());
        eventually("the lease's end removed it", || second.inspect(&twin.id).is_err());
    }
}

/// The link for an upload, which needs a request with a `Host`.
fn link_of(member: &Member) -> String {
    let (_, link) =
        curl(&member.forkling, &[&format!("{}/templates/web/files/abc", member.status().url)], &[]);
    serde_json::from_str::<serde_json::Value>(&link).unwrap()["url"].as_str().unwrap().to_owned()
}

#[test]
fn only_a_daemon_with_the_secret_is_heard_as_a_peer() {
    let fleet = Fleet::new("strangers");
    let a = fleet.member(0, &[]);
    assert_eq!(ask(&a, "POST /ask", r#""save_usage""#).0, 501);
    let address = a.status().url.replace("http://", "");
    for protocol in ["forkling-control/1", "forkling-forward/1"] {
        let mut openssl = Command::new("openssl");
        openssl.args(["s_client", "-quiet", "-alpn", protocol, "-connect", &address]);
        let refused = Outcome::of(&mut openssl, b"GET /health HTTP/1.0\r\n\r\n");
        assert!(refused.stdout.is_empty() && refused.stderr.contains("certificate required"), "{refused:#?}");
    }

    // Its list has the first daemon's address, and its secret and its bucket are another fleet's.
    let other = Fleet::new("strangers-other");
    let stranger = other.member(0, &[&format!("--peers={address}")]);
    assert!(stranger.forkling.logged().contains("does it have the same --fleet-secret-file?"));
    assert_eq!([&a, &stranger].map(|any| any.daemons().unwrap().len()), [1, 1]);
}
