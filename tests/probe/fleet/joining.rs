//! A home that has served alone joins a fleet.

use std::fs;

use forkling_engine::{EventInfo, EventOptions};

use crate::common::fleet::Fleet;
use crate::team::{ok, project, run_as};
use crate::twin::{MIB, Twin};

#[test]
fn a_home_brings_all_that_it_has_into_a_fleet_and_what_is_wrong_is_named() {
    let fleet = Fleet::new("joining");
    let mut home = fleet.home(0);
    let client = home.serve(&[]);
    let key = project(&home, "old");
    let mut twin = Twin::create(&client.with_key(&key), 128 * MIB);
    twin.write(&client.with_key(&key), 0, 100, 1);
    ["secret set token --host example.com", "volume create data --size 1M"]
        .iter()
        .for_each(|line| _ = run_as(&home, &key, line).ok());
    let file = fleet.shared.path().join("key").display().to_string();
    run_as(&home, &key, &format!("volume cp {file} data:/kept")).ok();
    let events = client.with_key(&key).events(&EventOptions::default()).unwrap();
    home.ok(&["stop"]);

    let serve = |home: &crate::common::Forkling, changed: &str| {
        let name = changed.split('=').next().unwrap();
        let flags = fleet.flags(0);
        let others = flags.iter().map(String::as_str).filter(|flag| !flag.starts_with(name));
        home.run(&Vec::from_iter(["serve", changed].into_iter().chain(others)))
    };
    serve(&home, "--log-json").refused("give one with --store");
    fleet.s3.connect(&mut home);
    serve(&home, "--peers=forkling.internal").refused("is not HOST:PORT");
    serve(&home, "--volumes=/nowhere").refused("is not a folder");
    serve(&home, "--fleet-secret-file=/dev/null").refused("at least 32 ASCII characters");
    let first = fleet.member(1, &[]);
    serve(&home, "--eager").refused("move all that is in it");
    for volume in fs::read_dir(home.home.path().join("volumes")).unwrap().flatten() {
        fs::rename(volume.path(), fleet.shared.path().join("volumes").join(volume.file_name())).unwrap();
    }
    serve(&home, &format!("--fleet-secret-file={file}")).refused("has another secret");

    let theirs = project(&first.forkling, "old");
    run_as(&first.forkling, &theirs, "volume create data").ok();
    serve(&home, "--eager").refused("each have a volume old/data");
    assert_eq!(
        home.serve(&[]).with_key(&key).secrets().unwrap().len(),
        1,
        "a refusal leaves the home as it was"
    );
    home.ok(&["stop"]);
    run_as(&first.forkling, &theirs, "volume rm data").ok();

    let joined = fleet.join(home, 0, &[]);
    let elsewhere = first.with_key(&key);
    twin.check(&elsewhere, 0, 200);
    assert!(run_as(&first.forkling, &key, "volume ls data").ok().contains("kept"));
    assert_eq!(elsewhere.secrets().unwrap().len(), 1);
    let shared = elsewhere.events(&EventOptions::default()).unwrap();
    let ids = |events: &[EventInfo]| Vec::from_iter(events.iter().map(|event| event.id.clone()));
    assert_eq!(ids(&shared[3..][..events.len()]), ids(&events));
    assert_eq!(ok(&first.forkling, "status").matches("daemon  ").count(), 2);
    joined.forkling.ok(&["stop"]);
    joined.forkling.run(&["serve"]).refused("belongs to a fleet");
}
