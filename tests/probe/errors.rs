//! Bad input gets a message that names the cause, and leaves nothing behind.

use std::fs;

use forkling_guest_kernel::PROBE;

use crate::common::{Forkling, PROGRAM};

#[test]
fn what_is_wrong_on_its_face_starts_no_daemon_and_makes_no_home() {
    let forkling = Forkling::for_probes("on-its-face");
    let scratch = tempfile::tempdir().unwrap();
    let text = scratch.path().join("notes.txt");
    fs::write(&text, "not a kernel\n".repeat(100)).unwrap();
    let cases: &[(&[&str], &str)] = &[
        (&["exec", "nobody", "--", "true"], "there is no sandbox \"nobody\""),
        (&["cp", "nobody:/etc", "."], "there is no sandbox \"nobody\""),
        (&["cp", "a", "b"], "exactly one of the two paths"),
        (&["create", "--memory", "64M"], "128 MiB to 64 GiB of memory, not 64 MiB"),
        (&["create", "--memory", "65g"], "128 MiB to 64 GiB of memory, not 65 GiB"),
        (&["create", "--memory", "lots"], "\"lots\" is not a size"),
        (&["create", "--disk", "2T"], "1 GiB to 1 TiB of disk, not 2 TiB"),
        (&["create", "--cpus", "0"], "1 to 32 vCPUs, not 0"),
        (&["run", "--cpus", "33", "--", "true"], "1 to 32 vCPUs, not 33"),
        (&["create", "--name", "a/b"], "\"a/b\" cannot be a name"),
        (&["create", "-t", "windows"], "there is no template \"windows\""),
        (&["create", "--kernel", text.to_str().unwrap()], "notes.txt: it is not an x86-64 kernel"),
        (&["create", "--kernel", PROGRAM], "it is an ordinary program"),
        (&["create", "--kernel", "/nowhere"], "cannot boot /nowhere: No such file"),
        (&["create", "--allow", "https://pypi.org"], "\"https://pypi.org\" is not a destination"),
        (&["serve", "--egress", "10.0.0/8"], "\"10.0.0/8\" is not a destination"),
        (&["demo", "/nowhere.csv"], "cannot read /nowhere.csv"),
    ];
    for (arguments, cause) in cases {
        forkling.run(arguments).refused(cause);
    }
    assert_eq!(forkling.ok(&["ls", "--json"]), "[]");
    assert!(!forkling.home.path().exists());
}

#[test]
fn network_rules_that_would_not_take_effect_are_refused() {
    let forkling = Forkling::for_probes("rules");
    forkling.home.create().unwrap();
    for (text, cause) in [("egres = []", "unknown field `egres`"), ("egress = true", "a list of strings")] {
        fs::write(forkling.home.path().join("config.toml"), text).unwrap();
        forkling.run(&["create", "-t", "probe"]).refused(cause);
    }
    fs::write(forkling.home.path().join("config.toml"), "").unwrap();
    forkling.serve(&[]);
    let created = forkling.run(&["create", "-t", "probe", "--name", "a", "--allow", "files.test"]);
    assert!(created.stderr.contains("egress is closed"), "{created:?}");
    forkling.run(&["create", "-t", "probe", "--name", "a", "--allow", "none"]).refused("other network rules");
}

#[test]
fn a_missing_tool_is_named_with_its_package_before_anything_is_built() {
    let mut forkling = Forkling::new("no-tools");
    let scratch = tempfile::tempdir().unwrap();
    let cache = scratch.path().join("cache");
    forkling.host = "emulated";
    forkling.environment = vec![("PATH", "/nowhere".into()), ("FORKLING_CACHE", cache.display().to_string())];
    for cause in ["qemu-system-x86", "mmdebstrap", "flex", "apt-get install"] {
        forkling.run(&["create"]).refused(cause);
    }
    let doctor = forkling.run(&["doctor"]);
    assert!(doctor.code == 125 && doctor.stdout.contains("apt-get install qemu-system-x86"), "{doctor:#?}");
    assert!(!forkling.home.path().exists() && !cache.exists());
}

#[test]
fn a_kernel_that_does_not_boot_leaves_no_process_or_file() {
    let forkling = Forkling::for_probes("bad-kernel");
    forkling.serve(&[]);
    let processes = forkling.children();
    let scratch = tempfile::tempdir().unwrap();
    let cut = scratch.path().join("cut");
    fs::write(&cut, &PROBE[..1024]).unwrap();
    forkling.run(&["create", "-t", "probe", "--kernel", cut.to_str().unwrap()]).refused("it is cut short");

    for command in ["pause", "resume", "fork", "rm", "inspect", "logs", "ps", "shell"] {
        forkling.run(&[command, "nobody"]).refused("there is no sandbox \"nobody\"");
    }
    assert_eq!((forkling.children(), forkling.stored()), (processes, Vec::new()));
    assert_eq!(fs::read_dir(forkling.home.incoming()).unwrap().count(), 0);

    let whole = scratch.path().join("whole");
    fs::write(&whole, PROBE).unwrap();
    let id = forkling.ok(&["create", "-t", "probe", "--kernel", whole.to_str().unwrap()]);
    forkling.run(&["fork", &id, "-n", "0"]).refused("1 to 4096 sandboxes, not 0");
    forkling.run(&["exec", &id, "true"]).refused("is a probe guest");
}
