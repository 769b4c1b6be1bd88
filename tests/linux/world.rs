//! A small world of servers, in namespaces with no route to any real network.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use forkling_server::Client;

use crate::common::tls::Certificate;
use crate::common::{Outcome, eventually};

const FILES: &str = "FORKLING_TEST_WORLD";

/// A wheel in a package index, and a repository.
const PUBLISH: &str = r#"
mkdir -p simple/greet wheel/greet-1.0.dist-info && cd wheel && echo 'print("installed")' >greet.py
printf 'Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n' >greet-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >greet-1.0.dist-info/WHEEL
touch greet-1.0.dist-info/RECORD && python3 -m zipfile -c ../simple/greet/greet-1.0-py3-none-any.whl *
git init -q && git add greet.py && git -c user.name=test -c user.email=test@files.test commit -qm Greet
git clone -q --bare . ../greet.git && git -C ../greet.git update-server-info
"#;

/// Runs the calling test again, there. `test` gets the servers' folder, which has their `authority.pem`.
pub fn in_namespaces(test: impl FnOnce(&Path)) {
    if let Some(files) = std::env::var_os(FILES).map(PathBuf::from) {
        let is_ready = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with("ready-");
        eventually("the servers listened", || {
            fs::read_dir(&files).unwrap().flatten().filter(is_ready).count() == 2
        });
        return test(&files);
    }
    let files = tempfile::tempdir().unwrap();
    Outcome::of(Command::new("sh").args(["-ec", PUBLISH]).current_dir(files.path()), &[]).ok();
    let Certificate { authority, certificate, key, .. } = &Certificate::new("DNS:files.test,DNS:other.test");
    for file in [authority, certificate, key].map(Path::new) {
        fs::copy(file, files.path().join(file.file_name().unwrap())).unwrap();
    }
    let mut unshare = Command::new("unshare");
    if !rustix::process::getuid().is_root() {
        unshare.args(["--map-current-user", "--keep-caps"]);
    }
    unshare.args(["--net", "--mount", "--pid", "--kill-child", "--mount-proc", "sh"]);
    unshare.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/linux/outside.sh")).arg(files.path());
    unshare.arg(std::env::current_exe().unwrap()).args(["--include-ignored", "--exact"]);
    unshare.arg(std::thread::current().name().unwrap());
    let Outcome { stdout, stderr, .. } = Outcome::of(unshare.env(FILES, files.path()), &[]);
    assert!(stdout.contains("ok. 1 passed"), "{stdout}{stderr}");
}

/// A Python whose E2B SDK knows no address but that daemon's.
pub fn sdk_python(client: &Client) -> Command {
    let mut python = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/target/venv/bin/python"));
    let addresses =
        ["API", "SANDBOX", "VOLUME_API"].map(|name| (format!("E2B_{name}_URL"), &client.status().url));
    python
        .env_clear()
        .envs(addresses)
        .env("E2B_API_KEY", client.key())
        .env("E2B_DOMAIN", &client.status().domain);
    python
}
