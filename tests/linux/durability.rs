//! A Linux guest's disk is a real one.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread;

use forkling_snapshot::{Disk, Store};
use rustix::process::Signal;

use crate::common::size::sized;
use crate::common::{Forkling, Outcome, Random, eventually, signal};
use crate::shared::{FORKLING, Sandbox, share};

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

/// Commits the next number to SQLite and to Git, prints it, and goes on.
const COMMITS: &str = r#"
import itertools, sqlite3, subprocess
git = ["git", "-C", "/repo", "-c", "core.fsync=all", "-c", "user.name=t", "-c", "user.email=t@localhost"]
db = sqlite3.connect("/numbers.db")
db.execute("pragma synchronous = extra")
for number in itertools.count(db.execute("select count(*) from numbers").fetchone()[0] + 1):
    with db:
        db.execute("insert into numbers values (?)", (number,))
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", str(number)], check=True)
    subprocess.run(["sync", "/repo/.git/refs/heads"], check=True)
    print(number, flush=True)
"#;

/// Has the host's `e2fsck` look at the disk that the sandbox was paused with.
fn check_file_system(forkling: &Forkling, id: &str) {
    let checkpoint = forkling.json(&["inspect", id])["checkpoint"]["id"].as_str().unwrap().parse().unwrap();
    forkling.ok(&["stop"]);
    let store = Store::open(&forkling.home.store(), &forkling.home.path().join("scratch")).unwrap();
    let image = store.load(checkpoint).unwrap().disk.clone();
    let raw = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    raw.as_file().set_len(image.size()).unwrap();
    let (disk, mut chunk, zeros) = (Disk::new(&store, image.clone()), vec![0; 1 << 20], vec![0; 1 << 20]);
    for offset in (0..image.size()).step_by(chunk.len()) {
        disk.read(offset, &mut chunk).unwrap();
        if chunk != zeros {
            std::os::unix::fs::FileExt::write_all_at(raw.as_file(), &chunk, offset).unwrap();
        }
    }
    let check = |flags: &[&str]| Outcome::of(Command::new("/sbin/e2fsck").args(flags).arg(raw.path()), &[]);
    assert!(check(&["-p", "-E", "journal_only"]).code <= 1);
    check(&["-f", "-n"]).ok();
}

#[test]
#[ignore = "slow"]
fn sqlite_and_git_keep_every_commit_that_they_reported_when_the_daemon_is_killed() {
    let forkling = Forkling::with_templates("commits");
    forkling.serve(&[]);
    let id = forkling.ok(&["create", "-t", "base"]);
    let sh = |script: &str| forkling.ok(&["exec", &id, "--", "sh", "-c", script]);
    let sqlite = |query: &str| {
        sh(&format!(
            "python3 -c \"import sqlite3; print(sqlite3.connect('/numbers.db').execute('{query}').fetchall())\""
        ))
    };
    sqlite("create table numbers (number)");
    sh("git init -q /repo && sync");
    let mut random = Random(3);
    for _ in 0..sized(12, 1) {
        let mut command = forkling.command(&["exec", &id, "--", "python3", "-c", COMMITS]);
        let mut writer = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(writer.stdout.take().unwrap()).lines().map_while(Result::ok);
        let earlier = lines.nth(2 + random.index(6)).unwrap();
        thread::sleep(std::time::Duration::from_millis(random.below(500)));
        forkling.kill_daemon();
        let reported: u64 = lines.last().unwrap_or(earlier).parse().unwrap();
        writer.wait().unwrap();

        forkling.serve(&[]);
        assert!(forkling.run(&["resume", "--reboot", &id]).stderr.contains("booted its newest disk"));
        assert_eq!(sqlite("pragma integrity_check"), "[('ok',)]");
        assert_eq!(
            sqlite(&format!("select count(*) from numbers where number <= {reported}")),
            format!("[({reported},)]")
        );
        // Git leaves its locks behind, as after any power cut.
        let newest = sh(
            "cd /repo && find .git -name '*.lock' -delete && git fsck --no-dangling && git log -1 --format=%s",
        );
        assert!(newest.parse::<u64>().unwrap() >= reported, "{newest} after {reported}");
    }
    forkling.ok(&["pause", &id]);
    check_file_system(&forkling, &id);
}

#[test]
#[ignore = "slow"]
fn a_reboot_reboots_and_after_a_power_off_the_disk_boots() {
    let (_shared, sandbox) = (share(), Sandbox::base());
    let first_boot = sandbox.sh(BOOT_ID);
    sandbox.exec(&[], "echo one > /note; reboot; sleep 1000");
    assert_eq!(sandbox.sh("cat /note"), "one");
    assert_ne!(sandbox.sh(BOOT_ID), first_boot);

    sandbox.exec(&[], "echo two > /note; poweroff; sleep 1000").refused("the guest powered off");
    assert_eq!(sandbox.inspect()["state"], "exited");
    FORKLING.ok(&["resume", &sandbox.0]);
    assert_eq!(sandbox.sh("cat /note"), "two");
}

#[test]
#[ignore = "slow"]
fn a_fork_with_a_reboot_has_the_checkpoints_files_unsynced_ones_too_and_a_new_kernel_address() {
    let (_shared, sandbox) = (share(), Sandbox::base());
    let before = sandbox.sh(&format!("echo unsynced >/root/note; {BOOT_ID}"));
    FORKLING.run(&["fork", "--reboot", &sandbox.0]).refused("only a checkpoint");
    let checkpoint = FORKLING.ok(&["checkpoint", &sandbox.0]);
    let child = Sandbox(FORKLING.ok(&["fork", "--reboot", &checkpoint]));
    FORKLING.ok(&["rm", &checkpoint]);
    assert_eq!(child.sh("cat /root/note"), "unsynced");
    assert_ne!(child.sh(BOOT_ID), before);
    // One boot in several hundred does draw the default address, but not two.
    let starts = [&sandbox, &child].map(|guest| guest.sh("grep -m 1 ' _stext$' /proc/kallsyms"));
    assert!(starts.iter().any(|start| !start.starts_with("ffffffff81000000")), "{starts:?}");
    assert!(child.sh("cat /sys/devices/system/cpu/vulnerabilities/spectre_v1").starts_with("Mitigation"));
}

#[test]
#[ignore = "slow"]
fn blocks_that_a_guest_frees_leave_the_store() {
    let (_shared, sandbox) = (share(), Sandbox::base());
    let own_mib = || {
        let stats = FORKLING.json(&["stats"]);
        let row = stats.as_array().unwrap().iter().find(|row| row["id"] == *sandbox.0).unwrap();
        row["own_stored_bytes"].as_u64().unwrap() >> 20
    };
    // Direct writes leave no copy in the guest's memory.
    sandbox.sh("dd if=/dev/urandom of=/large bs=1M count=48 oflag=direct conv=fsync 2>/dev/null");
    assert!(own_mib() >= 48);
    sandbox.sh("truncate -s 1M /large && sync");
    eventually("they were freed, with no pause", || own_mib() < 24);
}

#[test]
#[ignore = "slow"]
fn a_stop_signal_to_every_process_pauses_guests_at_once_even_while_a_template_boots() {
    let forkling = Forkling::with_templates("logout");
    let client = forkling.serve(&[]);
    let id = forkling.ok(&["create", "-t", "base"]);
    let boot = forkling.ok(&["exec", &id, "--", "sh", "-c", BOOT_ID]);
    thread::scope(|scope| {
        let booting = scope.spawn(|| forkling.run(&["create", "--memory", "600M"]));
        eventually("it began to boot", || forkling.logged().contains("booting the template"));
        for pid in forkling.children().into_iter().chain([client.status().pid]) {
            signal(pid, Signal::TERM);
        }
        booting.join().unwrap().refused("the daemon is stopping");
    });
    eventually("the daemon stopped", || !forkling.home.is_locked());
    assert_eq!(forkling.serve(&[]).inspect(&id).unwrap().state.as_str(), "paused");
    assert_eq!(forkling.ok(&["exec", &id, "--", "sh", "-c", BOOT_ID]), boot);
}
