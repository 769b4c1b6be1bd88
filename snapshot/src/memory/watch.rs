//! Learns from a guest's page tables what a start from its image needs.

use std::time::Duration;

use super::{Memory, Query, ScanResult, State, Watch};
use crate::Result;

const LOCK_TIMEOUT: Duration = Duration::from_millis(20);
const FEW_WINDOWS: usize = 16;

impl Watch {
    pub fn learn(self, state: &State, found: &ScanResult) {
        let mut forecast = self.hints.start.lock();
        if forecast.round != self.round {
            return;
        }
        let written = found.private.without(&found.marked).without(&state.unmarked);
        let mut touched = found.shared.without(&state.supplied);
        touched.extend(&written);
        touched.extend(&state.faulted);
        // Once dropped, these could never be seen to be needed.
        touched.extend(&forecast.touched.likely.within(&self.copied));
        forecast.touched.observe(&touched);
        forecast.written.observe(&written);
        forecast.round += 1;
    }
}

impl Memory {
    /// Notes what the guest has used since it started, for those that start after it. Call it once the guest
    /// has given its first answer. Otherwise the first seal does it.
    pub fn learn(&self) -> Result<()> {
        // The pager may be waiting for a bucket, and nothing is to wait for this.
        let Some(_tracking) = self.tracking.try_lock_for(LOCK_TIMEOUT) else { return Ok(()) };
        let Some(mut state) = self.state.try_lock_for(LOCK_TIMEOUT) else { return Ok(()) };
        if let Some(watch) = state.take_watch() {
            watch.learn(&state, &self.scan(Query::All)?);
        }
        Ok(())
    }

    /// Brings into RAM the windows that starts keep using, so that later ones need no pager there. For a guest that
    /// went on after a seal, those are also the few that it has had to wait for since: its heap grows into them.
    pub fn fetch_likely(&self) -> Result<()> {
        let Some(state) = self.state.try_lock_for(LOCK_TIMEOUT) else { return Ok(()) };
        let image = state.image.clone();
        let mut likely = image.hints.start.lock().touched.likely.clone();
        if state.was_sealed && state.faulted.windows().count() <= FEW_WINDOWS {
            likely.extend(&state.faulted);
        }
        drop(state);
        self.fetch_windows(&image, &likely)
    }
}

impl State {
    /// Gives nothing if a guest that started at the same time has been looked at.
    pub(super) fn take_watch(&mut self) -> Option<Watch> {
        self.watch.take().filter(|watch| watch.hints.start.lock().round == watch.round)
    }
}
