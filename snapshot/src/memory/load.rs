//! Gives an image to a worker that has not run, and makes ready the pages that its guest is expected to use.
//!
//! Taking a page's faults in bulk costs about half of what the guest would pay for them, and a standby takes
//! them while nobody waits. A standby can be given a later image, and is then sent only the pages that differ.

use std::ops::Range;
use std::sync::Arc;

use super::{Memory, Paging, Plan, Planner, State, Watch, resident};
use crate::hints::StartForecast;
use crate::{Error, Image, Mask, PageSet, Result, WINDOW_PAGES, Window};

/// Where the guest is not expected, mapping a window anew costs less than writing more pages than this.
const FEW: usize = 16;

/// From this many workers with one image on, the memory that patches save is worth their time.
const WORKERS_FOR_PATCHES: usize = 3;

/// When an image is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// For a guest that somebody is waiting for.
    Now,
    /// For a standby.
    Ahead,
}

impl Memory {
    /// Makes `image` the memory of a worker that has not run. `apply` has the worker carry out a plan.
    ///
    /// Returns runs of pages that are ready, and that KVM should map before the guest starts.
    pub fn load<E: From<Error>>(
        &self,
        image: &Image,
        timing: Timing,
        apply: impl FnOnce(&Plan) -> Result<(), E>,
    ) -> Result<Vec<Range<u32>>, E> {
        if self.is_lazy() {
            self.prefetch(image)?;
        }
        let StartForecast { touched, written, round } = image.hints.start.lock().clone();
        let mut writes = written.likely;
        if timing == Timing::Ahead {
            // These will have changed if it is claimed for a fork of the guest that was sealed.
            writes.extend(&image.hints.rewritten.likely);
        }
        let mut expected = touched.likely.clone();
        expected.extend(&writes);
        if timing == Timing::Ahead {
            self.fetch_windows(image, &touched.possible())?;
            self.fetch_windows(image, &writes)?;
        }

        let state = &mut *self.state.lock();
        if image.windows != state.image.windows {
            let count = image.pages().into();
            return Err(Error::OutOfRange { first: 0, count, pages: state.image.pages() }.into());
        }
        let is_first = state.watch.is_none();
        let mut planner = Planner::new(&expected, is_first);
        if is_first {
            state.first_image = image.hints.workers.clone();
            // The image holds one of these itself.
            if Arc::strong_count(&state.first_image) > WORKERS_FOR_PATCHES {
                planner.use_patches(&writes);
            }
        }
        let changed = self.plan(&mut planner, state, image)?;
        if !planner.plan.ops.is_empty() {
            apply(&planner.plan)?;
        }

        let _phase = tracing::debug_span!("prepare");
        let mut writes = writable(state, &writes);
        writes.extend(&changed);
        // KVM must map a page again once it has become private.
        state.prefaulted = state.prefaulted.without(&writes.without(&state.unmarked));
        self.copy_in(state, &planner.copies.without(&writes), true)?;
        self.copy_in(state, &writes, false)?;
        let mut ready = expected.clone();
        if timing == Timing::Ahead {
            ready.extend(&planner.copies);
        }
        let ready = self.make_ready(state, &ready.without(&state.prefaulted))?;
        let mut copied = state.watch.take().map(|watch| watch.copied).unwrap_or_default();
        copied.extend(&planner.copies);
        state.watch = Some(Watch { hints: image.hints.clone(), round, copied });
        Ok(ready.runs().collect())
    }

    /// Turns to `image`. Returns the pages that have changed in windows that keep their mappings.
    fn plan(&self, planner: &mut Planner<'_>, state: &mut State, image: &Image) -> Result<PageSet> {
        let before = std::mem::replace(&mut state.image, image.clone());
        let mut changed = PageSet::default();
        if state.watch.is_none() {
            image.map.leaves().try_for_each(|(window, _)| self.remap(planner, state, window))?;
            return Ok(changed);
        }
        for (window, pages) in PageSet::from_iter(before.map.differences(&image.map)).windows() {
            let mapped = &state.mapped[window.0 as usize];
            let is_guarded = mapped.paging == Paging::All || mapped.backing.is_none();
            let shown = if is_guarded { pages & !mapped.pending } else { pages };
            let has_better_backing = |leaf| {
                planner.backing(leaf, None).is_some_and(|layer| Some(layer) != mapped.backing.as_ref())
            };
            let is_worth_writing = image.map.leaf(window).is_some_and(|leaf| match mapped.paging {
                // Writing a shared page there could wait for the pager, which waits for this.
                Paging::All => (shown & !state.private.mask(window)).is_empty(),
                _ if pages.count() >= WINDOW_PAGES / 2 && has_better_backing(leaf) => false,
                _ => planner.expects(window) || shown.count() <= FEW,
            });
            if is_worth_writing && resident(image, window, pages) == pages {
                let is_ready = mapped.paging != Paging::All && planner.expects(window);
                changed.add(window, if is_ready { pages } else { shown });
            } else {
                self.remap(planner, state, window)?;
            }
        }
        Ok(changed)
    }

    /// Supplies those of `pages` that are in RAM and that KVM would have to ask the pager for. Returns all
    /// that KVM can then map.
    fn make_ready(&self, state: &mut State, pages: &PageSet) -> Result<PageSet> {
        let mut ready = PageSet::default();
        for (window, pages) in pages.windows() {
            let pages = resident(&state.image, window, pages);
            let pending = pages & state.mapped[window.0 as usize].pending;
            self.supply(state, window, pending)?;
            ready.add(window, pages);
        }
        state.prefaulted.extend(&ready);
        state.supplied.extend(&ready);
        Ok(ready)
    }

    /// Brings into RAM all that the windows of `pages` map, unless that takes a download.
    pub(super) fn fetch_windows(&self, image: &Image, pages: &PageSet) -> Result<()> {
        if self.store.folder().remote().is_some() {
            return Ok(());
        }
        for (window, _) in pages.windows() {
            for (layer, _) in image.map.leaf(window).iter().flat_map(|leaf| leaf.owners()) {
                self.count_fetched(layer.fetch(window, layer.pages()?.mask(window))?);
            }
        }
        Ok(())
    }
}

/// Those of `pages` that are not yet private and writable, and can be made so at little cost.
fn writable(state: &State, pages: &PageSet) -> PageSet {
    let possible = |(window, pages): (Window, Mask)| {
        let mapped = &state.mapped[window.0 as usize];
        let pages = if mapped.paging == Paging::All { pages & mapped.pending } else { pages };
        (window, resident(&state.image, window, pages & !state.unmarked.mask(window)))
    };
    pages.windows().map(possible).collect()
}
