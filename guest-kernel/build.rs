//! Compiles the probe guest. It needs its own link flags and no `std`, which Cargo cannot give one
//! package of a workspace, so this calls rustc itself.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=probe");
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("Cargo sets {name}"));
    // Under `cargo clippy` the wrapper is clippy's driver, which then lints the probe too.
    let mut rustc = match env::var_os("RUSTC_WORKSPACE_WRAPPER").filter(|wrapper| !wrapper.is_empty()) {
        Some(wrapper) => {
            let mut command = Command::new(wrapper);
            command.arg(variable("RUSTC"));
            command
        }
        None => Command::new(variable("RUSTC")),
    };
    rustc
        .args(["probe/main.rs", "--crate-name=probe", "--edition=2024", "--target=x86_64-unknown-linux-gnu"])
        .args(["-Copt-level=2", "-Clto", "-Cpanic=abort", "-Crelocation-model=static", "-Cstrip=symbols"])
        // Scalar code needs few vector registers, and so leaves alone the last, which holds a value.
        .args(["-Cno-vectorize-loops", "-Cno-vectorize-slp"])
        .arg("-Clink-args=-nostdlib -static -Wl,--build-id=none -Wl,-z,norelro -Tprobe/link.ld")
        .arg("-o")
        .arg(PathBuf::from(variable("OUT_DIR")).join("probe.elf"));
    let status = rustc.status().expect("rustc can be started");
    assert!(status.success(), "compiling the probe guest failed: {status}");
}
