//! Linux guests, through the command line. Where KVM cannot run Linux, these use the emulated host.

mod bucket;
mod cells;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod dockerfiles;
mod durability;
mod fleet;
mod growth;
mod hostile;
mod identity;
#[path = "../../sources/tests/support/mod.rs"]
mod images;
mod manual;
mod network;
mod releases;
mod remote;
mod search;
mod secrets;
mod shared;
mod ssh;
mod story;
mod templates;
mod tools;
mod traps;
mod volumes;
mod warm;
mod world;
