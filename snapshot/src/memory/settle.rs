//! After a seal, a guest's private pages are duplicates of pages in layers. This gives them up.
//!
//! Doing so costs the guest a fault for each page that it touches again, so a few duplicates are left alone.

use std::collections::{BTreeSet, HashSet};

use super::{Mapped, Memory, Plan, Planner, State, resident};
use crate::{Error, Mask, Result, WINDOW_PAGES, Window};

/// 16 MiB.
const WORTH_SETTLING: usize = if cfg!(test) { 300 } else { 4096 };

/// The windows that map a layer which the image no longer has. Each would keep all of it, in RAM and on disk.
fn stale_windows(state: &State) -> BTreeSet<Window> {
    let live: HashSet<_> = state.image.owners().map(|(layer, _)| layer.id()).collect();
    let is_stale = |mapped: &Mapped| {
        let mut layers = mapped.backing.iter().chain(mapped.patches.iter().map(|(layer, _)| layer));
        layers.any(|layer| !live.contains(&layer.id()))
    };
    let windows = (0..).map(Window).zip(&state.mapped);
    windows.filter(|(_, mapped)| is_stale(mapped)).map(|(window, _)| window).collect()
}

impl Memory {
    /// Trades private pages for the layers that now hold them, if they are many. Call it after a seal and before
    /// the guest runs again. `apply` has the worker carry out a plan. If this fails the worker must not run again.
    pub fn settle<E: From<Error>>(&self, apply: impl FnOnce(&Plan) -> Result<(), E>) -> Result<(), E> {
        let _tracking = self.tracking.lock();
        // The lock keeps the pager from acting on a mapping that the worker has not made yet.
        let state = &mut *self.state.lock();
        let duplicates = std::mem::take(&mut state.duplicates);
        let mut windows =
            if std::mem::take(&mut state.has_adopted) { stale_windows(state) } else { BTreeSet::new() };
        let are_many = duplicates.count() > WORTH_SETTLING;
        if !are_many && windows.is_empty() {
            return Ok(());
        }
        let hints = state.image.hints.clone();
        let mut expected = hints.start.lock().touched.likely.clone();
        expected.extend(&hints.rewritten.likely);
        let mut planner = Planner::new(&expected, true);

        // Where the guest is expected, all but the backing layer's pages would be copied straight back.
        let freed = |(window, pages): (Window, Mask)| {
            let Some(leaf) = state.image.map.leaf(window) else { return Some((window, pages.count())) };
            // The guest would have to read its own pages back from the store.
            if resident(&state.image, window, pages) != pages {
                return None;
            }
            let backing = planner.backing(leaf, None);
            let shared = leaf.pages_of(backing);
            if !planner.would_copy(window, (!(shared | leaf.pages_of(None))).count()) {
                return Some((window, pages.count()));
            }
            let count = (pages & shared & !hints.rewritten.likely.mask(window)).count();
            (count >= WINDOW_PAGES / 4).then_some((window, count))
        };
        let freed: Vec<_> = duplicates.windows().filter_map(freed).collect();
        if are_many && freed.iter().map(|(_, count)| count).sum::<usize>() > WORTH_SETTLING / 2 {
            windows.extend(freed.into_iter().map(|(window, _)| window));
        }
        if windows.is_empty() {
            return Ok(());
        }
        let _phase = tracing::debug_span!("settle");
        windows.into_iter().try_for_each(|window| self.remap(&mut planner, state, window))?;
        apply(&planner.plan)?;
        Ok(self.copy_in(state, &planner.copies, true)?)
    }
}
