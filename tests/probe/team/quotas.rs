//! Quotas, and the report of what was used.

use std::thread;

use serde_json::Value;

use super::{ok, project, request, run_as};
use crate::common::{Forkling, eventually};
use crate::twin::{MIB, Twin};

#[test]
fn each_quota_is_named_and_what_runs_is_not_harmed() {
    let forkling = Forkling::for_probes("quotas");
    let operator = forkling.serve(&[]);
    let key = project(&forkling, "a");
    let (client, url) = (operator.with_key(&key), &operator.status().url);
    let run = |line: &str| run_as(&forkling, &key, line);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.write(&client, 0, 2048, 1);
    let paused = twin.fork(&client, 1).remove(0).id;
    client.pause(&paused).unwrap();

    for (flag, limit, words) in [
        ("running", "1", "a quota of 1 running sandboxes"),
        ("cpus", "1", "a quota of 1 vCPUs"),
        ("memory", "200M", "a quota of 200 MiB of memory"),
    ] {
        ok(&forkling, &format!("project set a --{flag} {limit}"));
        for line in ["create -t probe".to_owned(), format!("fork {}", twin.id), format!("resume {paused}")] {
            run(&line).refused(words);
        }
        let (status, answer) = request(url, Some(&key), "POST /v2/sandboxes", r#"{"templateID":"probe"}"#);
        assert!(status == 429 && answer.contains(words), "{answer}");
        ok(&forkling, &format!("project set a --{flag} off"));
    }
    run("project set a --running 9").refused("default project");

    ok(&forkling, "project set a --stored 1M");
    eventually("the stored bytes were counted", || run(&format!("checkpoint {}", twin.id)).code != 0);
    for line in ["volume create data --size 1M".to_owned(), format!("checkpoint {}", twin.id)] {
        run(&line).refused("a quota of 1 MiB stored");
    }
    // A pause that was refused would lose state.
    client.pause(&twin.id).unwrap();
    ok(&forkling, "project set a --stored off --running 3");
    client.resume(&twin.id).unwrap();

    let made = thread::scope(|scope| {
        let racers = [(); 8].map(|()| scope.spawn(|| client.fork(&twin.id, 1).is_ok()));
        racers.into_iter().filter_map(|racer| racer.join().unwrap().then_some(())).count()
    });
    assert_eq!(made, 2);
    twin.check(&client, 0, 2100);

    ok(&forkling, "project set a --rate 1");
    let list = |key| request(url, Some(key), "GET /v2/sandboxes", "");
    let (_, answer) = (0..1000).map(|_| list(&key)).find(|answer| answer.0 == 429).unwrap();
    assert!(answer.contains("a quota of 1 requests a second") && answer.contains("retry-after"), "{answer}");
    assert_eq!(list(operator.key()).0, 200);
    eventually("the project could ask again", || list(&key).0 == 200);
}

#[test]
fn usage_is_by_project_and_label_and_outlives_sandboxes_and_the_daemon() {
    let forkling = Forkling::for_probes("usage");
    let operator = forkling.serve(&[]);
    let key = project(&forkling, "a");
    let run = |line: &str| run_as(&forkling, &key, line).ok();
    let ids = ["red", "blue"].map(|team| run(&format!("create -t probe --memory 128M --label team={team}")));
    let client = operator.with_key(&key);
    let mut twin = Twin::create(&client, 128 * MIB);
    run(&format!("rm {}", std::mem::replace(&mut twin.id, ids[0].clone())));
    twin.write(&client, 0, 20_000, 1);
    let report =
        |flags: &str| serde_json::from_str::<Vec<Value>>(&run(&format!("usage --json{flags}"))).unwrap();
    let of = |team: &str| report(" --label team").into_iter().find(|row| row["label"] == team).unwrap();
    assert_eq!([&of("red")["running"], &of("red")["memory_bytes"]], [1, 128 * MIB]);
    run(&format!("pause {}", ids[0]));
    assert!(of("red")["stored_bytes"].as_u64() > of("blue")["stored_bytes"].as_u64());
    run(&format!("rm {} {}", ids[0], ids[1]));

    forkling.restart(&[]);
    let red = of("red");
    assert!(red["cpu_seconds"].as_f64() > of("blue")["cpu_seconds"].as_f64(), "{red}");
    assert!(red["memory_gib_seconds"].as_f64() > Some(0.0) && red["running"] == 0, "{red}");
    assert_eq!(report(" --until 2020-01-01")[0]["cpu_seconds"], 0.0);
    assert_eq!(report("").len(), 1);
    let all = forkling.json(&["usage"]);
    let of_default = all.as_array().unwrap().iter().find(|row| row["project"] == "default").unwrap();
    assert_eq!(of_default["cpu_seconds"], 0.0);
    run_as(&forkling, &key, "usage --since yesterday").refused("yesterday");
}
