//! Learns from a guest's page tables what a start from its image needs.

use std::sync::Arc;

use super::pagemap::Found;
use super::{Memory, State};
use crate::error::Result;
use crate::hints::Hints;

/// A start whose use of pages has yet to be looked at.
pub(super) struct Watch {
    pub hints: Arc<Hints>,
    /// The round of the forecast that it was prepared by.
    pub round: u64,
}

impl Watch {
    pub fn learn(self, state: &State, found: &Found) {
        let mut forecast = self.hints.start.lock();
        if forecast.round != self.round {
            return;
        }
        let written = found.private.without(&found.marked).without(&state.unmarked);
        let mut touched = found.shared.without(&state.supplied);
        touched.extend(&written);
        touched.extend(&state.faulted);
        // Copying these in has hidden whether they were needed again.
        let copied = found.private.within(&state.supplied);
        touched.extend(&forecast.touched.possible().without(&forecast.touched.likely).within(&copied));
        forecast.touched.observe(&touched);
        forecast.written.observe(&written);
        forecast.round += 1;
    }
}

impl Memory {
    /// Notes what the guest has used since it started, for those that start after it. Call it once the guest
    /// has given its first answer. Otherwise the first seal does it.
    pub fn learn(&self) -> Result<()> {
        let tracking = self.tracking.lock();
        let Some(watch) = self.take_watch() else { return Ok(()) };
        let found = self.scan(true)?;
        let state = self.state.lock();
        watch.learn(&state, &found);
        let image = state.image.clone();
        drop((state, tracking));
        // Later starts can then do without the pager there.
        let likely = image.hints.start.lock().touched.likely.clone();
        self.fetch_windows(&image, &likely)
    }

    /// Gives nothing if a guest that started at the same time has been looked at.
    pub(super) fn take_watch(&self) -> Option<Watch> {
        let watch = self.state.lock().watch.take();
        watch.filter(|watch| watch.hints.start.lock().round == watch.round)
    }
}
