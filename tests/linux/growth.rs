//! `set --memory` and `--disk`.

use crate::shared::{FORKLING, Sandbox, share};

/// The memory that user processes may have, and the size of the file system, in MiB.
fn room(sandbox: &Sandbox) -> [u64; 2] {
    let script = "echo $(($(cat /sys/fs/cgroup/user/memory.max) >> 20)) $(df -m --output=size / | tail -1)";
    Vec::from_iter(sandbox.sh(script).split(' ').map(|size| size.parse().unwrap())).try_into().unwrap()
}

#[test]
#[ignore = "slow"]
fn a_sandbox_grows_with_its_processes_and_then_forks_pauses_and_rolls_back() {
    let _daemon = share();
    let sandbox = Sandbox::base();
    let set = |options: &[&str]| FORKLING.run(&[&["set", &sandbox.0], options].concat());
    sandbox.eval("import mmap; kept = 41");
    let (small, before) = (FORKLING.ok(&["checkpoint", &sandbox.0]), room(&sandbox));
    set(&["--memory", "65G", "--disk", "20G"]).refused("64 GiB");
    set(&["--disk", "2G"]).refused("cannot shrink from 10 GiB");
    assert_eq!(room(&sandbox), before);

    set(&["--memory", "1000M"]).ok();
    let [memory, disk] = room(&sandbox);
    assert!((480..512).contains(&(memory - before[0])) && disk == before[1], "{memory} {disk}");
    sandbox.pause();
    // This reaches past the hole below 4 GiB.
    set(&["--memory", "3328M", "--disk", "12G"]).ok();
    let listed = sandbox.inspect();
    assert_eq!(
        (&listed["state"], &listed["shape"]["memory_bytes"]),
        (&"paused".into(), &(3328u64 << 20).into())
    );
    let grown = room(&sandbox);
    assert!(grown[0] > 3100 && grown[1] > before[1] + 1900, "{grown:?}");

    // Linux takes user pages from the highest memory first.
    sandbox.eval("pages = mmap.mmap(-1, 8 << 20); pages[::4096] = bytes(range(256)) * 8");
    sandbox.sh("fallocate -l 11G /large && head -c 1M /dev/urandom >/last && sha1sum /last >/sum && sync");
    let child = sandbox.fork(1).remove(0);
    for each in [&sandbox, &child] {
        each.pause();
        assert_eq!(each.eval("kept + 1, pages[::4096] == bytes(range(256)) * 8"), "(42, True)");
        each.sh("echo 1 >/proc/sys/vm/drop_caches && sha1sum --check /sum");
        assert_eq!(room(each), grown);
    }
    FORKLING.ok(&["rollback", &sandbox.0, &small]);
    assert_eq!((room(&sandbox), &sandbox.inspect()["shape"]["memory_bytes"]), (before, &(512 << 20).into()));
    FORKLING.ok(&["rm", &small]);
}
