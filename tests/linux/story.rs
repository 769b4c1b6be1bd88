//! The main job: load, pause, change daemons, resume, fork.

use std::fs;
use std::path::{Path, PathBuf};

use crate::common::{Forkling, Outcome, PROGRAM, eventually};
use crate::shared::{FORKLING, Sandbox, alone, share};

const COUNTER: &str =
    "n=0; while :; do n=$((n + 1)); echo $$ $n > /run/new; mv /run/new /run/count; sleep 2; done";

fn counter(sandbox: &Sandbox) -> (String, u64) {
    let text = sandbox.sh("until cat /run/count 2> /dev/null; do sleep 0.1; done");
    let (pid, count) = text.split_once(' ').unwrap();
    (pid.to_owned(), count.parse().unwrap())
}

fn story(cpus: &str, memory: &str, least_kib: u64) {
    let _alone = alone();
    let parent = Sandbox::create(&["--cpus", cpus, "--memory", memory]);
    assert_eq!(parent.sh("nproc"), cpus);
    assert!(parent.sh("awk '/MemTotal/ { print $2 }' /proc/meminfo").parse::<u64>().unwrap() > least_kib);
    parent.eval(
        "import pandas; df = pandas.DataFrame({'n': range(100_000)}); open('note', 'w').write('parent')",
    );
    let pid = parent.exec(&["-d"], COUNTER).ok();
    let before = counter(&parent);
    assert_eq!(before.0, pid);

    parent.pause();
    FORKLING.restart(&[]);
    FORKLING.ok(&["resume", &parent.0]);
    let worker = &parent.inspect()["worker"];
    assert!(
        worker["fetched_pages"].as_u64().unwrap() * 4 < worker["stored_pages"].as_u64().unwrap(),
        "{worker}"
    );
    assert_eq!(parent.eval("int(df.n.sum())"), "4999950000");
    eventually("the counter went on", || counter(&parent).1 > before.1 + 1);

    // Two children, and a child of the first that has its parent's change beneath its own.
    let change = |sandbox: &Sandbox, add: u64| {
        sandbox.eval(&format!("df['n'] += {add}\nwith open('note', 'a') as note: note.write(' {add}')"));
    };
    let mut family = parent.fork(2);
    change(&family[0], 1);
    change(&family[1], 20);
    family.extend(family[0].fork(1));
    change(&family[2], 300);
    change(&parent, 4000);
    family.push(parent);
    for (sandbox, (added, note)) in family.iter().zip([(1, "1"), (20, "20"), (301, "1 300"), (4000, "4000")])
    {
        assert_eq!(sandbox.eval("int(df.n.sum())"), (4_999_950_000_u64 + added * 100_000).to_string());
        // Read from the disk, not from the page cache.
        let from_disk =
            sandbox.sh("sync; dd if=/home/user/note iflag=direct bs=4096 status=none; echo; hostname");
        assert_eq!(from_disk, format!("parent {note}\n{}", sandbox.0));
        assert_eq!(counter(sandbox).0, pid);
    }
}

#[test]
fn with_one_vcpu() {
    story("1", "512M", 450_000);
}

#[test]
#[ignore = "slow"]
fn two_vcpus_and_5_gib_of_memory_come_back_from_the_disk_and_in_a_fork() {
    let _alone = alone();
    let parent = Sandbox::large();
    parent.eval("import os; numbers = list(range(100_000))");
    FORKLING.restart(&[]);
    parent.eval("numbers.append(7)");
    let child = parent.fork(1).remove(0);
    let on_each_vcpu = "[os.sched_setaffinity(0, {vcpu}) or sum(numbers) for vcpu in (0, 1)]";
    for sandbox in [&child, &parent] {
        assert_eq!(sandbox.eval(on_each_vcpu), "[4999950007, 4999950007]");
    }
}

/// Builds the Debian package, unpacks it in `scratch`, and returns its program.
fn install_package(scratch: &Path) -> PathBuf {
    // Into a root of its own, which has none of the packages that it depends on, and no place for its account.
    let install = r#"package=$("$0" "$1" .) && mkdir -p root/var/lib/dpkg && dpkg-deb --control "$package" control
grep -q '^Depends: .*libc6' control/control
PATH=$PATH:/sbin dpkg --root=root --log=log --force-not-root --unpack "$package"
test -f root/usr/lib/systemd/system/forkling.service
test -f root/usr/lib/forkling/kernel/vmlinuz-*
. root/usr/share/bash-completion/completions/forkling
COMP_WORDS=(forkling dra) COMP_CWORD=1
_forkling forkling dra forkling
echo "${COMPREPLY[@]}""#;
    let mut bash = std::process::Command::new("bash");
    bash.args(["-ec", install, concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/package.sh"), PROGRAM]);
    assert!(Outcome::of(bash.current_dir(scratch), &[]).ok().ends_with("\ndrain"));
    scratch.join("root/usr/bin/forkling")
}

#[test]
fn the_debian_package_installs() {
    let scratch = tempfile::tempdir().unwrap();
    let mut program = std::process::Command::new(install_package(scratch.path()));
    assert_eq!(
        Outcome::of(program.arg("--version"), &[]).ok(),
        concat!("forkling ", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn the_emulated_host_says_so_in_one_line_and_holds_everything_in_one_process() {
    let _share = share();
    let mut forkling = Forkling::new("emulated");
    forkling.host = "emulated";
    let created = forkling.run(&["create", "-t", "probe"]);
    let notices: Vec<_> =
        created.stderr.lines().filter(|line| line.contains("using the emulated host")).collect();
    assert!(
        notices.len() == 1 && notices[0].ends_with("times slower: FORKLING_HOST is emulated"),
        "{created:#?}"
    );
    assert_eq!(forkling.json(&["status"])["host"], "emulated");
    forkling.run(&["serve"]).refused("another daemon is using");

    let qemu = format!("/proc/{}/cmdline", forkling.children()[0]);
    forkling.kill_daemon();
    eventually("QEMU died with it", || fs::read(&qemu).unwrap_or_default().is_empty());
    assert_eq!(forkling.json(&["inspect", &created.ok()])["state"], "interrupted");
}

/// A program keeps rewriting 24 MiB, from its own code and through the disk, and checks each page first.
const WRITER: &str = "
import mmap, os
pages = 6000
memory, block = mmap.mmap(-1, pages * 4096, mmap.MAP_PRIVATE), os.open('/root/block', os.O_RDWR | os.O_CREAT | os.O_DIRECT)
view, turn = memoryview(memory), 0
while True:
    for page in range(pages):
        assert memory[page * 4096] == turn % 251, (page, turn)
        if page % 500:
            memory[page * 4096] = (turn + 1) % 251
        else:
            os.preadv(block, [view[page * 4096 : page * 4096 + 4096]], (turn + 1) % 251 * 4096)
    turn += 1
    open('/run/turn.new', 'w').write(str(turn))
    os.replace('/run/turn.new', '/run/turn')
";

#[test]
#[ignore = "slow"]
fn what_vcpus_and_devices_write_during_a_precopy_reaches_the_child() {
    let _share = share();
    let parent = Sandbox::base();
    parent.eval("open('/root/block', 'wb').write(b''.join(bytes([n]) * 4096 for n in range(251)))");
    FORKLING.ok(&["exec", "-d", &parent.0, "--", "python3", "-c", WRITER]);
    let goes_on = |sandbox: &Sandbox| {
        let script = "pgrep -f 'memoryvie[w]' > /dev/null && { cat /run/turn 2> /dev/null || echo 0; }";
        let turn = || sandbox.sh(script).parse::<u64>().unwrap();
        let first = turn();
        eventually("the writer went over every page again", || turn() >= first + 2);
    };
    goes_on(&parent);
    assert!(parent.inspect()["worker"]["private_pages"].as_u64().unwrap() > 6000, "enough for a pre-copy");
    goes_on(&parent.fork(1)[0]);
    goes_on(&parent);
}

#[test]
fn the_demo_reads_a_table_as_it_was_saved_or_says_why_not() {
    let _share = share();
    let sandbox = Sandbox::create(&[]);
    sandbox.eval(include_str!("../../src/demo/table.py"));
    assert_eq!(sandbox.eval(include_str!("tables.py")), "checked");
}

mod long {
    use super::*;

    #[test]
    fn with_two_vcpus_and_5_gib_of_memory() {
        story("2", "5G", 5_000_000);
    }

    #[test]
    fn the_packages_demo_runs_and_leaves_the_users_daemon_alone() {
        let _share = share();
        let daemon = FORKLING.client().status().pid;
        let scratch = tempfile::tempdir().unwrap();
        let program = install_package(scratch.path());
        let temporary = scratch.path().join("tmp");
        fs::create_dir(&temporary).unwrap();
        let table = "\u{feff}city;mm\r\nKöln;12,5\r\n\"Bonn; Süd\";7,25\r\nUlm;3\r\n";
        fs::write(scratch.path().join("rain fall.csv"), table).unwrap();

        let mut demo = std::process::Command::new(program);
        demo.args(["demo", "rain fall.csv"]).current_dir(&scratch).env("TMPDIR", &temporary);
        let output =
            Outcome::of(demo.env("FORKLING_HOME", FORKLING.home.path()).env_remove("FORKLING_HOST"), &[])
                .ok();
        for claim in [
            "3 rows, 2 columns (city, mm)",
            "Resumed lazily",
            "stored pages",
            "written by child 8",
            "No sandbox saw",
        ] {
            assert!(output.contains(claim), "{claim:?} in {output}");
        }
        assert_eq!(FORKLING.client().status().pid, daemon);
        assert_eq!(fs::read_dir(temporary).unwrap().count(), 0);
    }
}
