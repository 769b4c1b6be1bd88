//! Puts pages of the current image into a worker.

use std::ops::Range;

use super::{Memory, Paging, State};
use crate::{Mask, PAGE_SIZE, PageSet, Piece, Result, Window, bytes_of};

/// The kernel stops at a page that is there already. `fill` then returns false, and the rest go one by one.
fn fill_run(mut run: Range<usize>, fill: impl Fn(Range<usize>) -> Result<bool>) -> Result<()> {
    if fill(run.clone())? { Ok(()) } else { run.try_for_each(|page| fill(page..page + 1).map(drop)) }
}

impl Memory {
    /// Gives the worker private copies of `pages`, while its guest does not run. Those that it is not expected
    /// to write should be `marked`, which spares the next seal from comparing them.
    pub(super) fn copy_in(&self, state: &mut State, pages: &PageSet, marked: bool) -> Result<()> {
        for (window, pages) in pages.windows() {
            let mapped = &mut state.mapped[window.0 as usize];
            let uffd = self.uffd.as_ref().filter(|_| mapped.paging != Paging::Unregistered);
            let mut present = if uffd.is_some() { pages & state.supplied.mask(window) } else { pages };
            if let Some(uffd) = uffd {
                // Unlike a write, this need not first bring in the page that it replaces.
                let copy =
                    |(slot, bytes): Piece<'_>| uffd.copy(self.worker.address_of(window, slot), bytes, marked);
                let absent = pages & !present;
                state.image.with_pages(window, absent, |pieces| {
                    for &(first, bytes) in pieces {
                        if copy((first, bytes))? {
                            continue;
                        }
                        for (slot, page) in (first..).zip(bytes.chunks(PAGE_SIZE)) {
                            if !copy((slot, page))? {
                                present.set(slot);
                            }
                        }
                    }
                    Ok(())
                })?;
            }
            state.image.with_pages(window, present, |pieces| self.worker.write(window, pieces))?;
            mapped.pending = mapped.pending & !pages;
            state.unmarked.add(window, if marked && self.tracks_writes() { present } else { pages });
            state.private.add(window, pages);
            state.supplied.add(window, pages);
        }
        Ok(())
    }

    /// Supplies absent pages that only the pager can, and that are in RAM. The backing layer's are mapped
    /// from its memfd, so every sibling shares them. Those of other layers are copied.
    pub(super) fn supply(&self, state: &mut State, window: Window, pages: Mask) -> Result<()> {
        let Some(uffd) = self.uffd.as_ref().filter(|_| !pages.is_empty()) else { return Ok(()) };
        let mapped = &mut state.mapped[window.0 as usize];
        let leaf = state.image.map.leaf(window);
        let zeros = pages & leaf.map_or(Mask::FULL, |leaf| leaf.pages_of(None));
        let shared = match (leaf, &mapped.backing) {
            (Some(leaf), Some(layer)) => pages & leaf.pages_of(Some(layer)),
            _ => Mask::EMPTY,
        };
        let at = |slot| self.worker.address_of(window, slot);
        for run in shared.runs() {
            fill_run(run, |run| uffd.share(at(run.start), run.len() * PAGE_SIZE))?;
        }
        for run in zeros.runs() {
            fill_run(run, |run| uffd.zero(at(run.start), run.len() * PAGE_SIZE))?;
        }
        let copied = pages & !shared & !zeros;
        state.image.with_pages(window, copied, |pieces| {
            pieces.iter().try_for_each(|&(first, bytes)| {
                let copy = |run: Range<usize>| uffd.copy(at(first + run.start), &bytes[bytes_of(&run)], true);
                fill_run(0..bytes.len() / PAGE_SIZE, copy)
            })
        })?;
        mapped.pending = mapped.pending & !pages;
        if !uffd.tracks_writes {
            state.unmarked.add(window, copied);
        }
        state.private.add(window, copied);
        state.supplied.add(window, pages);
        Ok(())
    }
}
