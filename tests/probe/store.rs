//! What the store takes up, and that it stays bounded.

use std::fs;

use forkling_guest_kernel::probe::Touch;
use forkling_snapshot::{Disk, Image, Store};

use crate::common::size::{by_speed, sized};
use crate::common::{Forkling, eventually, process_status};
use crate::inside::beside_the_workers;
use crate::twin::{MIB, Twin};

#[test]
fn df_tells_own_bytes_from_shared_and_gc_frees_what_a_removed_parent_alone_needed() {
    let forkling = Forkling::for_probes("df");
    let client = forkling.serve(&[]);
    let mut parent = Twin::create(&client, 128 * MIB);
    parent.write(&client, 0, 4096, 1);
    client.pause(&parent.id).unwrap();
    let mut child = parent.fork(&client, 1).remove(0);
    child.write(&client, 0, 3072, 2);
    client.pause(&child.id).unwrap();
    let mib = |id: &str| {
        let usage = forkling.json(&["df"]);
        let row = usage["holders"].as_array().unwrap().iter().find(|row| row["id"] == id).unwrap().clone();
        ["own_bytes", "total_bytes"].map(|field| row[field].as_u64().unwrap() / MIB)
    };
    assert_eq!([mib(&parent.id), mib(&child.id)], [[0, 16], [12, 28]]);
    assert!(forkling.ok(&["df"]).contains("MiB stored"));

    client.remove(&parent.id).unwrap();
    assert_eq!(forkling.json(&["gc"])["freed_bytes"].as_u64().unwrap() / MIB, 12);
    assert_eq!(mib(&child.id), [16, 16]);
    child.check(&forkling.restart(&[]), 0, 4200);
}

#[test]
#[ignore = "slow"]
fn on_the_emulated_host_measuring_the_store_damages_no_layer_that_is_being_written() {
    let mut forkling = Forkling::new("measured");
    forkling.host = "emulated";
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    for seed in 1..=sized(4, 2) {
        twin.write(&client, 0, 2048, seed);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| client.pause(&twin.id).and_then(|_| client.collect()).unwrap());
            while !writer.is_finished() {
                client.usage().unwrap();
            }
        });
        assert_eq!(format!("{:?}", client.verify().unwrap().damaged), "[]");
    }
}

#[test]
#[ignore = "slow"]
fn over_many_pauses_the_store_the_memory_and_the_descriptors_stay_bounded() {
    const SPAN: u64 = 4096;
    beside_the_workers(|| {
        let forkling = Forkling::for_probes("thousand");
        let client = forkling.serve(&[]);
        let daemon = client.status().pid;
        let mut twin = Twin::create(&client, 128 * MIB);
        twin.write(&client, 0, SPAN, 1);
        // Either way, much more is written than may stay stored. There is no short form, because the daemon's
        // heap takes some hundreds of cycles to reach its level.
        let (mut readings, (cycles, writes)) = (Vec::new(), by_speed((1000, 64), (32, 400)));
        for cycle in 1..=cycles {
            twin.touch(&client, Touch { seed: cycle, span: SPAN, start: 0, reads: 8, writes });
            client.pause(&twin.id).unwrap();
            if cycle % (cycles / 4) == 0 {
                // Running, it is left as it is by all but the collection that happens by itself anyway.
                client.resume(&twin.id).unwrap();
                client.collect().unwrap();
                let usage = client.usage().unwrap();
                let heap = process_status(daemon, "RssAnon").unwrap().parse::<u64>().unwrap() / 1024;
                let descriptors = fs::read_dir(format!("/proc/{daemon}/fd")).unwrap().count();
                // 16 MiB are live. A merge may be under way, with a second copy, and 64 pauses may wait for it.
                let reading =
                    format!("cycle {cycle}: {usage:?}, {descriptors} descriptors, {heap} MiB of heap");
                assert!(usage.stored_bytes < 80 * MIB && usage.resident_bytes < 80 * MIB, "{reading}");
                assert!(descriptors < 200 && forkling.stored().len() < 80, "{reading}");
                readings.push(heap);
            }
        }
        // At rest the dead pages go, with no `gc`, and the worker is still kept.
        let pid = twin.worker(&client).pid;
        for round in 0..4 {
            // Each layer is left with one window, which the worker maps.
            twin.write(&client, 0, SPAN + 512 * (4 - round), round);
            client.pause(&twin.id).unwrap();
        }
        eventually("the layers were merged", || client.usage().unwrap().stored_bytes < 52 * MIB);
        twin.check(&client, 0, SPAN + 2048);
        assert_eq!(twin.worker(&client).pid, pid);
        // Small layers live in the heap, which levels off near 75 MiB. The native cycles write 250.
        assert!(readings.iter().all(|heap| *heap < 110), "MiB of heap: {readings:?}");
        twin.check(&forkling.restart(&[]), 0, SPAN);
    });
}

/// The disk is the daemon's, so this needs no guest. Through one, the emulated host takes ten minutes.
#[test]
fn gigabytes_written_to_a_disk_are_never_held_in_ram() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let store = Store::open(folder.path(), folder.path()).unwrap();
    let (mut disk, mut chunk) = (Disk::new(&store, Image::zeros(10 << 30)), vec![1; 1 << 20]);
    let held = || {
        ["RssAnon", "RssShmem"]
            .map(|field| process_status("self", field).unwrap().parse::<u64>().unwrap() << 10)
            .iter()
            .sum::<u64>()
    };
    let mebibytes: u64 = sized(4096, 1024);
    let before = held();
    for number in 0..mebibytes {
        chunk[..8].copy_from_slice(&number.to_le_bytes());
        disk.write(number * MIB, &chunk).unwrap();
    }
    let sealed = Disk::new(&store, disk.seal());
    for number in 0..mebibytes {
        sealed.read(number * MIB, &mut chunk).unwrap();
        assert_eq!(chunk[..9], [&number.to_le_bytes()[..], &[1]].concat());
    }
    assert!(store.resident_bytes() == 0 && held() < before + 512 * MIB);
    let is_in_ram = |entry: fs::DirEntry| {
        fs::read_link(entry.path()).is_ok_and(|file| file.to_string_lossy().contains("forkling-layer"))
    };
    assert!(!fs::read_dir("/proc/self/fd").unwrap().flatten().any(is_in_ram));
}
