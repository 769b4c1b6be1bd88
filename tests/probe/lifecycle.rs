//! States, names and listings, as scripts see them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use forkling_engine::{CreateOptions, PROBE_TEMPLATE, State};
use forkling_guest_kernel::probe::Probe;
use rustix::process::Signal;

use crate::common::size::by_speed;
use crate::common::{Forkling, eventually, signal};
use crate::twin::{MIB, Twin};

#[test]
fn the_first_command_starts_the_daemon_and_stop_pauses_everything() {
    let forkling = Forkling::for_probes("story");
    let id = forkling.ok(&["create", "-t", "probe", "--name", "first", "--memory", "0.25 GB"]);
    assert_eq!(forkling.ok(&["create", "-t", "probe", "--name", "first", "--memory", "256M"]), id);
    forkling
        .run(&["create", "-t", "probe", "--name", "first"])
        .refused("the name first belongs to a sandbox");
    let children = forkling.ok(&["fork", &id[..8], "-n", "2"]);
    let children: Vec<_> = children.lines().collect();
    forkling.ok(&["pause", "first"]);

    let states = || {
        let listed = forkling.json(&["ls"]);
        let row = |row: &serde_json::Value| {
            format!("{} {} {}", row["id"].as_str().unwrap(), row["name"], row["state"])
        };
        listed.as_array().unwrap().iter().map(row).collect::<Vec<_>>()
    };
    let child = |index: usize, state: &str| format!("{} null \"{state}\"", children[index]);
    let first = format!("{id} \"first\" \"paused\"");
    assert_eq!(states(), [first.clone(), child(0, "running"), child(1, "running")]);
    assert_eq!(forkling.json(&["inspect", children[0]])["parent"], *id);

    let status = forkling.json(&["status"]);
    assert!(status["url"].as_str().unwrap().starts_with("http://127.0.0.1:") && status["host"].is_string());
    let processes = forkling.children();
    forkling.ok(&["stop"]);
    forkling.run(&["status"]).refused("no daemon is serving");
    assert!(processes.iter().all(|pid| !std::fs::exists(format!("/proc/{pid}")).unwrap()));
    assert_eq!(states(), [first, child(0, "paused"), child(1, "paused")]);

    forkling.ok(&["rm", "first", children[0]]);
    forkling.ok(&["resume", children[1]]);
    assert_eq!(states(), [child(1, "running")]);
}

#[test]
fn sigterm_to_the_daemon_and_all_its_processes_pauses_everything_first() {
    let forkling = Forkling::for_probes("sigterm");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.write(&client, 0, 500, 1);
    for pid in forkling.children().into_iter().chain([client.status().pid]) {
        signal(pid, Signal::TERM);
    }
    eventually("the daemon stopped", || !forkling.home.is_locked());

    let client = forkling.serve(&[]);
    assert_eq!(client.inspect(&twin.id).unwrap().state, State::Paused);
    twin.check(&client, 0, 500);
}

#[test]
fn an_interrupted_sandbox_goes_back_only_when_told_to() {
    let forkling = Forkling::for_probes("interrupted");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.write(&client, 0, 500, 1);
    let paused = client.pause(&twin.id).unwrap().checkpoint;
    let mut at_the_pause = twin.clone();
    twin.write(&client, 0, 500, 2);
    forkling.kill_daemon();

    let client = forkling.serve(&[]);
    let info = client.inspect(&twin.id).unwrap();
    assert_eq!((info.state, &info.checkpoint.id), (State::Interrupted, &paused.id));
    for command in [&["exec", &twin.id, "true"][..], &["fork", &twin.id], &["pause", &twin.id]] {
        forkling.run(command).refused(&format!("takes it back to its state of {}", paused.sealed_at));
    }
    assert!(forkling.run(&["resume", &twin.id]).stderr.contains("was interrupted, and went back"));
    at_the_pause.check(&client, 0, 500);
}

#[test]
#[ignore = "slow"]
fn time_without_a_daemon_brings_no_removal_nearer_and_an_interrupted_sandbox_is_kept() {
    let forkling = Forkling::for_probes("downtime");
    let client = forkling.serve(&[]);
    client.remove(&Twin::create(&client, 128 * MIB).id).unwrap();
    let life = Duration::from_secs(by_speed(8, 40));
    let mut options = CreateOptions::default();
    (options.template, options.shape.memory_bytes) = (PROBE_TEMPLATE.into(), 128 * MIB);
    options.settings.lifetime.retain_for(Some(life.as_secs()));
    let retained = client.create(&options).unwrap().id.to_string();
    options.settings.lifetime.time_out_in(life);
    let [timed, crashed] = [(); 2].map(|()| client.create(&options).unwrap().id.to_string());
    client.pause(&retained).unwrap();
    forkling.ok(&["checkpoint", &timed, "--wait", "--expire", &format!("{}s", life.as_secs())]);
    Probe::new(client.console(&crashed).unwrap()).crash().unwrap();
    eventually("it ended", || client.inspect(&crashed).unwrap().state == State::Exited);
    forkling.ok(&["stop"]);
    std::thread::sleep(life);

    let restarted_ms = u64::try_from(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis()).unwrap();
    let client = forkling.serve(&[]);
    let ends = [
        client.inspect(&timed).unwrap().settings.lifetime.deadline_ms,
        client.inspect(&retained).unwrap().expires_ms,
        client.checkpoints().unwrap()[0].expires_ms,
    ];
    assert!(ends.iter().all(|end| end.unwrap() > restarted_ms), "{ends:?}");
    eventually("their time was up", || {
        let left = client.list().unwrap();
        left.len() == 1
            && left[0].settings.lifetime.deadline_ms.is_none()
            && client.checkpoints().unwrap().is_empty()
    });
    client.resume(&crashed).unwrap();
}

#[test]
fn a_guest_that_ends_leaves_its_sandbox_exited_with_the_reason() {
    let forkling = Forkling::for_probes("exited");
    let client = forkling.serve(&[]);
    let [quitter, crasher] = [(); 2].map(|()| Twin::create(&client, 128 * MIB));
    quitter.probe(&client).shut_down().unwrap();
    crasher.probe(&client).crash().unwrap();
    for (twin, reason) in [(quitter, "the guest shut down"), (crasher, "the guest crashed")] {
        eventually("the guest ended", || client.inspect(&twin.id).unwrap().state == State::Exited);
        forkling.run(&["pause", &twin.id]).refused(reason);
    }
}

#[test]
fn removing_sandboxes_frees_their_files_and_spares_their_forks() {
    let forkling = Forkling::for_probes("removal");
    let client = forkling.serve(&[]);
    let mut parent = Twin::create(&client, 128 * MIB);
    let template_alone = forkling.stored();
    parent.write(&client, 0, 500, 1);
    client.pause(&parent.id).unwrap();
    parent.write(&client, 400, 500, 2);
    // The child rests on one layer that is on disk and one that never was.
    let mut child = parent.fork(&client, 1).remove(0);
    client.remove(&parent.id).unwrap();

    let client = forkling.restart(&[]);
    child.check(&client, 0, 1000);
    client.remove(&child.id).unwrap();
    eventually("only the template's files were left", || forkling.stored() == template_alone);
}

#[test]
fn the_api_is_open_to_the_homes_owner_alone() {
    let forkling = Forkling::for_probes("owner");
    let address = forkling.serve(&[]).status().url.replace("http://", "");
    let key_file = forkling.home.path().join("key");
    let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(forkling.home.path()), mode(&key_file)), (0o700, 0o600));

    let status_with = |header: &str| {
        let mut stream = TcpStream::connect(&address).unwrap();
        write!(stream, "GET /forkling/v1/sandboxes HTTP/1.1\r\nhost: x\r\n{header}\r\n").unwrap();
        let mut line = [0; 12];
        stream.read_exact(&mut line).unwrap();
        String::from_utf8_lossy(&line[9..]).into_owned()
    };
    let key = std::fs::read_to_string(key_file).unwrap();
    let headers = [
        "",
        "x-api-key: \r\n",
        &format!("x-api-key: {}\r\n", &key[..20]),
        &format!("x-api-key: {}\r\n", key.trim()),
    ];
    assert_eq!(headers.map(status_with), ["401", "401", "401", "200"]);
}

#[test]
fn a_second_daemon_on_one_home_is_refused() {
    let forkling = Forkling::for_probes("second");
    let client = forkling.serve(&[]);
    forkling.run(&["serve"]).refused("another daemon is using");
    assert_eq!(forkling.json(&["status"])["pid"], client.status().pid);
    Twin::create(&client, 128 * MIB).ping(&client);
}
