//! Stopping a guest, sealing it, and what becomes of it afterwards.

use forkling_snapshot::{Destination, Image};
use tracing::{Span, debug_span};

use crate::link::{Reply, Request};
use crate::worker::{Shared, Worker};
use crate::{End, Error, MachineState, Result};

/// A guest that stands still. Dropping this lets it run on, unless its worker was killed or parked meanwhile.
pub struct Stopped<'a> {
    worker: &'a Worker,
    state: MachineState,
    is_sealed: bool,
    _stopped_span: Span,
}

impl Worker {
    /// Stops the guest. It runs again when the result is dropped.
    pub fn stop(&self) -> Result<Stopped<'_>> {
        self.check_not_waiting()?;
        let Shared { process, memory, .. } = &*self.shared;
        let _stopped_span = debug_span!("stopped");
        let _phase = debug_span!("stop");
        let Reply::Stopped { sections, released } = self.shared.ask(&Request::Stop)? else {
            return Err(process.unexpected_reply());
        };
        memory.released(&released);
        let state = MachineState { spec: self.spec().clone(), sections };
        Ok(Stopped { worker: self, state, is_sealed: false, _stopped_span })
    }

    /// Like [`Self::stop`], for a guest that is to run on. If it has written much, that is copied before the
    /// stop.
    pub fn stop_briefly(&self, destination: Destination) -> Result<Stopped<'_>> {
        self.check_not_waiting()?;
        let Shared { process, memory, .. } = &*self.shared;
        if memory.is_worth_precopying() {
            let Reply::Released(released) = self.shared.ask(&Request::Released)? else {
                return Err(process.unexpected_reply());
            };
            memory.released(&released);
            memory.precopy(destination)?;
        }
        self.stop()
    }
}

impl Stopped<'_> {
    /// Captures the machine's state, its memory and its disk. On failure the guest has lost nothing.
    pub fn seal(&mut self, destination: Destination) -> Result<(MachineState, Image, Image)> {
        let Shared { process, memory, disk, .. } = &*self.worker.shared;
        let _phase = debug_span!("seal");
        let sealed = memory.seal(destination);
        // A worker that has died knows better why.
        ensure!(!memory.is_gone(), Error::Ended(process.wait()));
        let image = sealed?;
        self.is_sealed = true;
        Ok((self.state.clone(), image, disk.seal()))
    }

    /// Has a sealed guest go on from images with the same contents as the seal's, such as merged ones.
    pub fn adopt(&self, memory: &Image, disk: &Image) {
        assert!(self.is_sealed, "only a sealed guest has such images");
        self.worker.shared.memory.adopt(memory);
        self.worker.shared.disk.adopt(disk);
    }

    /// Captures the disk alone.
    pub fn seal_disk(&self) -> Image {
        self.worker.shared.disk.seal()
    }

    /// Ends this run of a sealed guest, but keeps its worker with all its page tables. The result can restore
    /// the sealed state, whose images `memory` and `disk` must equal in contents. On failure the worker is killed.
    pub fn park(self, memory: &Image, disk: &Image) -> Result<Worker> {
        assert!(self.is_sealed, "only a sealed guest is parked");
        let parked = self.worker.adopt(memory, disk).and_then(|()| self.worker.hand_over());
        if parked.is_err() {
            self.worker.kill();
        }
        parked
    }

    fn run_on(&self) -> Result<()> {
        let shared = &self.worker.shared;
        if self.is_sealed {
            shared.memory.settle(|plan| shared.map(plan))?;
        }
        shared.process.post(&Request::Start, &[])
    }
}

impl Drop for Stopped<'_> {
    fn drop(&mut self) {
        let process = &self.worker.shared.process;
        if process.end.get().is_none()
            && !self.worker.is_handed_over()
            && let Err(error) = self.run_on()
        {
            process.kill(End::Failed(error.to_string()));
        }
    }
}
