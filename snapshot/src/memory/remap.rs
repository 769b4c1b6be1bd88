//! Chooses the new mapping of one window, with a pager or without.

use super::{Mapped, Memory, Paging, Planner, State, resident};
use crate::map::Leaf;
use crate::{Image, Layer, Mask, Result, WINDOW_PAGES, Window};

/// A window's mapping, and the pages to copy over it.
type Layout = (Mapped, Mask);

impl Memory {
    /// Plans a new mapping of `window` for the current image.
    pub(super) fn remap(&self, planner: &mut Planner<'_>, state: &mut State, window: Window) -> Result<()> {
        let (mapped, copies) = match state.image.map.leaf(window) {
            Some(leaf) => {
                let left = window.0.checked_sub(1).map(|left| &state.mapped[left as usize]);
                let backing = planner.backing(leaf, left.and_then(|left| left.backing.as_ref()));
                // From here on its pages stay in RAM. Those in the heap can be released at any moment.
                if let Some(layer) = backing {
                    layer.ram()?;
                }
                if self.is_lazy() {
                    self.lay_out_lazily(planner, &state.image, window, leaf, backing)?
                } else {
                    self.lay_out_eagerly(window, leaf, backing)?
                }
            }
            None => (Mapped::default(), Mask::EMPTY),
        };
        planner.map(window, &mapped);
        planner.copies.add(window, copies);
        planner.budget = planner.budget.saturating_sub(copies.count());
        state.forget(window);
        state.mapped[window.0 as usize] = mapped;
        Ok(())
    }

    fn lay_out_lazily(
        &self,
        planner: &Planner<'_>,
        image: &Image,
        window: Window,
        leaf: &Leaf<Layer>,
        backing: Option<&Layer>,
    ) -> Result<Layout> {
        let mapped =
            |paging, pending| Mapped { backing: backing.cloned(), paging, pending, patches: Vec::new() };
        let mut own = Mask::EMPTY;
        let mut held = Mask::EMPTY;
        if let Some(layer) = backing {
            let filled = layer.filled(window);
            // The kernel would show a page that is still being filled.
            if filled.is_empty() || !(layer.pages()?.mask(window) & !filled).is_empty() {
                return Ok((mapped(Paging::All, Mask::FULL), Mask::EMPTY));
            }
            own = leaf.pages_of(backing);
            held = layer.pages()?.mask(window);
        }
        let outdated = held & !own;
        let wrong = outdated | !(own | leaf.pages_of(None));
        if planner.would_copy(window, wrong.count()) && resident(image, window, wrong) == wrong {
            let mut mapped = match backing {
                Some(_) => mapped(Paging::Holes, !held),
                None if self.tracks_writes() => mapped(Paging::Kernel, Mask::EMPTY),
                None => Mapped::default(),
            };
            mapped.patches = planner.patches(image, window, wrong);
            let patched = mapped.patched();
            mapped.pending = mapped.pending & !patched;
            return Ok((mapped, wrong & !patched));
        }
        let mapped = if backing.is_none() || wrong.is_empty() {
            mapped(Paging::Holes, !held)
        } else {
            mapped(Paging::All, Mask::FULL)
        };
        Ok((mapped, Mask::EMPTY))
    }

    /// Lays out a window without a pager. Nothing guards the backing layer's holes then, so it may have few.
    fn lay_out_eagerly(&self, window: Window, leaf: &Leaf<Layer>, backing: Option<&Layer>) -> Result<Layout> {
        let mut wrong = !leaf.pages_of(None);
        let mut mapped = Mapped::default();
        if let Some(layer) = backing
            && let held = layer.pages()?.mask(window)
            && held.count() >= WINDOW_PAGES / 2
        {
            self.count_fetched(layer.fetch_all()?);
            layer.ram()?.fill_holes(window, held)?;
            wrong = (wrong | held) & !leaf.pages_of(backing);
            mapped.backing = Some(layer.clone());
        }
        for (layer, _) in leaf.owners() {
            self.count_fetched(layer.fetch(window, leaf.pages_of(Some(layer)))?);
        }
        Ok((mapped, wrong))
    }
}
