//! Commands, files and Python inside a sandbox.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Stdio};

use forkling_protocol::client;
use rustix::process::Signal;

use crate::common::{Outcome, PROGRAM, Random, eventually, signal};
use crate::shared::{FORKLING, Sandbox, alone, share};

#[test]
fn commands_have_streams_users_and_exit_codes() {
    let _share = share();
    let sandbox = Sandbox::base();
    let Outcome { code, stdout, stderr } = sandbox.exec(&[], "echo out; echo err >&2; exit 7");
    assert_eq!((code, stdout.as_str(), stderr.as_str()), (7, "out\n", "err\n"));
    assert_eq!(sandbox.exec(&[], "kill -TERM $$").code, 128 + 15);
    assert_eq!(sandbox.exec(&["--timeout", "1s"], "sleep 1000").code, 124);
    assert_eq!(FORKLING.run(&["exec", &sandbox.0, "--", "no-such-program"]).code, 127);
    sandbox.exec(&["--user", "nobody-at-all"], "true").refused("nobody-at-all");

    assert_eq!(sandbox.sh("id -un; echo $LANG $MPLBACKEND"), "root\nC.UTF-8 Agg");
    let as_user = sandbox.exec(&["--user", "user", "-e", "A=b c"], "echo $(id -un) $PWD $A $(sudo id -un)");
    assert_eq!(as_user.ok(), "user /home/user b c root");
    let input = "0123456789abcde\n".repeat(65_536);
    assert_eq!(
        Outcome::of(&mut FORKLING.command(&["exec", "-i", &sandbox.0, "cat"]), input.as_bytes()).stdout,
        input
    );

    let pid = sandbox.exec(&["-d"], "exec sleep 1000").ok();
    let is_listed = |process: &serde_json::Value| process["pid"].as_u64() == pid.parse().ok();
    assert!(FORKLING.json(&["ps", &sandbox.0]).as_array().unwrap().iter().any(is_listed));

    // `script` gives the shell a terminal on this side.
    let mut script = Command::new("script");
    script.args(["-qec", &format!("stty rows 31 cols 97; '{PROGRAM}' shell {}", sandbox.0), "/dev/null"]);
    let terminal =
        Outcome::of(script.env("FORKLING_HOME", FORKLING.home.path()), b"tty; stty size; exit 3\n");
    assert!(
        terminal.code == 3 && terminal.stdout.contains("/dev/pts/") && terminal.stdout.contains("31 97"),
        "{terminal:#?}"
    );
}

#[test]
#[ignore = "slow"]
fn output_is_streamed_and_signals_are_passed_on_also_through_a_fork() {
    let _share = share();
    let sandbox = Sandbox::base();
    let script = "trap 'echo caught; exit 9' TERM; echo ready; sleep 1000 & wait";
    let mut exec =
        FORKLING.command(&["exec", &sandbox.0, "sh", "-c", script]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(exec.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "ready");
    let child = sandbox.fork(1).remove(0);
    signal(exec.id(), Signal::TERM);
    assert_eq!((lines.next().unwrap().as_str(), exec.wait().unwrap().code()), ("caught", Some(9)));
    assert_eq!(child.sh("pgrep -cx sleep"), "1");
}

#[test]
#[ignore = "slow"]
fn a_kill_ends_all_that_the_command_started_and_nothing_else() {
    let _share = share();
    let sandbox = Sandbox::base();
    // More commands than the agent has control groups for at first, each of which leaves a process behind.
    (0..9).for_each(|_| _ = sandbox.sh("setsid sleep 7000 >/dev/null 2>&1 &"));
    let pid = sandbox.exec(&["-d"], "sleep 7001 & (setsid sleep 7002 &); timeout 8000 sleep 7003; true").ok();
    let count = |pattern: &str| sandbox.sh(&format!("pgrep -cfx 'sleep {pattern}' || true"));
    eventually("all of them started", || count("700[0-3]") == "12");

    let kill = client::signal(pid.parse().unwrap(), Signal::KILL.as_raw());
    client::perform(FORKLING.client().connect(&sandbox.0).unwrap(), kill).unwrap();
    eventually("the command's processes ended", || count("700[1-3]") == "0");
    assert_eq!(count("7000"), "9");
}

#[test]
fn files_and_folders_copy_both_ways() {
    let _share = share();
    let sandbox = Sandbox::base();
    let scratch = tempfile::tempdir().unwrap();
    let path = |name: &str| scratch.path().join(name).to_str().unwrap().to_owned();
    let mut random = Random(1);
    let contents: Vec<u8> = (0..300_000).flat_map(|_| random.next().to_le_bytes()).collect();
    fs::create_dir_all(path("tree/ä b")).unwrap();
    fs::write(path("tree/ä b/data"), &contents).unwrap();
    fs::set_permissions(path("tree/ä b/data"), fs::Permissions::from_mode(0o750)).unwrap();
    symlink("ä b/data", path("tree/link")).unwrap();

    FORKLING.ok(&["cp", &path("tree"), &format!("{}:/srv", sandbox.0)]);
    sandbox.sh("sync; echo 3 > /proc/sys/vm/drop_caches");
    sandbox.pause();
    FORKLING.ok(&["cp", &format!("{}:/srv/tree", sandbox.0), &path("back")]);
    assert!(fs::read(path("back/link")).unwrap() == contents);
    assert_eq!(fs::read_link(path("back/link")).unwrap().to_str(), Some("ä b/data"));
    assert_eq!(fs::metadata(path("back/ä b/data")).unwrap().permissions().mode() & 0o777, 0o750);
    FORKLING.run(&["cp", &format!("{}:/nowhere", sandbox.0), &path("x")]).refused("/nowhere");
}

#[test]
#[ignore = "slow"]
fn python_lasts_between_evaluations_with_and_without_ipython() {
    let _share = share();
    for (sandbox, has_ipython) in [(Sandbox::base(), "False"), (Sandbox::create(&[]), "True")] {
        assert_eq!(
            sandbox.eval("import sys; x = 20; print('set'); 'IPython' in sys.modules"),
            format!("set\n{has_ipython}")
        );
        let failed = FORKLING.run(&["eval", &sandbox.0, "x += 1; 1 / 0"]);
        assert!(failed.code == 1 && failed.stderr.contains("ZeroDivisionError"), "{failed:#?}");
        sandbox.pause();
        assert_eq!(sandbox.eval("x * 2"), "42");
        assert_eq!(sandbox.eval("{'numpy', 'pandas', 'matplotlib'} <= set(sys.modules)"), has_ipython);
    }
}

#[test]
#[ignore = "slow"]
fn the_base_template_has_what_ordinary_programs_need() {
    let _share = share();
    let sandbox = Sandbox::base();
    sandbox.sh("bash -c true && git --version && curl --version && which pip && test -s /etc/ssl/certs/ca-certificates.crt");
    assert_eq!(
        sandbox.sh("cat /sys/class/misc/hw_random/rng_current; head -c 64 /dev/hwrng | wc -c"),
        "virtio_rng.0\n64"
    );
    assert_eq!(sandbox.sh("cat /proc/sys/kernel/tainted"), "0", "the kernel warned of something");
    assert_eq!(sandbox.sh("df --output=size -BG / | tail -1").trim(), "10G");
    let program = "import os, socket\n\
        socket.create_server(('::1', 0), family=socket.AF_INET6)\n\
        os.setxattr('/root', 'user.a', b'b'); os.getxattr('/root', 'user.a'), os.path.exists('/dev/fuse')";
    assert_eq!(sandbox.eval(program), "(b'b', True)");
}

#[test]
#[ignore = "slow"]
fn run_leaves_no_sandbox_even_when_it_is_killed() {
    let _alone = alone();
    assert_eq!(FORKLING.run(&["run", "-t", "base", "--", "sh", "-c", "exit 4"]).code, 4);
    assert_eq!(FORKLING.ok(&["ls", "--json"]), "[]");

    let mut command = FORKLING.command(&["run", "-t", "base", "--", "sh", "-c", "echo up; sleep 1000"]);
    let mut run = command.stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(run.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    run.kill().and_then(|()| run.wait()).unwrap();
    eventually("the sandbox was removed", || FORKLING.ok(&["ls", "--json"]) == "[]");
}

#[test]
fn a_panic_and_a_power_off_are_named() {
    let _share = share();
    for (key, cause) in
        [("c", "the guest's kernel panicked: sysrq triggered crash"), ("o", "the guest powered off")]
    {
        let sandbox = Sandbox::base();
        sandbox.exec(&[], &format!("echo {key} > /proc/sysrq-trigger; sleep 1000")).refused(cause);
        assert_eq!(sandbox.inspect()["state"], "exited");
        sandbox.exec(&[], "true").refused(cause);
        assert_eq!(FORKLING.ok(&["logs", &sandbox.0]).contains("Kernel panic"), key == "c");
    }
}

/// Forkling's kernel, unpacked from the place that its bzImage's header gives.
fn vmlinux() -> Vec<u8> {
    let image = fs::read(forkling_engine::Cache::from_env().unwrap().kernel().unwrap()).unwrap();
    let field = |at: usize| u32::from_le_bytes(image[at..at + 4].try_into().unwrap()) as usize;
    let start = (usize::from(image[0x1f1]) + 1) * 512 + field(0x248);
    let packed = tempfile::NamedTempFile::new().unwrap();
    // The last four bytes are the unpacked size.
    fs::write(&packed, &image[start..start + field(0x24c) - 4]).unwrap();
    std::process::Command::new("lz4").arg("-dc").arg(packed.path()).output().unwrap().stdout
}

#[test]
fn a_users_kernel_that_panics_while_booting_is_named_and_leaves_nothing() {
    let _alone = alone();
    drop(Sandbox::base());
    // A kernel that looks for its first process under another name finds none.
    let mut kernel = vmlinux();
    let names: Vec<_> = (0..kernel.len()).filter(|at| kernel[*at..].starts_with(b"/init\0")).collect();
    names.into_iter().for_each(|at| kernel[at + 1] = b'x');
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("vmlinux");
    fs::write(&path, kernel).unwrap();

    let before = FORKLING.stored();
    let outcome = FORKLING.run(&["create", "-t", "base", "--kernel", path.to_str().unwrap()]);
    let console = outcome.kept_console();
    assert!(console.contains("Kernel panic - not syncing"), "{console}");
    outcome.refused("the guest's kernel panicked");
    // Meanwhile the files that were there may be being compressed.
    let after = FORKLING.stored();
    assert!(
        after.iter().all(|file| before.iter().any(|old| old[..32] == file[..32])),
        "{before:?} became {after:?}"
    );
    assert_eq!(FORKLING.ok(&["ls", "--json"]), "[]");
}

#[test]
#[ignore = "slow"]
fn memory_that_the_guest_frees_goes_back_to_the_host_also_after_a_lazy_resume() {
    let _alone = alone();
    let sandbox = Sandbox::base();
    let pages = |kind: &str| sandbox.inspect()["worker"][kind].as_u64().unwrap();
    sandbox.sh("yes | head -c 40M > /dev/shm/big; echo kept > /dev/shm/small");
    FORKLING.restart(&[]);
    sandbox.sh("rm /dev/shm/big");
    let before = pages("stored_pages");
    eventually("the freed pages left its image", || {
        drop(sandbox.fork(1));
        pages("stored_pages") < before - 6000
    });
    assert_eq!(
        sandbox.sh("yes n | head -c 8M > /dev/shm/big; cat /dev/shm/small; grep -cx n /dev/shm/big"),
        "kept\n4194304"
    );
}
