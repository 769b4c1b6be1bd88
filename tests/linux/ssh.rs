//! `forkling ssh`, and programs that use its configuration.

use std::fs;
use std::process::Command;

use crate::common::Outcome;
use crate::shared::{FORKLING, Sandbox, share};

#[test]
#[ignore = "slow"]
fn ssh_rsync_and_git_reach_a_sandbox() {
    let _daemon = share();
    let sandbox = Sandbox::create(&["-t", "base", "-e", r#"WORD=a "b" \c"#]);
    sandbox.pause();
    let outcome =
        FORKLING.run(&["ssh", &format!("user@{}", sandbox.0), r#"printf '%s\n' "$USER $WORD"; exit 3"#]);
    assert_eq!((outcome.code, &*outcome.stdout), (3, "user a \"b\" \\c\n"), "{outcome:?}");

    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("config"), FORKLING.ok(&["ssh", "--config"])).unwrap();
    let script = r#"export GIT_SSH_COMMAND="ssh -F $PWD/config"
        git init -q work && echo text >work/file && git -C work add file
        git -C work -c user.name=test -c user.email=test@files.test commit -qm Add
        rsync -rl -e "$GIT_SSH_COMMAND" work "$0.forkling:"
        git clone -q "$0.forkling:work" back && cat back/file"#;
    assert_eq!(
        Outcome::of(Command::new("sh").args(["-ec", script, &sandbox.0]).current_dir(&scratch), &[]).ok(),
        "text"
    );
    let missing = FORKLING.run(&["ssh", "nowhere", "true"]);
    assert!(missing.code == 255 && missing.stderr.contains("there is no sandbox"), "{missing:?}");
}
