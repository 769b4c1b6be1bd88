//! Volumes and folders of the host, in guests.

use std::fs;
use std::os::unix::fs::symlink;

use crate::common::size::sized;
use crate::common::{Forkling, eventually};
use crate::shared::{FORKLING, Sandbox, share};

const OPEN: &str = "import mmap, os, tempfile
log = open('/data/log', 'a', buffering=1)
print('first', file=log)
nameless = tempfile.TemporaryFile(dir='/data', buffering=0)
nameless.write(b'nameless')
moving = open('/data/moving', 'w+', buffering=1)
print('moved', file=moving)
given = open('/in/given')";

const USE: &str = "print(os.uname().nodename, file=log)
os.pread(nameless.fileno(), 9, 0), os.pread(moving.fileno(), 9, 0), os.pread(given.fileno(), 9, 0)";

#[test]
#[ignore = "slow"]
fn mounts_and_open_files_survive_a_fork_a_restart_and_a_rollback_and_lead_nowhere_else() {
    let forkling = Forkling::with_templates("mounts");
    let scratch = tempfile::tempdir().unwrap();
    let [offered, private] = ["offered", "private"].map(|name| scratch.path().join(name));
    fs::create_dir_all(offered.join("out")).unwrap();
    fs::write(offered.join("given"), "given").unwrap();
    fs::write(&private, "private").unwrap();
    symlink(&private, offered.join("absolute")).unwrap();
    symlink("../private", offered.join("relative")).unwrap();
    symlink("..", offered.join("up")).unwrap();
    forkling.home.create().unwrap();
    fs::write(
        forkling.home.path().join("config.toml"),
        format!("[[folders]]\npath = {offered:?}\nwritable = true"),
    )
    .unwrap();
    forkling.serve(&[]);
    forkling.ok(&["volume", "create", "data"]);
    let host = |rest: &str| format!("--mount={}{rest}", offered.display());
    forkling.run(&["create", "-t", "base", &host("/up:/in")]).refused("leads out of");
    let parent =
        forkling.ok(&["create", "-t", "base", "--mount=data:/data", &host(":/in"), &host("/out:/out:rw")]);
    let sh = |id: &str, script: &str| forkling.ok(&["exec", id, "--", "sh", "-ec", script]);
    let uses_its_files =
        |id: &str| assert_eq!(forkling.ok(&["eval", id, USE]), r"(b'nameless', b'moved\n', b'given')");

    let confined = "for path in absolute relative up/private ../private; do cat /in/$path 2>/dev/null || :; done
        mount -o remount,rw /in 2>/dev/null || :; touch /in/new 2>/dev/null || echo refused
        ln -s .. /out/link; echo kept >/out/file; mv /out/file /out/link/file; cat /file; echo written >/out/result";
    assert_eq!(sh(&parent, confined), "refused\nkept");
    assert_eq!(fs::read_to_string(offered.join("out/result")).unwrap(), "written\n");
    assert!(!offered.join("file").exists() && !offered.join("new").exists());

    forkling.ok(&["eval", &parent, OPEN]);
    let point = forkling.ok(&["checkpoint", &parent]);
    let child = forkling.ok(&["fork", &parent]);
    uses_its_files(&child);
    forkling.ok(&["eval", &parent, "nameless.close(); os.rename('/data/moving', '/data/elsewhere')"]);
    forkling.restart(&[]);
    uses_its_files(&child);
    let rolled_back = forkling.run(&["rollback", &parent, &point]);
    assert!(rolled_back.stderr.contains("/data is left as it is"), "{rolled_back:?}");
    uses_its_files(&parent);
    assert_eq!(
        sh(&child, "cat /data/log; ls /data"),
        format!("first\n{child}\n{child}\n{parent}\nelsewhere\nlog")
    );

    let hook = "mkdir -p /etc/forkling/boot.d; printf '#!/bin/sh\necho booted >/data/hook' >/etc/forkling/boot.d/a; chmod +x /etc/forkling/boot.d/a";
    sh(&child, hook);
    forkling.ok(&["resume", "--reboot", &child]);
    assert_eq!(sh(&child, "cat /data/hook"), "booted");
    forkling.run(&["volume", "rm", "data"]).refused("mount");
    forkling.ok(&["rm", &parent, &child]);
    forkling.client().checkpoints().unwrap().iter().for_each(|kept| _ = forkling.ok(&["rm", &kept.id]));
    let volume = fs::read_dir(forkling.home.path().join("volumes")).unwrap().next().unwrap().unwrap().path();
    assert_eq!(fs::read_dir(volume.join("unlinked")).unwrap().count(), 0);
}

#[test]
#[ignore = "slow"]
fn ordinary_programs_work_in_a_volume_and_a_busy_writer_loses_nothing_to_pauses() {
    let _shared = share();
    FORKLING.ok(&["volume", "create", "work", "--size", "4M"]);
    let sandbox = Sandbox::create(&["-t", "base", "--mount", "work:/work"]);
    let script = "set -e; cd /work; mkdir -p a/b; echo text >a/b/file; ln a/b/file hard; ln -s a/b soft
        chmod 600 hard; touch -d @1000 hard; stat -c '%h %a %Y %U' soft/file
        su user -c 'cat /work/hard 2>/dev/null || echo denied; mkdir /work/own'; stat -c %U own
        cp /bin/echo program; ./program runs
        head -c 5M /dev/zero 2>&1 >large | grep -o 'No space left'; rm large";
    assert_eq!(sandbox.sh(script), "2 600 1000 root\ndenied\nuser\nruns\nNo space left");
    if sized(true, false) {
        sandbox.sh("cd /work && git init -q && git add a && git -c user.name=a -c user.email=a@a.test commit -qm a && git fsck");
    }

    sandbox.eval(
        "import itertools, threading
is_done = False
def write():
    with open('/work/count', 'a', buffering=1) as file:
        for number in itertools.takewhile(lambda _: not is_done, itertools.count()):
            print(number, file=file)
writer = threading.Thread(target=write)
writer.start()",
    );
    // A program that read the file might never catch up with its end.
    let written = || sandbox.sh("stat -c %s /work/count").parse::<usize>().unwrap();
    for _ in 0..3 {
        let before = written();
        sandbox.pause();
        eventually("it wrote on", || written() > before);
    }
    assert_eq!(
        sandbox.eval("was_alive, is_done = writer.is_alive(), True; writer.join(); was_alive"),
        "True"
    );
    assert_eq!(sandbox.sh("awk '$1 != NR - 1' /work/count"), "");
    drop(sandbox);
    FORKLING.ok(&["volume", "rm", "work"]);
}
