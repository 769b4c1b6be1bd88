//! The Python package is embedded by a macro, which cannot tell Cargo what it has read.

fn main() {
    println!("cargo::rerun-if-changed=../python/src/forkling");
}
