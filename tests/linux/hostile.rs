//! Whatever a guest does to itself, it stays reachable or removable, and its neighbours work.

use std::fs;
use std::io::Read;
use std::process::Stdio;

use crate::common::eventually;
use crate::shared::{FORKLING, Sandbox, alone, share};

#[test]
fn a_hung_guest_can_be_paused_and_removed_even_while_a_resume_waits_for_it() {
    let _alone = alone();
    let sandbox = Sandbox::base();
    let hang = "echo 0 > /proc/sys/kernel/panic; echo c > /proc/sysrq-trigger";
    let mut exec = FORKLING.command(&["exec", &sandbox.0, "sh", "-c", hang]).spawn().unwrap();
    eventually("its kernel hung", || FORKLING.ok(&["logs", &sandbox.0]).contains("end Kernel panic"));
    sandbox.pause();
    assert_eq!(exec.wait().unwrap().code(), Some(125));

    let mut resume = FORKLING.command(&["resume", &sandbox.0]).spawn().unwrap();
    // A resume that has begun shows nowhere. If the removal comes first, that must work too.
    std::thread::sleep(std::time::Duration::from_secs(2));
    FORKLING.ok(&["rm", &sandbox.0]);
    assert_eq!(resume.wait().unwrap().code(), Some(125));
}

#[test]
fn what_a_guest_names_or_prints_reaches_neither_the_terminal_nor_files_outside_a_copy() {
    let _share = share();
    let (sandbox, scratch) = (Sandbox::base(), tempfile::tempdir().unwrap());
    let title = "printf 'a\\033]0;owned\\007b\\n' > /dev/console; exec bash -c 'exec -a \"$(printf \"\\033[2J\")\" sleep 1000'";
    sandbox.exec(&["-d"], title).ok();
    for (command, shown) in [("ps", "\\u{1b}[2J"), ("logs", "\\u{1b}]0;owned")] {
        eventually("the text was listed, escaped", || FORKLING.ok(&[command, &sandbox.0]).contains(shown));
        assert!(!FORKLING.ok(&[command, &sandbox.0]).contains('\x1b'));
    }

    // First a link that leads out, and then a folder of the same name.
    let (outside, copy) = (scratch.path().join("outside"), scratch.path().join("copy"));
    [&outside, &copy].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let copy_out = || FORKLING.run(&["cp", &format!("{}:/srv/tree", sandbox.0), copy.to_str().unwrap()]);
    sandbox.sh(&format!("mkdir /srv/tree; ln -s {} /srv/tree/way", outside.display()));
    copy_out().ok();
    sandbox.sh("cd /srv/tree; rm way; mkdir way; echo planted > way/file");
    copy_out();
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

mod long {
    use super::*;

    #[test]
    fn a_fork_bomb_a_memory_hog_and_floods_of_output_leave_the_agent_and_the_neighbours_working() {
        let _alone = alone();
        let (sandbox, neighbour) = (Sandbox::create(&["-t", "base", "--memory", "128M"]), Sandbox::base());
        let both_work = || {
            assert_eq!(FORKLING.json(&["ps", &sandbox.0])[0]["pid"], 1);
            assert_eq!(neighbour.sh("echo fine"), "fine");
        };

        assert_eq!(sandbox.exec(&[], "exec tail /dev/zero").code, 128 + 9);
        both_work();

        let mut endless =
            FORKLING.command(&["exec", &sandbox.0, "yes"]).stdout(Stdio::piped()).spawn().unwrap();
        endless.stdout.as_mut().unwrap().read_exact(&mut [0; 100_000]).unwrap();
        both_work();
        endless.kill().and_then(|()| endless.wait()).unwrap();

        sandbox.exec(&["-d"], "pkill -x yes; exec yes flood > /dev/console").ok();
        eventually("the console was flooded", || {
            FORKLING.client().logs(&sandbox.0).unwrap().ends_with(b"flood\r\n")
        });
        both_work();
        assert!(FORKLING.client().logs(&sandbox.0).unwrap().len() <= 64 << 10);
        sandbox.sh("pkill -x yes");

        sandbox.eval("import subprocess; subprocess.Popen(['bash', '-c', 'f() { f | f & }; f; sleep 1000'], stderr=subprocess.DEVNULL)");
        let refused_forks = "'max 0' not in open('/sys/fs/cgroup/user/pids.events').read()";
        eventually("the bomb reached its limit", || sandbox.eval(refused_forks) == "True");
        both_work();
        FORKLING.ok(&["rm", &sandbox.0]);
        assert_eq!(neighbour.sh("echo fine"), "fine");
    }
}
