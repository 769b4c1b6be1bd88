//! The catalog: what exists, which durable checkpoint each thing rests on, and so which files must stay.
//!
//! This is the only place with SQL.

mod bucket;
mod builds;
mod change;
mod database;
mod event_signal;
mod events;
mod lineage;
mod records;
mod rows;
mod team;

pub(crate) use change::Change;
pub(crate) use database::{Catalog, DIED, Survives};
pub(crate) use events::{KEPT_EVENTS, Stream};
pub(crate) use lineage::{CpuUse, Place};
pub(crate) use records::{
    Blueprint, BuildRecord, CheckpointRecord, Durable, HEARD, Holding, Key, Launch, SandboxRecord, as_micros,
};
pub(crate) use team::{Spent, USAGE_DAYS};
