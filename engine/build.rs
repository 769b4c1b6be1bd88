//! Builds the guest's agent as a static program, for the engine to embed.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// With an explicit target, the flags reach the agent and not its build scripts or macros.
const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    let workspace = PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("..");
    println!("cargo::rerun-if-changed={}", workspace.join("agent").display());

    // The outer cargo holds the lock on its own folders, so this one gets others. They lie beside this script's own,
    // so that a build and a lint, which each run it, compile the agent once.
    let output = PathBuf::from(variable("OUT_DIR"));
    let folder = output.join("../../forkling-agent-static");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--package", "forkling-agent", "--profile", "agent", "--target", TARGET])
        .current_dir(&workspace)
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        // Under `cargo clippy` this names the linter, which would lint the agent a second time.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo runs");
    assert!(status.success(), "the agent did not build; a static C library (libc6-dev) is needed");
    fs::copy(folder.join(TARGET).join("agent/forkling-agent"), output.join("forkling-agent"))
        .expect("it was built");
}
