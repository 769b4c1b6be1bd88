//! Workers cannot get out, and nothing needs root.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use forkling_engine::Cache;

use crate::common::{Forkling, Outcome, PROGRAM, eventually, process_status};
use crate::inside::{beside_the_workers, in_emulated_host};
use crate::twin::{MIB, Twin};

const USER: u32 = 4321;

fn assert_confined(forkling: &Forkling) -> Twin {
    let client = forkling.client();
    let found = client.confinement().unwrap();
    assert_eq!(found.escapes, [""; 0]);
    let attempts = "open a file, open a socket, write a shared layer, map new code, signal another process, trace another process";
    assert_eq!(found.refused.join(", "), attempts);
    assert!(forkling.run(&["doctor"]).stdout.contains(attempts));

    // The same holds for each thread of a worker that runs a guest.
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.write(&client, 0, 500, 1);
    let pid = twin.worker(&client).pid;
    for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap() {
        let thread = thread.unwrap().file_name().into_string().unwrap();
        let status = ["Seccomp", "NoNewPrivs", "CapPrm", "CapEff", "Uid"]
            .map(|field| process_status(&thread, field).unwrap());
        assert_eq!(status, ["2", "1", "0000000000000000", "0000000000000000", &found.uid.to_string()]);
    }
    assert_ne!(found.uid, 0);
    for descriptor in fs::read_dir(format!("/proc/{pid}/fd")).unwrap() {
        let target = fs::read_link(descriptor.unwrap().path()).unwrap_or_default();
        let target = target.to_str().unwrap();
        assert!(
            !target.starts_with('/') || target == "/dev/null" || target.starts_with("/memfd:"),
            "it holds {target}"
        );
    }
    twin
}

fn forks_and_resumes(forkling: &Forkling, twin: &Twin, lazy: bool) {
    let mut child = twin.fork(&forkling.client(), 1).remove(0);
    child.write(&forkling.client(), 400, 200, 2);
    let client = forkling.restart(&[]);
    child.check(&client, 0, 700);
    assert_eq!(child.worker(&client).lazy, lazy);
}

#[test]
fn a_worker_cannot_open_a_file_or_a_socket_write_a_layer_or_reach_another_process() {
    beside_the_workers(|| {
        let forkling = Forkling::for_probes("confined");
        forkling.serve(&[]);
        assert_confined(&forkling);
    });
}

#[test]
#[ignore = "slow"]
fn an_ordinary_user_needs_only_kvm_and_is_confined_alike() {
    in_emulated_host(
        |_| (),
        |_| {
            let mut forkling = Forkling::at("/tmp/home");
            forkling.home.create().unwrap();
            chown("/tmp/home", Some(USER), Some(USER)).unwrap();
            fs::set_permissions("/dev/kvm", Permissions::from_mode(0o666)).unwrap();
            (forkling.user, forkling.program) = (Some(USER), "/forkling/forkling".into());
            assert!(forkling.serve(&[]).confinement().unwrap().landlock);
            let twin = assert_confined(&forkling);
            forks_and_resumes(&forkling, &twin, false);

            // This is what the udev rule that `doctor` prints does.
            fs::set_permissions("/dev/userfaultfd", Permissions::from_mode(0o666)).unwrap();
            forkling.restart(&[]);
            forks_and_resumes(&forkling, &assert_confined(&forkling), true);
        },
    );
}

#[test]
#[ignore = "slow"]
fn an_ordinary_user_can_use_the_emulated_host() {
    let folder = tempfile::tempdir().unwrap();
    let mut forkling = Forkling::at(folder.path().join("home"));
    forkling.host = "emulated";
    if rustix::process::getuid().is_root() {
        // Root's own folders are closed to others.
        let (kernel, cache) = (Cache::from_env().unwrap().kernel().unwrap(), folder.path().join("cache"));
        fs::create_dir(&cache).unwrap();
        forkling.home.create().unwrap();
        forkling.program = folder.path().join("forkling");
        let run = |command: &mut Command| Outcome::of(command, &[]).ok();
        run(Command::new("cp").arg(PROGRAM).arg(&forkling.program));
        run(Command::new("cp").arg("-a").arg(kernel.parent().unwrap()).arg(&cache));
        run(Command::new("chown").args(["-R", &USER.to_string()]).arg(folder.path()));
        (forkling.user, forkling.environment) =
            (Some(USER), vec![("FORKLING_CACHE", cache.display().to_string())]);
    }
    let client = forkling.serve(&[]);
    assert_ne!(process_status(client.status().pid, "Uid").unwrap(), "0");
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.write(&client, 0, 500, 1);
    forks_and_resumes(&forkling, &twin, true);
}

#[test]
#[ignore = "slow"]
fn with_a_delegated_control_group_each_worker_gets_limits() {
    in_emulated_host(
        |_| (),
        |_| {
            let forkling = Forkling::for_probes("cgroup");
            assert!(!forkling.serve(&[]).confinement().unwrap().cgroup);
            forkling.ok(&["stop"]);

            // The daemon starts in the group, and is alone there by the time that it has the home.
            fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +memory +pids").unwrap();
            fs::create_dir("/sys/fs/cgroup/delegated").unwrap();
            let turn = forkling.home.lock().unwrap();
            fs::write("/sys/fs/cgroup/delegated/cgroup.procs", "0").unwrap();
            let mut daemon = forkling.command(&["serve", "--tied"]).spawn().unwrap();
            fs::write("/sys/fs/cgroup/cgroup.procs", "0").unwrap();
            drop(turn);
            eventually("the daemon got ready", || forkling_server::Status::of(&forkling.home).is_some());

            let client = forkling.client();
            assert!(client.confinement().unwrap().cgroup);
            let mut twin = Twin::create(&client, 128 * MIB);
            twin.write(&client, 0, 2000, 1);
            let pid = twin.worker(&client).pid;
            let group = format!("/sys/fs/cgroup/delegated/worker-{pid}");
            let number = |name: &str| {
                fs::read_to_string(format!("{group}/{name}")).unwrap().trim().parse::<u64>().unwrap()
            };
            assert_eq!(
                ["cgroup.procs", "pids.max", "memory.max"].map(number),
                [pid.cast_unsigned().into(), 9, 644 * MIB]
            );
            assert!(number("memory.current") > 2000 * 4096);
            client.pause(&twin.id).unwrap();
            client.collect().unwrap();
            eventually("the group went with its worker", || !fs::exists(&group).unwrap());
            twin.check(&client, 0, 2000);
            forkling.ok(&["stop"]);
            assert!(daemon.wait().unwrap().success());
        },
    );
}
