//! What each release stored still opens. The fixtures were saved on the emulated host, which every machine has.

use std::fs::{self, File};
use std::path::Path;

use forkling_engine::{EventOptions, ReportOptions, State};
use forkling_guest_kernel::probe::Model;

use crate::common::Forkling;
use crate::common::fleet::Fleet;
use crate::common::s3::S3;
use crate::team::{project, run_as};
use crate::twin::{MIB, Twin};

const BUCKET_FOLDERS: [&str; 9] =
    ["records", "manifests", "layers", "hot", "names", "changes", "team", "events", "usage"];

fn emulated(mut forkling: Forkling) -> Forkling {
    forkling.host = "emulated";
    forkling
}

/// The checkpoint, and the paused sandbox, of a fixture.
fn twins() -> [Twin; 2] {
    let mut filled = Twin { id: "filled".into(), model: Model::new(), pages: 0 };
    filled.model.ping();
    filled.model.fill(0, 40);
    let mut saved = Twin { id: "saved".into(), ..filled.clone() };
    saved.model.write(510, 3, 1);
    saved.model.zero(10, 20);
    [filled, saved]
}

fn check_whole(forkling: &Forkling) {
    let (client, [filled, saved]) = (forkling.serve(&[]), twins());
    assert_eq!(client.inspect(&saved.id).unwrap().state, State::Paused);
    [filled, saved].into_iter().for_each(|twin| twin.fork(&client, 1)[0].check(&client, 0, 600));
    assert!(forkling.ok(&["verify"]).ends_with("all is sound"));
}

/// Both the fleet's old home and a new one have its project.
fn check_fleet(fleet: &Fleet, folder: &Path) {
    let key = fs::read_to_string(folder.join("key")).unwrap();
    for mut home in [Forkling::at(folder.join("in-fleet")), fleet.home(1)] {
        home.prefer_native();
        let member = fleet.join(home, 0, &[]);
        let client = member.with_key(&key);
        assert_eq!(client.secrets().unwrap()[0].hosts, ["example.com"]);
        let events = client.events(&EventOptions::default()).unwrap();
        let kinds = Vec::from_iter(events.iter().map(|event| event.kind.as_str()));
        assert_eq!(kinds, ["key.created", "secret.created", "sandbox.created", "sandbox.removed"]);
        assert!(client.report(&ReportOptions::default()).unwrap()[0].memory_gib_seconds > 0.0);
    }
}

#[test]
fn the_homes_buckets_and_exports_of_every_released_format_open_whole() {
    let fixtures =
        Vec::from_iter(fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures")).unwrap());
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        let (path, folder) =
            (fixture.unwrap().path(), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        tar::Archive::new(File::open(&path).unwrap()).unpack(&folder).unwrap();
        let (alone, [_, mut saved]) = (emulated(Forkling::at(folder.path().join("home"))), twins());
        check_whole(&alone);
        let id = alone.ok(&["import", folder.path().join("export").to_str().unwrap()]);
        Twin { id, ..saved.clone() }.check(&alone.client(), 0, 600);
        saved.ping(&alone.client());
        saved.check(&alone.restart(&[]), 0, 600);
        drop(alone);

        let s3 = S3::start();
        for entry in tar::Archive::new(File::open(&path).unwrap()).entries().unwrap() {
            let name = entry.unwrap().path().unwrap().display().to_string();
            if let Some(key) = name.strip_prefix("bucket/") {
                s3.bucket.put(key, fs::read(folder.path().join(&name)).unwrap()).unwrap();
            }
        }
        for forkling in [Forkling::new("fixture"), Forkling::at(folder.path().join("member"))] {
            let mut forkling = emulated(forkling);
            s3.connect(&mut forkling);
            check_whole(&forkling);
        }
        if folder.path().join("in-fleet").exists() {
            check_fleet(&Fleet::on(s3, "fixture"), folder.path());
        }
    }
}

/// What a release that changes a format adds to `tests/fixtures`.
#[test]
#[ignore = "slow"]
fn a_new_fixture_is_small() {
    let (mut forkling, mut archive) = (emulated(Forkling::new("new-fixture")), tar::Builder::new(Vec::new()));
    archive.mode(tar::HeaderMode::Deterministic);
    let add_home = |archive: &mut tar::Builder<_>, forkling: &Forkling, name: &str| {
        for file in ["catalog.sqlite", "bucket.json"]
            .into_iter()
            .filter(|file| forkling.home.path().join(file).exists())
        {
            archive.append_path_with_name(forkling.home.path().join(file), format!("{name}/{file}")).unwrap();
        }
        archive.append_dir_all(format!("{name}/store"), forkling.home.store()).unwrap();
    };
    let client = forkling.serve(&["--cpu-baseline", "x86-64-v2"]);
    let id = forkling.ok(&["create", "-t", "probe", "--memory", "128M", "--name", "saved"]);
    let mut twin = Twin { id, model: Model::new(), pages: 0 };
    twin.fill(&client, 0, 40);
    forkling.ok(&["checkpoint", "saved", "--name", "filled", "--wait"]);
    twin.write(&client, 510, 3, 1);
    twin.zero(&client, 10, 20);
    let mut files =
        vec![("export".to_owned(), forkling.command(&["export", "saved", "-"]).output().unwrap().stdout)];
    forkling.ok(&["gc"]);
    forkling.ok(&["stop"]);
    add_home(&mut archive, &forkling, "home");

    let s3 = S3::start();
    s3.connect(&mut forkling);
    forkling.serve(&["--cache-size", "1K"]);
    forkling.ok(&["drain"]);
    add_home(&mut archive, &forkling, "member");
    let fleet = Fleet::on(s3, "fixture");
    let member = fleet.member(0, &[]);
    let key = project(&member.forkling, "web");
    run_as(&member.forkling, &key, "secret set token --host example.com").ok();
    let client = member.with_key(&key);
    client.remove(&Twin::create(&client, 128 * MIB).id).unwrap();
    member.forkling.ok(&["drain"]);
    add_home(&mut archive, &member.forkling, "in-fleet");
    files.push(("key".to_owned(), key.into()));

    let s3 = &fleet.s3;
    let listed = |folder| {
        s3.bucket.list(folder).unwrap().into_iter().map(move |found| format!("{folder}/{}", found.name))
    };
    for key in BUCKET_FOLDERS.into_iter().flat_map(listed).chain(["forkling.json".to_owned()]) {
        files.push((format!("bucket/{key}"), s3.bucket.get(&key, 1 << 20).unwrap().unwrap().0));
    }
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, &bytes[..]).unwrap();
    }
    let archive = archive.into_inner().unwrap();
    assert!(archive.len() < 1024 << 10, "{} bytes", archive.len());
    fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join("fixture.tar"), archive).unwrap();
}
