//! On a host that runs short of memory or disk, guests are paused in time and none loses a page.

use std::path::Path;
use std::{fs, thread};

use forkling_engine::{ErrorKind, ResumeOptions, State};
use forkling_guest_kernel::probe::Probe;
use forkling_server::Client;
use rustix::mount::MountFlags;

use crate::common::{Forkling, eventually};
use crate::inside::{fill_up, in_emulated_host, in_small_host, loop_device, make_ext4, mount};
use crate::twin::{MIB, Twin};

/// 200 MiB. The small host has room for that once, but not twice.
const PAGES: u64 = 51_200;

#[test]
#[ignore = "slow"]
fn a_guest_that_fits_only_once_can_be_paused_and_its_fork_is_refused() {
    in_small_host(|files| {
        let forkling = Forkling::at(files.join("home"));
        let client = forkling.serve(&[]);
        let mut twin = Twin::create(&client, 256 * MIB);
        twin.fill(&client, 0, PAGES);
        let refusal = client.fork(&twin.id, 1).unwrap_err();
        assert!(
            refusal.kind() == ErrorKind::Exhausted && refusal.to_string().contains("short of memory by"),
            "{refusal}"
        );
        assert_eq!(client.inspect(&twin.id).unwrap().state, State::Running);
        client.pause(&twin.id).unwrap();
        twin.check(&client, 0, PAGES);
    });
}

/// Runs `test` with a home on an ext4 disk of 192 MiB, mounted at /small.
fn on_a_small_disk(test: impl FnOnce(&Forkling, &Client)) {
    in_emulated_host(
        |files| make_ext4(&files.join("disk"), "192M", "has_journal"),
        |files: &Path| {
            mount(
                &loop_device(files.join("disk").to_str().unwrap()),
                "/small",
                "ext4",
                MountFlags::empty(),
                "",
            );
            let forkling = Forkling::at("/small/home");
            test(&forkling, &forkling.serve(&["--recovery-delay=off"]));
        },
    );
}

#[test]
#[ignore = "slow"]
fn a_guest_that_fills_the_hosts_disk_is_paused_with_every_page() {
    on_a_small_disk(|forkling, client| {
        fs::write("/small/filler", vec![1; 110 << 20]).unwrap();
        let mut twin = Twin::create(client, 128 * MIB);
        twin.write(client, 0, 1024, 1);
        let (mut probe, mut written) = (Probe::new(client.console(&twin.id).unwrap()), 0);
        while probe.save(0, 1024, written).is_ok() {
            twin.model.save(0, 1024, written);
            written += 1024;
        }
        eventually("it was paused", || client.inspect(&twin.id).unwrap().state == State::Paused);
        assert_eq!(client.inspect(&twin.id).unwrap().reason.unwrap(), "the host was short of disk");
        assert!(written >= 4096 && forkling.ok(&["verify"]).ends_with("all is sound"), "{written}");

        fs::remove_file("/small/filler").unwrap();
        let mut options = ResumeOptions::default();
        options.reboot = true;
        assert!(client.resume_with(&twin.id, options).unwrap().other_side.is_some());
        twin.model = twin.model.rebooted();
        for on_disk in (0..written).step_by(1024) {
            twin.load(client, 0, 1024, on_disk);
            twin.check(client, 0, 1024);
        }
    });
}

#[test]
#[ignore = "slow"]
fn another_program_cannot_take_the_space_that_a_pause_needs() {
    on_a_small_disk(|forkling, client| {
        let mut twin = Twin::create(client, 128 * MIB);
        let before = client.usage().unwrap().available_bytes;
        twin.write(client, 0, 5000, 1);
        // That is 19.5 MiB. How much more is held depends on when the daemon looked.
        eventually("the space was held", || client.usage().unwrap().available_bytes < before - 19 * MIB);
        fill_up("/small/filler");
        client.pause(&twin.id).unwrap();
        fill_up("/small/more");
        eventually("the daemon noticed", || {
            forkling.run(&["resume", &twin.id]).stderr.contains("short of disk by")
        });
        fs::remove_file("/small/filler").unwrap();
        twin.check(&forkling.restart(&[]), 0, 5000);
    });
}

mod long {
    use super::*;

    #[test]
    fn guests_that_outgrow_the_hosts_memory_are_paused_with_every_page() {
        in_small_host(|files| {
            let forkling = Forkling::at(files.join("home"));
            let client = forkling.serve(&[]);
            // They want three times what the host has.
            let twins = Twin::create(&client, 256 * MIB).fork(&client, 9);
            let probes = Vec::from_iter(twins.iter().map(|twin| twin.probe(&client)));
            let finished: Vec<_> = thread::scope(|scope| {
                let fills = Vec::from_iter(
                    probes.into_iter().map(|mut probe| scope.spawn(move || probe.fill(0, PAGES).is_ok())),
                );
                fills.into_iter().map(|fill| fill.join().unwrap()).collect()
            });
            eventually("one was paused", || {
                client.list().unwrap().iter().any(|info| info.state == State::Paused)
            });
            for twin in &twins {
                let info = client.pause(&twin.id).unwrap();
                assert!(info.reason.is_none_or(|reason| reason == "the host was short of memory"));
            }
            for (mut twin, has_finished) in twins.into_iter().zip(finished) {
                client.resume(&twin.id).unwrap();
                eventually("it finished its work", || {
                    has_finished || client.logs(&twin.id).unwrap().ends_with(b"\n")
                });
                twin.model.fill(0, PAGES);
                twin.check(&client, 0, PAGES);
                client.remove(&twin.id).unwrap();
                client.collect().unwrap();
            }
        });
    }

    #[test]
    fn on_a_full_disk_a_daemon_starts_and_removes_again_and_again() {
        on_a_small_disk(|forkling, client| {
            let twins = Twin::create(client, 128 * MIB).fork(client, 4);
            for (round, twin) in twins.iter().enumerate() {
                fill_up(&format!("/small/before-{round}"));
                forkling.kill_daemon();
                fill_up(&format!("/small/after-{round}"));
                forkling.serve(&[]).remove(&twin.id).unwrap();
            }
        });
    }
}
