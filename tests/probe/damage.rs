//! Damage is found and named, never reaches a guest, and stops only what needs it.

use std::fs;
use std::path::{Path, PathBuf};

use forkling_engine::State;

use crate::common::{Forkling, eventually};
use crate::twin::{MIB, Twin};

/// Two paused sandboxes, with the largest layer and the checkpoint file that only the first needs.
fn stopped_home(name: &str) -> (Forkling, [Twin; 2], [PathBuf; 2]) {
    let forkling = Forkling::for_probes(name);
    let client = forkling.serve(&[]);
    let [mut victim, mut bystander] = [(); 2].map(|()| Twin::create(&client, 128 * MIB));
    victim.write(&client, 0, 5000, 1);
    bystander.write(&client, 0, 100, 2);
    let checkpoint = client.pause(&victim.id).unwrap().checkpoint.id;
    client.collect().unwrap();
    forkling.ok(&["stop"]);
    let files = forkling.stored().into_iter().map(|file| forkling.home.store().join(file));
    let layer = files.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let checkpoint = forkling.home.store().join(format!("{checkpoint}.checkpoint"));
    (forkling, [victim, bystander], [layer, checkpoint])
}

fn name_of(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

#[test]
fn a_flipped_bit_stops_the_guest_that_reaches_it_and_no_other() {
    let (forkling, [mut victim, mut bystander], [layer, _]) = stopped_home("flipped");
    let sound = fs::read(&layer).unwrap();
    let mut damaged = sound.clone();
    damaged[sound.len() / 2] ^= 1;
    fs::write(&layer, damaged).unwrap();

    let client = forkling.serve(&[]);
    let verdict = forkling.run(&["verify"]);
    assert!(
        verdict.code == 125 && verdict.stdout.starts_with(&format!("sandbox {}: ", victim.id)),
        "{verdict:#?}"
    );
    assert!(
        verdict.stdout.contains(name_of(&layer)) && !verdict.stdout.contains(&bystander.id),
        "{verdict:#?}"
    );
    assert!(victim.probe(&client).checksum(0, 5000).is_err(), "the guest was given a damaged page");
    eventually("it was interrupted", || client.inspect(&victim.id).unwrap().state == State::Interrupted);
    let reason = client.inspect(&victim.id).unwrap().reason.unwrap();
    assert!(reason.contains(name_of(&layer)) && reason.contains("does not match its checksum"), "{reason}");
    bystander.check(&client, 0, 200);

    forkling.restart(&["--eager"]);
    forkling.run(&["resume", &victim.id]).refused("does not match its checksum");

    // Nothing was thrown away meanwhile, so a backup mends it.
    fs::write(&layer, sound).unwrap();
    let client = forkling.restart(&[]);
    assert!(forkling.ok(&["verify"]).ends_with("all is sound"));
    client.resume(&victim.id).unwrap();
    victim.check(&client, 0, 5000);
}

#[test]
fn a_file_that_is_cut_missing_or_of_an_unknown_version_is_refused_by_name() {
    let (forkling, [mut victim, mut bystander], files) = stopped_home("refused");
    for path in files {
        let sound = fs::read(&path).unwrap();
        let mut newer = sound.clone();
        newer[8] = 99;
        let cases = [
            (Some(&sound[..sound.len() - 1]), "cut short"),
            (Some(&newer), "format version 99"),
            (None, "No such file"),
        ];
        for (contents, cause) in cases {
            contents.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
            let client = forkling.restart(&[]);
            for command in ["resume", "fork"] {
                let refusal = forkling.run(&[command, &victim.id]);
                assert!(refusal.stderr.contains(name_of(&path)), "{refusal:#?}");
                refusal.refused(cause);
            }
            assert!(forkling.run(&["verify"]).stdout.contains(cause));
            assert_eq!(client.inspect(&victim.id).unwrap().state, State::Paused);
            bystander.check(&client, 0, 200);
        }
        fs::write(&path, sound).unwrap();
    }
    victim.check(&forkling.restart(&[]), 0, 5000);

    forkling.ok(&["stop"]);
    let path = forkling.home.path().join("catalog.sqlite");
    let mut catalog = fs::read(&path).unwrap();
    // SQLite keeps the user's version at byte 60.
    catalog[63] = 99;
    fs::write(&path, catalog).unwrap();
    let stored = forkling.stored();
    forkling.run(&["ls"]).refused("catalog.sqlite has format version 99");
    assert_eq!(forkling.stored(), stored);
}

#[test]
fn a_damaged_template_boots_anew_once_it_is_found() {
    let forkling = Forkling::for_probes("template");
    let client = forkling.serve(&[]);
    client.remove(&Twin::create(&client, 128 * MIB).id).unwrap();
    forkling.ok(&["stop"]);
    let layer = forkling.stored().into_iter().find(|file| file.ends_with(".layer")).unwrap();
    fs::write(forkling.home.store().join(layer), "damaged").unwrap();

    let client = forkling.serve(&[]);
    assert!(forkling.run(&["verify"]).stdout.contains("it will boot anew"));
    Twin::create(&client, 128 * MIB).ping(&client);
}
