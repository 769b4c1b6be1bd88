//! Bundles the web page from `ui/`, with the libraries that its lock file names.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const MANIFESTS: [&str; 2] = ["package.json", "package-lock.json"];

fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| {
        panic!(
            "cannot run {}: {error}; the web page needs Node.js 18 and npm, which `make deps` installs",
            command.get_program().display()
        )
    });
    assert!(status.success(), "{command:?} failed");
}

fn main() {
    let ui = Path::new(&env::var_os("CARGO_MANIFEST_DIR").expect("Cargo sets it")).join("../ui");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    for input in MANIFESTS.into_iter().chain(["build.mjs", "src"]) {
        println!("cargo::rerun-if-changed=../ui/{input}");
    }
    // The libraries go beside the output, since a build must not write among its sources.
    let lock = fs::read(ui.join(MANIFESTS[1])).expect("the page has a lock file");
    if fs::read(out.join("installed")).ok().as_ref() != Some(&lock) {
        for file in MANIFESTS {
            fs::copy(ui.join(file), out.join(file)).expect("the output folder takes files");
        }
        run(Command::new("npm")
            .args(["ci", "--omit=dev", "--ignore-scripts", "--no-audit"])
            .current_dir(&out));
        fs::write(out.join("installed"), lock).expect("the output folder takes files");
    }
    run(Command::new("node").arg(ui.join("build.mjs")).current_dir(&out));
}
