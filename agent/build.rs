//! Compiles the OpenSSL provider that the agent carries. It is a shared library without `std`, which Cargo cannot
//! build beside a static program, so this calls rustc itself.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=openssl-provider");
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("Cargo sets {name}"));
    // Under `cargo clippy` the wrapper is clippy's driver, which then lints the provider too.
    let wrapper = env::var_os("RUSTC_WORKSPACE_WRAPPER").filter(|wrapper| !wrapper.is_empty());
    let words = Vec::from_iter(wrapper.into_iter().chain([variable("RUSTC")]));
    let status = Command::new(&words[0])
        .args(&words[1..])
        .args(["openssl-provider/lib.rs", "--crate-name=provider", "--crate-type=cdylib", "--edition=2024"])
        .arg("--target=x86_64-unknown-linux-gnu")
        .args(["-Copt-level=2", "-Clto", "-Cpanic=abort", "-Cstrip=symbols"])
        // Linked to no C library, it loads with any.
        .args(["-Clink-args=-nostdlib -Wl,--build-id=none", "-o"])
        .arg(PathBuf::from(variable("OUT_DIR")).join("provider.so"))
        .status()
        .expect("rustc can be started");
    assert!(status.success(), "compiling the OpenSSL provider failed: {status}");
}
