//! Workers made ahead of time, so that a start waits for no process, VM or vCPU.

use std::collections::VecDeque;

use forkling_vmm::{Launcher, MachineSpec, Worker};
use parking_lot::Mutex;

use crate::{Result, Shape};

/// Spares are kept for this many of the most recently used kinds of machine.
const KINDS: usize = 4;

/// Ends the workers all at once, and waits until they are gone.
pub(crate) fn end_all<'a>(workers: impl Iterator<Item = &'a Worker> + Clone) {
    workers.clone().for_each(Worker::kill);
    workers.for_each(|worker| drop(worker.wait()));
}

pub(crate) struct Pool {
    pub launcher: Launcher,
    spares_per_kind: usize,
    /// The most recently used is first.
    kinds: Mutex<VecDeque<(MachineSpec, Vec<Worker>)>>,
}

impl Pool {
    pub fn new(launcher: Launcher, spares_per_kind: usize) -> Self {
        Self { launcher, spares_per_kind, kinds: Mutex::default() }
    }

    pub fn spec(&self, shape: Shape) -> Result<MachineSpec> {
        Ok(self.launcher.spec(shape.cpus.try_into().unwrap_or(u8::MAX), shape.memory_bytes)?)
    }

    pub fn take(&self, spec: &MachineSpec) -> Result<Worker> {
        let _phase = tracing::debug_span!("take worker");
        let spare = || self.kinds.lock().iter_mut().find(|(kind, _)| kind == spec)?.1.pop();
        let alive = std::iter::from_fn(spare).find(|worker| !worker.has_exited());
        alive.map_or_else(|| Ok(self.launcher.launch(spec)?), Ok)
    }

    /// Notes that more machines of this kind are likely to be wanted.
    pub fn expect(&self, spec: &MachineSpec) {
        let mut kinds = self.kinds.lock();
        let known = kinds.iter().position(|(kind, _)| kind == spec).and_then(|place| kinds.remove(place));
        kinds.push_front(known.unwrap_or_else(|| (spec.clone(), Vec::new())));
        kinds.truncate(KINDS);
    }

    /// Whether the kind of machine that was used last has no spare left.
    pub fn is_exhausted(&self) -> bool {
        self.kinds.lock().front().is_some_and(|(_, spares)| spares.is_empty())
    }

    pub fn refill(&self) -> Result<()> {
        loop {
            let kinds = self.kinds.lock();
            let short = kinds.iter().find(|(_, spares)| spares.len() < self.spares_per_kind);
            let Some(spec) = short.map(|(spec, _)| spec.clone()) else { return Ok(()) };
            drop(kinds);
            let worker = self.launcher.launch(&spec)?;
            if let Some((_, spares)) = self.kinds.lock().iter_mut().find(|(kind, _)| *kind == spec) {
                spares.push(worker);
            }
        }
    }

    /// Ends every spare, and waits until they are gone.
    pub fn clear(&self) {
        let spares: Vec<_> = self.kinds.lock().drain(..).flat_map(|(_, spares)| spares).collect();
        end_all(spares.iter());
    }
}
