//! `export` and `import`.

use std::fs;
use std::path::Path;

use forkling_engine::State;
use forkling_guest_kernel::probe::Model;

use crate::common::size::{by_speed, sized};
use crate::common::{Forkling, Outcome, Random};
use crate::inside::on_a_richer_processor;
use crate::twin::{MIB, Twin};

#[test]
fn an_export_needs_nothing_else_and_leaves_its_source_as_it_was() {
    let (from, to) = (Forkling::for_probes("export-from"), Forkling::for_probes("export-to"));
    let (client, folder) = (from.serve(&[]), tempfile::tempdir().unwrap());
    let [running, saved] = ["a sandbox", "saved"].map(|name| folder.path().join(name).display().to_string());
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.write(&client, 0, 3000, 1);
    from.ok(&["checkpoint", &twin.id, "--name", "saved"]);
    let earlier = twin.clone();
    twin.write(&client, 2000, 2000, 2);
    twin.zero(&client, 100, 600);
    assert_eq!(from.ok(&["export", &twin.id, &running]), "");
    fs::write(&saved, from.command(&["export", "saved", "-"]).output().unwrap().stdout).unwrap();
    let exported = twin.clone();
    assert_eq!(client.inspect(&twin.id).unwrap().state, State::Running);
    twin.check(&client, 0, 4100);

    from.run(&["export", "nobody", &running]).refused("there is no sandbox");
    from.run(&["export", "saved", "/dev/full"]).refused("cannot write /dev/full: No space");
    from.run(&["export", "saved", &format!("{running}/under")]).refused("cannot write");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    drop(from);

    to.serve(&[]);
    let ids = [to.ok(&["import", &running, "--name", "copy"]), to.ok(&["import", &running])];
    let checkpoint = Outcome::of(&mut to.command(&["import", "-"]), &fs::read(saved).unwrap()).ok();
    to.run(&["import", &running, "--name", "copy"]).refused("the name copy belongs to a sandbox");
    to.kill_daemon();
    let client = to.serve(&[]);
    assert!(ids[0] != ids[1] && ids[0] != twin.id && client.inspect("copy").unwrap().state == State::Paused);
    ids.into_iter().for_each(|id| Twin { id, ..exported.clone() }.check(&client, 0, 4100));
    assert_eq!(client.checkpoints().unwrap()[0].id, checkpoint);
    Twin { id: checkpoint, ..earlier }.fork(&client, 1)[0].check(&client, 0, 4100);
}

#[test]
#[ignore = "slow"]
fn with_a_baseline_a_guest_moves_to_a_lesser_processor_and_without_it_the_lack_is_named() {
    let path = |folder: &Path, name: &str| folder.join(name).display().to_string();
    let write = |folder: &Path| {
        for (name, options) in [("plain", &[][..]), ("baseline", &["--cpu-baseline", "x86-64-v2"])] {
            let forkling = Forkling::for_probes(name);
            let client = forkling.serve(options);
            let mut twin = Twin::create(&client, 128 * MIB);
            twin.write(&client, 0, 50, 1);
            forkling.ok(&["export", &twin.id, &path(folder, name)]);
        }
    };
    on_a_richer_processor(write, |folder| {
        let mut forkling = Forkling::new("lesser-processor");
        forkling.host = "emulated";
        let client = forkling.serve(&[]);
        let plain = forkling.ok(&["import", &path(folder, "plain")]);
        forkling.run(&["resume", &plain]).refused("xsave, avx");
        forkling.run(&["resume", &plain]).refused("`resume --reboot`");
        forkling.ok(&["resume", "--reboot", &plain]);
        let mut twin =
            Twin { id: forkling.ok(&["import", &path(folder, "baseline")]), model: Model::new(), pages: 0 };
        twin.model.ping();
        twin.model.write(0, 50, 1);
        twin.check(&client, 0, 100);
    });
}

const PREAMBLE: usize = 12;

fn blocks_of(export: &[u8]) -> Vec<Vec<u8>> {
    let (mut rest, mut blocks) = (&export[PREAMBLE..], Vec::new());
    while let Some((len, after)) = rest.split_first_chunk() {
        let (payload, after) = after.split_at(u32::from_le_bytes(*len) as usize);
        blocks.push(payload.to_vec());
        rest = &after[blake3::OUT_LEN..];
    }
    blocks
}

/// With the right checksums, as anyone can make them.
fn forge(export: &[u8], edit: impl FnOnce(&mut Vec<Vec<u8>>)) -> Vec<u8> {
    let (mut blocks, mut forged, mut chain) = (blocks_of(export), export[..PREAMBLE].to_vec(), [0; 32]);
    edit(&mut blocks);
    for payload in blocks {
        chain = blake3::keyed_hash(&chain, &payload).into();
        forged.extend([&u32::try_from(payload.len()).unwrap().to_le_bytes(), &payload[..], &chain].concat());
    }
    forged
}

#[test]
fn a_damaged_or_forged_export_is_refused_and_leaves_nothing() {
    let forkling = Forkling::for_probes("hostile-import");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.fill(&client, 0, 1500);
    client.pause(&twin.id).unwrap();
    let sound = forkling.command(&["export", &twin.id, "-"]).output().unwrap().stdout;
    assert_eq!(forge(&sound, |_| ()), sound);
    client.collect().unwrap();
    let before = forkling.stored();

    let changed = |place: usize, byte: u8| [&sound[..place], &[byte], &sound[place + 1..]].concat();
    let reworded = |old: &str, new: &str| {
        forge(&sound, |blocks| {
            let place = blocks[0].windows(old.len()).position(|text| text == old.as_bytes()).unwrap();
            blocks[0][place..][..new.len()].copy_from_slice(new.as_bytes());
        })
    };
    for (bytes, cause) in [
        (Vec::new(), "does not start like one"),
        (vec![b'x'; 30 << 20], "does not start like one"),
        (changed(8, 9), "version 9"),
        (changed(PREAMBLE + 3, 0xff), "too large"),
        (changed(sound.len() / 2, !sound[sound.len() / 2]), "does not match its checksum"),
        (sound[..sound.len() - 36].to_vec(), "cut short"),
        ([&sound[..], b"x"].concat(), "follows its end"),
        (forge(&sound, |blocks| _ = blocks.remove(2)), "lacks pages"),
        (forge(&sound, |blocks| blocks.swap(1, 2)), "does not allow"),
        (forge(&sound, |blocks| blocks.insert(1, blocks[1].clone())), "does not allow"),
        (reworded("\"cpus\":1", "\"cpus\":2"), "does not have 2 vCPU"),
        (reworded("\"probe\"", "\"../..\""), "cannot be a name"),
    ] {
        Outcome::of(&mut forkling.command(&["import", "-"]), &bytes).refused(cause);
    }
    forkling.run(&["import", "/"]).refused("cannot read the export");
    client.collect().unwrap();
    assert_eq!((forkling.stored(), client.list().unwrap().len()), (before, 1));

    // A forged machine state that gets in is a hostile guest at worst.
    let mut random = Random(1);
    for _ in 0..by_speed(sized(60, 15), 8) {
        let forged = forge(&sound, |blocks| {
            let reach = [400, blocks[0].len()][random.index(2)];
            blocks[0][random.index(reach)] ^= 1 << random.below(8);
        });
        if let Ok(holder) = client.import(&forged[..], &Default::default()) {
            let _ = client.resume(&holder.id);
            client.remove(&holder.id).unwrap();
        }
    }
    assert!(!forkling.logged().contains("panicked"));
    twin.check(&client, 0, 1600);
}
