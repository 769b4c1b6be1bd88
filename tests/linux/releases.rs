//! A Linux guest that an earlier release paused goes on, with the kernel and the agent that it booted with.
//!
//! Such a guest is too large for a fixture, so each release is built from the repository's history.

mod long {
    use std::path::Path;
    use std::process::Command;

    use crate::common::s3::S3;
    use crate::common::{Forkling, Outcome, PROGRAM};

    /// The last commit of each release whose kernel, agent or formats the next one changed.
    const RELEASES: [&str; 1] = ["90ad3c7"];

    /// Tells this boot of this kernel and agent from any other, and shows the files and the background process.
    const LOOK: &str =
        "uname -v; cat /proc/sys/kernel/random/boot_id /root/note; cksum </proc/1/exe; pgrep -x sleep";

    fn home_of(release: &str, name: &str) -> Forkling {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("releases").join(release);
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/build-release.sh");
        Outcome::of(Command::new(script).arg(release).arg(&folder), &[]).ok();
        let mut forkling = Forkling::new(name);
        forkling.program = folder.join("forkling");
        forkling.environment.push(("FORKLING_CACHE", folder.join("cache").display().to_string()));
        forkling
    }

    fn sh(forkling: &Forkling, sandbox: &str, script: &str) -> String {
        forkling.ok(&["exec", sandbox, "--", "sh", "-c", script])
    }

    /// Leaves the sandbox `work` paused, a step past the checkpoint `before`. Returns what [`LOOK`] printed.
    fn work_and_pause(old: &Forkling) -> String {
        old.ok(&["create", "-t", "base", "--name", "work"]);
        old.ok(&["eval", "work", "x = 1; open('/root/note', 'w').write('kept\\n')"]);
        old.ok(&["exec", "-d", "work", "--", "sleep", "1d"]);
        old.ok(&["checkpoint", "work", "--name", "before", "--wait"]);
        old.ok(&["eval", "work", "x = 41"]);
        let seen = sh(old, "work", LOOK);
        old.ok(&["pause", "work"]);
        seen
    }

    fn check_whole(forkling: &Forkling, sandbox: &str, seen: &str) {
        assert_eq!(forkling.ok(&["eval", sandbox, "x + 1"]), "42");
        let child = forkling.ok(&["fork", sandbox]);
        forkling.ok(&["pause", sandbox]);
        for id in [sandbox, &child] {
            assert_eq!(sh(forkling, id, LOOK), seen);
        }
        assert_eq!(sh(forkling, &child, "hostname"), child);
        let scratch = tempfile::tempdir().unwrap();
        let copy = scratch.path().join("note").display().to_string();
        forkling.ok(&["cp", &format!("{child}:/root/note"), &copy]);
        forkling.ok(&["cp", &copy, &format!("{child}:/etc/copied")]);
        assert_eq!(forkling.ok(&["exec", "-w", "../etc", &child, "--", "cat", "copied"]), "kept");
        assert!(forkling.ok(&["verify"]).ends_with("all is sound"));
    }

    fn check_checkpoint(forkling: &Forkling) {
        assert_eq!(forkling.ok(&["eval", &forkling.ok(&["fork", "before"]), "x"]), "1");
    }

    #[test]
    fn a_home_an_export_and_a_bucket_of_each_release_open_whole() {
        for release in RELEASES {
            let (mut home, s3) = (home_of(release, "released-home"), S3::start());
            let export = home.home.path().join("work.export").display().to_string();
            let seen = work_and_pause(&home);
            home.ok(&["export", "work", &export]);
            home.ok(&["stop"]);

            let mut member = home_of(release, "released-member");
            s3.connect(&mut member);
            let seen_by_member = work_and_pause(&member);
            member.ok(&["drain"]);
            drop(member);

            home.program = PROGRAM.into();
            home.environment.clear();
            home.serve(&[]);
            check_whole(&home, "work", &seen);
            check_checkpoint(&home);
            home.run(&["set", "work", "--memory", "1G"]).refused("resume --reboot");
            // Its kernel sends no flushes, and what it syncs lasts all the same.
            sh(&home, "work", "echo later >>/root/note && sync");
            home.kill_daemon();
            home.serve(&[]);
            home.ok(&["resume", "--reboot", "work"]);
            assert_eq!(sh(&home, "work", "cat /root/note"), "kept\nlater");
            home.ok(&["set", "work", "--memory", "1G"]);

            let mut other = Forkling::new("released-other");
            s3.connect(&mut other);
            other.serve(&[]);
            check_whole(&other, "work", &seen_by_member);
            check_checkpoint(&other);
            check_whole(&other, &other.ok(&["import", &export]), &seen);
        }
    }
}
