//! Building templates. Each step runs in a guest that no listing shows, and leaves a checkpoint of the disk.

mod account;
mod base;
mod builder;
mod command;
mod dockerfile;
mod files;
mod instructions;
mod launch;
mod mounts;
mod run;
mod stage;
mod steps;

pub(super) use builder::Builder;
use builder::agent;
use launch::Product;
use stage::{Stage, defaults};
