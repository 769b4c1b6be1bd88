//! Runs the tests in `tests/python` on the package as a user gets it: built as a wheel, and installed.

use std::process::Command;

use super::{Forkling, Outcome, PROGRAM};

const SCRIPT: &str = r#"
python=target/venv/bin/python
$python -m pip wheel --quiet --no-index --no-deps --no-build-isolation --wheel-dir "$1" ./python
$python -m pip install --quiet --no-index --no-deps --target "$1/site" "$1"/forkling-*.whl
test -e "$1/site/forkling/py.typed"
PYTHONPATH=$1/site $python -m pytest -q -rP --basetemp "$1/tests" -m "${FORKLING_TEST_MARKS:-}" "tests/python/$2"
"#;

/// `folder` is `probe` or `linux`.
pub fn test(forkling: &Forkling, folder: &str) {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-ec", SCRIPT, "sh"]).arg(scratch.path()).arg(folder).current_dir(env!("CARGO_MANIFEST_DIR"));
    for (name, value) in forkling.command(&[]).get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    let outcome = Outcome::of(shell.env("FORKLING_PROGRAM", PROGRAM), &[]);
    println!("{}\n{}", outcome.stdout, outcome.stderr);
    assert!(outcome.code == 0 && !outcome.stdout.contains(" skipped"));
}
