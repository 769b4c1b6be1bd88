//! What the probe rows ask of whatever they measure, so that both sides get the same work.

use std::io::{Read, Write};

use anyhow::Result;
use forkling_engine::CreateOptions;
use forkling_guest_kernel::probe::Model;

use crate::clock::Sample;

/// The guest that a row uses.
#[derive(Clone)]
pub struct Blueprint {
    pub options: CreateOptions,
    pub label: String,
    /// Whether the row takes incremental snapshots. Firecracker tracks dirty pages only then, as it costs.
    pub incremental: bool,
}

/// One machine, with what its probe guest must answer.
#[derive(Clone)]
pub struct Vm {
    pub id: String,
    pub model: Model,
    pub filled_pages: u64,
}

pub trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

pub trait Subject: Sync {
    /// A running guest that has answered once.
    fn create(&self) -> Result<Vm>;
    fn remove(&self, vm: &Vm) -> Result<()>;

    fn serial(&self, vm: &Vm) -> Result<Box<dyn Stream>>;

    /// Makes the guest's state durable: all of it, or what has changed since it last was.
    fn save(&self, vm: &Vm, everything: bool) -> Result<()>;
    /// Leaves the guest saved and without a process. It may go back to where it was first parked.
    fn park(&self, vm: &mut Vm) -> Result<()>;
    /// Continues a guest that was saved or parked.
    fn resume(&self, vm: &Vm) -> Result<()>;
    /// Copies a running guest, which runs on. `at_once` is how many children may be starting at a time.
    fn fork(&self, vm: &Vm, count: usize, at_once: usize) -> Result<Vec<Vm>>;

    /// Keeps the state of a running guest, which runs on, and returns a name for it.
    fn checkpoint(&self, vm: &Vm) -> Result<String>;
    /// Takes a running guest to that state. Firecracker can only go to the last one that was kept.
    fn rollback(&self, vm: &Vm, checkpoint: &str) -> Result<()>;

    /// Finishes background work and starts a process ahead, which holds nothing of any guest.
    fn rest(&self) -> Result<()>;
    /// Drops all that is in RAM of parked guests, and then rests.
    fn forget(&self) -> Result<()>;
    fn stored_bytes(&self) -> Result<u64>;
}

/// Takes `count` samples of each of the `sides` in turn, after one of each that is thrown away.
pub fn alternate(
    sides: usize,
    count: usize,
    mut measure: impl FnMut(usize, u64) -> Result<Sample>,
) -> Result<Vec<Vec<Sample>>> {
    let mut samples = vec![Vec::new(); sides];
    for round in 0..=count as u64 {
        for (side, samples) in samples.iter_mut().enumerate() {
            let sample = measure(side, round)?;
            if round > 0 {
                samples.push(sample);
            }
        }
    }
    Ok(samples)
}
