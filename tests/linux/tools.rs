//! What `base` has for everyday work.

use std::fs;

use crate::shared::{FORKLING, Sandbox, share};

#[test]
#[ignore = "slow"]
fn the_account_user_compiles_runs_32_bit_programs_and_has_namespaces_and_fuse() {
    let _daemon = share();
    let script = r#"set -e
        for tool in curl git jq make node npm patch pip rg unzip; do command -v $tool >/dev/null; done
        echo 'void _exit(int); void _start(void) { _exit(32); }' >tiny.c
        gcc -m32 -nostdlib -o tiny tiny.c /lib32/libc.so.6
        ./tiny || echo $?
        # The kernel refuses this under a chroot.
        unshare --map-root-user --mount sh -c 'mkdir fused; exec 3<>/dev/fuse
            mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 test fused && grep -c fused /proc/mounts'
        test -u /usr/bin/fusermount3
        stat -fc %T /sys/fs/cgroup"#;
    assert_eq!(Sandbox::base().exec(&["-u", "user"], script).ok(), "32\n1\ncgroup2fs");
}

#[test]
fn a_sandboxs_variables_reach_its_commands_cells_and_forks() {
    let _daemon = share();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "\u{feff}A=file\r\nexport B='two words'\r\n").unwrap();
    let path = file.path().to_str().unwrap();
    let sandbox = Sandbox::create(&["-t", "base", "--env-file", path, "-e", "A=flag"]);
    assert_eq!(sandbox.exec(&["-e", "B=own"], "echo $A $B").ok(), "flag own");
    assert_eq!(sandbox.eval("import os; os.environ['B']"), "'two words'");
    assert_eq!(sandbox.fork(1)[0].sh("echo $A $B"), "flag two words");
    fs::write(&file, "A=1\nB: 2\n").unwrap();
    FORKLING.run(&["create", "-t", "base", "--env-file", path]).refused("line 2 is not NAME=VALUE");
}
