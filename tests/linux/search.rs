//! Comparing states, trying commands in forks, and sleeping when idle.

use serde_json::json;

use crate::common::{Outcome, eventually};
use crate::shared::{FORKLING, Sandbox, share};

#[test]
#[ignore = "slow"]
fn a_diff_shows_files_patches_and_processes_and_disturbs_neither_side() {
    let _daemon = share();
    let sandbox = Sandbox::base();
    sandbox.sh("mkdir -p /w/gone; cd /w; for name in edited touched mode gone/file; do seq 3 > $name; done; ln -s a link");
    let sleep = |seconds| FORKLING.ok(&["exec", "-d", &sandbox.0, "--", "sleep", seconds]);
    let old = sleep("1001");
    let before = FORKLING.ok(&["checkpoint", &sandbox.0]);
    // The edit keeps the size and the time, and nothing is synced.
    sandbox.sh(&format!(
        r#"cd /w; kill {old}; touch touched; echo 9 | dd of=edited conv=notrunc; touch -r mode edited; chmod +x mode
        rm -r gone; ln -sfn b link; printf '\0' > binary; echo odd > "$(printf '\377\033\\x41')"; echo > /etc/elsewhere"#
    ));
    let new = sleep("1002");
    sandbox.pause();
    let paused = sandbox.inspect();

    let expected = format!(
        "A /etc/elsewhere\nA /w/\\xff\\u{{1b}}\\x5cx41\nA /w/binary\nM /w/edited\nD /w/gone/\nD /w/gone/file\nM /w/link\n\
         M /w/mode\nstarted {new} sleep 1002\nended {old} sleep 1001"
    );
    assert_eq!(FORKLING.ok(&["diff", &before, &sandbox.0]), expected);
    assert_eq!(sandbox.inspect(), paused);
    assert_eq!(sandbox.sh(&format!("cat /proc/{new}/comm")), "sleep");

    let diff = FORKLING.json(&["diff", "-p", &before, &sandbox.0, "/w/"]);
    let patches: Vec<_> =
        diff["files"].as_array().unwrap().iter().filter_map(|file| file["patch"].as_str()).collect();
    assert_eq!(patches.len(), 3, "{diff}");
    assert!(patches[0].ends_with("\n+odd\n") && patches[2].contains("+++ /dev/null"), "{patches:?}");
    assert_eq!(patches[1], "--- a/w/edited\n+++ b/w/edited\n@@ -1,3 +1,3 @@\n-1\n+9\n 2\n 3\n");
    assert_eq!(sandbox.sh("echo still running"), "still running");
    FORKLING.run(&["diff", &before, &sandbox.0, "/typo"]).refused("/typo is on the disk of neither");
    FORKLING.run(&["diff", &before, &sandbox.0, "w"]).refused("not an absolute path");
    FORKLING.ok(&["rm", &before]);
}

#[test]
fn each_tries_commands_apart_and_keeps_only_the_first_that_succeeds() {
    let _daemon = share();
    let sandbox = Sandbox::base();
    sandbox.sh("mkdir /w");
    let each = |options: &[&str], commands: &[&str]| {
        let commands: Vec<_> = commands.iter().flat_map(|command| ["--cmd", command]).collect();
        FORKLING.command(&[&["each", &sandbox.0, "-w", "/w"], options, &commands].concat())
    };
    let family = || FORKLING.json(&["tree", &sandbox.0]).as_array().unwrap().len();

    let commands = [
        "touch a; echo no >&2; exit 3",
        "echo c > /proc/sysrq-trigger; sleep 999",
        "ls; touch b; echo yes",
        "sleep 9999",
    ];
    let options = ["--json", "--keep-first", "-j", "4", "--path", "/w", "--timeout", "9999"];
    let trials: serde_json::Value =
        serde_json::from_str(&Outcome::of(&mut each(&options, &commands), &[]).ok()).unwrap();
    let column =
        |name: &str| json!(Vec::from_iter(trials.as_array().unwrap().iter().map(|trial| &trial[name])));
    assert_eq!(column("exit_code"), json!([3, null, 0, null]), "{trials}");
    assert!(
        trials[1]["error"].as_str().unwrap().contains("panicked") && trials[3]["error"].is_null(),
        "{trials}"
    );
    assert_eq!([&trials[0]["stderr"], &trials[2]["stdout"]], ["no\n", "yes\n"]);
    assert_eq!([&trials[0]["files"][0]["path"], &trials[2]["files"][0]["path"]], ["/w/a", "/w/b"]);
    let winner = Sandbox(trials[2]["kept"].as_str().unwrap().to_owned());
    assert_eq!((winner.sh("ls /w"), sandbox.sh("ls /w"), family()), ("b".into(), String::new(), 2));

    let failed =
        Outcome::of(&mut each(&["--no-diff", "--timeout", "1s"], &["printf 'a\\033b'; sleep 99"]), &[]);
    assert!(
        failed.code == 1 && failed.stdout.contains(" 124 ") && failed.stdout.contains("a\\u{1b}b"),
        "{failed:#?}"
    );

    let mut client = each(&["--no-diff"], &["sleep 9999"]).spawn().unwrap();
    eventually("it made its checkpoint and fork", || family() == 4);
    client.kill().and_then(|()| client.wait()).unwrap();
    eventually("it removed them", || family() == 2);
}

#[test]
#[ignore = "slow"]
fn a_sandbox_sleeps_when_idle_but_not_while_it_works_or_is_waited_for() {
    let _daemon = share();
    let sandbox = Sandbox::base();
    // The guest's uptime stands still in a pause, so neither wait would end by itself.
    let work = "until [ $(cut -d. -f1 /proc/uptime) -ge $end ]; do :; done; echo built > /done";
    sandbox.exec(&["-d"], &format!("end=$(($(cut -d. -f1 /proc/uptime) + 8)); {work}")).ok();
    FORKLING.ok(&["set", &sandbox.0, "--idle", "2s"]);
    eventually("it slept", || FORKLING.client().inspect(&sandbox.0).unwrap().reason.is_some());
    assert_eq!([&sandbox.inspect()["state"], &sandbox.inspect()["reason"]], ["paused", "it was idle for 2s"]);
    assert_eq!(sandbox.sh("cat /done; sleep 5; echo waited"), "built\nwaited");
}
