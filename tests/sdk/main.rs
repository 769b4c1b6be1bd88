//! E2B's own SDKs, at pinned versions, and Forkling's package, against a real daemon and Linux guests. `make test` installs them.

#[path = "../common/mod.rs"]
mod common;
#[path = "../../sources/tests/support/mod.rs"]
mod images;
mod recipes;
mod work;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};

use common::{Forkling, Outcome, PROGRAM};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Some tests restart the daemon or list all that it has, so they take turns.
static FORKLING: LazyLock<Mutex<Forkling>> = LazyLock::new(|| {
    let forkling = Forkling::with_templates("sdk");
    forkling.serve(&[]);
    forkling.into()
});

/// Runs a shell command as a user would, after `forkling env`.
fn with_sdk(forkling: &Forkling, script: &str, folder: &Path) -> String {
    let mut shell = Command::new("sh");
    shell
        .args(["-ec", &format!("lines=$(\"$FORKLING_PROGRAM\" env); eval \"$lines\"; {script}")])
        .current_dir(folder);
    shell.env("FORKLING_HOME", forkling.home.path()).env("FORKLING_PROGRAM", PROGRAM).env("ROOT", ROOT);
    let programs = Path::new(PROGRAM).parent().unwrap().display();
    shell
        .env("PATH", format!("{programs}:{ROOT}/target/venv/bin:{}", std::env::var("PATH").unwrap()))
        .env("NO_PROXY", "*");
    let outcome = Outcome::of(&mut shell, &[]);
    // A daemon that a script started would outlive the tests.
    forkling.restart(&[]);
    assert_eq!(outcome.code, 0, "{}\n{}", outcome.stdout, outcome.stderr);
    outcome.stdout
}

#[test]
fn the_python_sdks_work() {
    let forkling = FORKLING.lock().unwrap_or_else(PoisonError::into_inner);
    let registry = images::Registry::start(true);
    let image =
        images::TestImage::new(vec![images::busybox_layer()], serde_json::json!({"Env": ["FROM_IMAGE=yes"]}));
    let (image, login) =
        (registry.push("tiny", "1", &image), format!("{} {}", images::USERNAME, images::PASSWORD));
    let report = with_sdk(
        &forkling,
        &format!("TINY_IMAGE='{image} {login}' pytest -q -m \"$FORKLING_TEST_MARKS\" tests/sdk"),
        Path::new(ROOT),
    );
    assert!(report.contains(" passed") && !report.contains(" skipped"), "{report}");
}

#[test]
fn the_package_and_the_page_work_with_linux() {
    let forkling = FORKLING.lock().unwrap_or_else(PoisonError::into_inner);
    common::python::test(&forkling, "linux");
    forkling.restart(&[]);
}

#[test]
#[ignore = "slow"]
fn the_javascript_sdks_work() {
    let forkling = FORKLING.lock().unwrap_or_else(PoisonError::into_inner);
    let report =
        with_sdk(&forkling, "node --test --test-reporter=tap tests/sdk/sdk.test.mjs", Path::new(ROOT));
    assert!(report.contains("# pass 3"), "{report}");
}

mod long {
    use super::*;

    #[test]
    fn the_example_backend_goes_on_after_a_restart() {
        let (forkling, scratch) =
            (FORKLING.lock().unwrap_or_else(PoisonError::into_inner), tempfile::tempdir().unwrap());
        fs::write(scratch.path().join("rain.csv"), "month,mm\n1,60\n2,45\n3,52\n").unwrap();
        let turn = |arguments: &str| {
            with_sdk(
                &forkling,
                &format!("python \"$ROOT/examples/analyst.py\" ada {arguments}"),
                scratch.path(),
            )
        };
        assert_eq!(turn("--csv rain.csv 'total = int(df.mm.sum()); total'"), "157\n");
        let said = turn("'print(total + 1); df.plot(x=\"month\");'");
        let plot = said.strip_prefix("158\nsaved ").unwrap_or_else(|| panic!("{said}"));
        assert!(fs::read(scratch.path().join(plot.trim())).unwrap().starts_with(b"\x89PNG"));
        assert_eq!(
            forkling
                .json(&["ls"])
                .as_array()
                .unwrap()
                .iter()
                .filter(|row| row["settings"]["metadata"]["conversation"] == "ada")
                .count(),
            1
        );
    }
}
