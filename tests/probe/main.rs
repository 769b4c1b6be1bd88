//! The memory engine, the store and the life of a sandbox, proved with the probe guest.

mod access;
mod bench;
mod bucket;
mod checkpoints;
#[path = "../common/mod.rs"]
mod common;
mod compaction;
mod confinement;
mod crashes;
mod damage;
mod errors;
mod exports;
mod fixtures;
mod fleet;
mod hosts;
mod inside;
mod ledger;
mod lifecycle;
mod limits;
mod memory;
mod model;
mod openapi;
mod pressure;
mod python;
mod queues;
mod races;
mod recovery;
mod store;
mod team;
mod templates;
mod tree;
mod twin;
mod warm;
