//! Hosts in states that only root can bring about: swapping, short of disk or memory, or losing power.

use std::fs;
use std::io::Write;
use std::path::Path;

use forkling_engine::{CheckpointOptions, ErrorKind, State};
use forkling_snapshot::{Disk, Image, Store};
use rustix::mount::MountFlags;
use rustix::process::Signal;

use crate::common::{Forkling, process_status, signal};
use crate::inside::{fill_up, in_emulated_host, loop_device, make_ext4, mount, swap_out, turn_swap_on};
use crate::twin::{MIB, Twin};

#[test]
#[ignore = "slow"]
fn pages_that_the_host_has_swapped_out_are_sealed_too() {
    in_emulated_host(
        |_| (),
        |_| {
            turn_swap_on(16_384);
            let forkling = Forkling::for_probes("swap");
            let client = forkling.serve(&[]);
            let mut twin = Twin::create(&client, 128 * MIB);
            // First over zeros, then over a layer's pages.
            for seed in [1, 2] {
                twin.write(&client, 0, 1000, seed);
                let pid = twin.worker(&client).pid;
                swap_out(pid);
                assert!(
                    process_status(pid, "VmSwap").unwrap().parse::<u64>().unwrap() > 3000,
                    "it was swapped out"
                );
                twin.fork(&client, 1)[0].check(&client, 0, 1000);
            }
            twin.check(&forkling.restart(&[]), 0, 1000);
        },
    );
}

#[test]
#[ignore = "slow"]
fn huge_pages_in_shared_memory_plant_no_zeros() {
    in_emulated_host(
        |_| (),
        |_| {
            fs::write("/sys/kernel/mm/transparent_hugepage/shmem_enabled", "always").unwrap();
            let forkling = Forkling::for_probes("huge");
            let client = forkling.serve(&[]);
            let mut twin = Twin::create(&client, 128 * MIB);
            twin.write(&client, 0, 4000, 1);
            client.pause(&twin.id).unwrap();
            twin.zero(&client, 700, 30);
            twin.write(&client, 1500, 3, 2);

            let client = forkling.restart(&[]);
            twin.check(&client, 2050, 1);
            assert!(twin.worker(&client).fetched_pages < 500, "the restore was lazy");
            twin.fork(&client, 1)[0].check(&client, 0, 4600);
            twin.check(&client, 0, 4600);
        },
    );
}

#[test]
#[ignore = "slow"]
fn only_a_guest_that_fills_fresh_memory_gets_huge_pages_and_never_in_a_layer() {
    in_emulated_host(
        |_| (),
        |_| {
            for setting in ["enabled", "shmem_enabled"] {
                fs::write(format!("/sys/kernel/mm/transparent_hugepage/{setting}"), "always").unwrap();
            }
            let forkling = Forkling::for_probes("growth");
            let client = forkling.serve(&[]);
            let huge_kib = |twin: &Twin, client: &_, kind: &str| -> u64 {
                let usage =
                    fs::read_to_string(format!("/proc/{}/smaps_rollup", twin.worker(client).pid)).unwrap();
                let line = usage.lines().find(|line| line.starts_with(kind)).unwrap();
                line.split_whitespace().nth(1).unwrap().parse().unwrap()
            };
            let mut twin = Twin::create(&client, 256 * MIB);
            twin.write(&client, 0, 2000, 1);
            assert_eq!(huge_kib(&twin, &client, "AnonHugePages"), 0);

            let client = forkling.restart(&[]);
            twin.fill(&client, 4096, 24_576);
            assert!(huge_kib(&twin, &client, "AnonHugePages") >= 16 << 10);
            twin.check(&client, 0, 4096);
            assert_eq!(huge_kib(&twin, &client, "ShmemPmdMapped"), 0);

            let mut child = twin.fork(&client, 1).remove(0);
            twin.write(&client, 28_000, 3000, 2);
            child.check(&client, 26_000, 6000);
            twin.check(&forkling.restart(&[]), 26_000, 6000);
        },
    );
}

#[test]
#[ignore = "slow"]
fn on_a_full_disk_that_cannot_hold_space_a_pause_fails_the_sandbox_runs_on_and_removal_still_works() {
    in_emulated_host(
        |_| (),
        |_| {
            mount("tmpfs", "/small", "tmpfs", MountFlags::empty(), "size=32M");
            let forkling = Forkling::at("/small/home");
            let client = forkling.serve(&["--recovery-delay=off"]);
            let [mut twin, mut large] = [(); 2].map(|()| Twin::create(&client, 128 * MIB));
            large.write(&client, 0, 3000, 1);
            client.pause(&large.id).unwrap();
            twin.write(&client, 0, 1000, 2);
            client.collect().unwrap();
            let stored = forkling.stored();

            fill_up("/small/filler");
            let id = twin.id.clone();
            for command in [&["pause", &id][..], &["checkpoint", "--wait", &id], &["stop"]] {
                forkling.run(command).refused("No space left on device");
                assert_eq!(client.inspect(&twin.id).unwrap().state, State::Running);
                twin.write(&client, 990, 20, 3);
                twin.check(&client, 0, 1100);
            }
            assert_eq!(forkling.stored(), stored);

            forkling.ok(&["rm", &large.id]);
            forkling.ok(&["gc"]);
            twin.check(&forkling.restart(&[]), 0, 1100);
        },
    );
}

#[test]
fn a_guests_disk_keeps_the_writes_that_a_full_disk_refuses_and_then_holds_the_guest_up() {
    in_emulated_host(
        |_| (),
        |_| {
            mount("tmpfs", "/small", "tmpfs", MountFlags::empty(), "size=24M");
            fs::write("/small/filler", vec![1; 21 << 20]).unwrap();
            let store = Store::open("/small/store".as_ref(), "/small/scratch".as_ref()).unwrap();
            let mut disk = Disk::new(&store, Image::zeros(1 << 30));
            let mut chunks = 0;
            while !disk.is_backed_up() {
                disk.write(u64::from(chunks) * 2 * MIB, &vec![chunks + 1; 2 << 20]).unwrap();
                chunks += 1;
                assert!(chunks < 12, "what is kept in RAM is bounded");
            }
            fs::remove_file("/small/filler").unwrap();
            assert!(!disk.is_backed_up());
            for chunk in 0..chunks {
                let mut bytes = vec![0; 2 << 20];
                disk.read(u64::from(chunk) * 2 * MIB, &mut bytes).unwrap();
                assert!(bytes == vec![chunk + 1; 2 << 20], "chunk {chunk}");
            }
        },
    );
}

#[test]
#[ignore = "slow"]
fn new_work_is_refused_before_the_host_runs_out_of_memory() {
    in_emulated_host(
        |_| (),
        |_| {
            let forkling = Forkling::for_probes("short");
            let client = forkling.serve(&["--memory-reserve", "1G"]);
            let mut twin = Twin::create(&client, 128 * MIB);
            twin.write(&client, 0, 500, 1);
            assert_eq!(client.fork(&twin.id, 4000).unwrap_err().kind(), ErrorKind::Exhausted);

            mount("ramfs", "/hog", "ramfs", MountFlags::empty(), "");
            let mut hog = fs::File::create("/hog/file").unwrap();
            (0..950).for_each(|_| hog.write_all(&[1; 1 << 20]).unwrap());
            forkling.run(&["create", "-t", "probe"]).refused("the host is short of memory");
            forkling.run(&["fork", &twin.id]).refused("pause or remove sandboxes");
            twin.check(&client, 0, 500);
            forkling.ok(&["pause", &twin.id]);
            forkling.run(&["resume", &twin.id]).refused("the host is short of memory");

            hog.set_len(0).unwrap();
            twin.check(&client, 0, 500);
        },
    );
}

/// Copies what can be read. Without a journal, a name may reach the disk before its file does.
fn salvage(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().flatten() {
        match entry.path() {
            path if path.is_dir() => salvage(&path, &to.join(entry.file_name())),
            path => drop(fs::copy(path, to.join(entry.file_name()))),
        }
    }
}

/// The home is on a file system with no journal, which puts nothing on its device in any order but the
/// one asked for. A copy of that device is what a power cut would leave.
#[test]
#[ignore = "slow"]
fn what_was_acknowledged_survives_the_loss_of_every_unsynced_write() {
    let make_disk = |files: &Path| make_ext4(&files.join("disk"), "24M", "^has_journal");
    in_emulated_host(make_disk, |files| {
        fs::write("/proc/sys/vm/dirty_writeback_centisecs", "0").unwrap();
        fs::write("/tmp/disk", fs::read(files.join("disk")).unwrap()).unwrap();
        mount(&loop_device("/tmp/disk"), "/disk", "ext4", MountFlags::empty(), "");
        let forkling = Forkling::at("/disk/home");
        let client = forkling.serve(&["--recovery-delay=off"]);
        let mut twin = Twin::create(&client, 128 * MIB);

        let cut_power = |name: &str| {
            let (device, mounted) = (format!("/tmp/{name}.disk"), format!("/{name}"));
            fs::write("/disk/home/unsynced", "lost").unwrap();
            signal(client.status().pid, Signal::STOP);
            fs::copy("/tmp/disk", &device).unwrap();
            signal(client.status().pid, Signal::CONT);
            mount(&loop_device(&device), &mounted, "ext4", MountFlags::RDONLY, "");
            let after = Forkling::for_probes(name);
            salvage(&Path::new(&mounted).join("home"), after.home.path());
            assert!(!fs::read(after.home.path().join("unsynced")).is_ok_and(|text| text == b"lost"));
            // It names the first daemon, which a real power cut would have ended.
            let _ = fs::remove_file(after.home.path().join("daemon.json"));
            let client = after.serve(&[]);
            assert_eq!(client.verify().unwrap().damaged.len(), 0, "after {name}");
            (after, client)
        };

        // The child's pause must also sync a layer that it only inherited.
        twin.write(&client, 0, 300, 1);
        twin = twin.fork(&client, 1).remove(0);
        twin.write(&client, 200, 20, 2);
        client.pause(&twin.id).unwrap();
        let (_home, after) = cut_power("pause");
        assert_eq!(after.inspect(&twin.id).unwrap().state, State::Paused);
        twin.clone().check(&after, 0, 400);

        client.resume(&twin.id).unwrap();
        let (_home, after) = cut_power("resume");
        assert_eq!(
            after.inspect(&twin.id).unwrap().state,
            State::Interrupted,
            "it is not silently rolled back"
        );

        twin.write(&client, 0, 400, 3);
        let mut options = CheckpointOptions::default();
        options.wait = true;
        let mut kept = Twin { id: client.checkpoint(&twin.id, &options).unwrap().id, ..twin.clone() };
        client.remove(&twin.id).unwrap();
        client.collect().unwrap();
        let (_home, after) = cut_power("removal");
        assert_eq!(after.inspect(&twin.id).unwrap_err().kind(), ErrorKind::NotFound);
        kept = kept.fork(&after, 1).remove(0);
        kept.check(&after, 0, 400);
    });
}
