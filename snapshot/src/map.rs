//! The extent map: which layer holds each page. A page that no layer holds is zeros.
//!
//! The map is flat, so a look-up never walks ancestors. Copies share every window that neither has
//! changed, so deriving a map costs what was written and not what was inherited.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use smart_default::SmartDefault;

use crate::{Mask, WINDOW_PAGES, Window};

#[derive(Clone, Debug, SmartDefault)]
pub(crate) struct ExtentMap<L> {
    leaves: BTreeMap<Window, Arc<Leaf<L>>>,
}

/// The owners of one window's pages. At least one page has an owner.
#[derive(Clone, Debug)]
pub(crate) struct Leaf<L> {
    /// Each owner with its number of pages. A place whose owner lost its last page is reused.
    owners: Vec<Option<(L, usize)>>,
    /// Per page: 0 for zeros, else one more than a place in `owners`.
    tags: [u16; WINDOW_PAGES],
}

impl<L: Clone + PartialEq> ExtentMap<L> {
    pub fn leaf(&self, window: Window) -> Option<&Leaf<L>> {
        self.leaves.get(&window).map(Arc::as_ref)
    }

    pub fn leaves(&self) -> impl Iterator<Item = (Window, &Leaf<L>)> {
        self.leaves.iter().map(|(window, leaf)| (*window, leaf.as_ref()))
    }

    /// Gives `pages` to `owner`, or makes them zeros.
    pub fn assign(&mut self, window: Window, pages: Mask, owner: Option<&L>) {
        if pages.is_empty() || owner.is_none() && !self.leaves.contains_key(&window) {
            return;
        }
        let leaf = Arc::make_mut(self.leaves.entry(window).or_insert_with(|| Arc::new(Leaf::zeros())));
        leaf.assign(pages, owner);
        if leaf.owners().next().is_none() {
            self.leaves.remove(&window);
        }
    }

    /// Sorts `pages` by their owners.
    pub fn by_owner(&self, window: Window, pages: Mask) -> Vec<(Option<&L>, Mask)> {
        let Some(leaf) = self.leaf(window) else { return vec![(None, pages)] };
        let mut groups = Vec::new();
        let mut group_of_tag = vec![usize::MAX; leaf.owners.len() + 1];
        for slot in pages.slots() {
            let group = &mut group_of_tag[usize::from(leaf.tags[slot])];
            if *group == usize::MAX {
                *group = groups.len();
                groups.push((leaf.owner(slot), Mask::EMPTY));
            }
            groups[*group].1.set(slot);
        }
        groups
    }

    /// Each window's pages that have another owner in `other`. It is quick if one map derives from the other.
    pub fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (Window, Mask)> + 'a {
        let ours = self.leaves.iter().map(|(window, leaf)| match other.leaves.get(window) {
            Some(theirs) if Arc::ptr_eq(leaf, theirs) => (*window, Mask::EMPTY),
            Some(theirs) => (*window, !leaf.agreement(theirs)),
            None => (*window, !leaf.pages_of(None)),
        });
        let theirs = other.leaves().filter(|(window, _)| !self.leaves.contains_key(window));
        let theirs = theirs.map(|(window, leaf)| (window, !leaf.pages_of(None)));
        ours.chain(theirs).filter(|(_, pages)| !pages.is_empty())
    }

    /// The window's extents, in order.
    pub fn extents(&self, window: Window) -> impl Iterator<Item = (Range<usize>, Option<&L>)> {
        let leaf = self.leaf(window);
        // Most of a disk's windows have one owner for all their pages, and each pause asks about them all.
        let mixed = leaf.filter(|leaf| leaf.owners().all(|(_, count)| count < WINDOW_PAGES));
        let ends = mixed.map_or(Mask::of(WINDOW_PAGES - 1..WINDOW_PAGES), Leaf::ends_of_extents);
        let mut start = 0;
        ends.slots().map(move |last| {
            let slots = start..last + 1;
            start = slots.end;
            (slots, leaf.and_then(|leaf| leaf.owner(last)))
        })
    }
}

impl<L: Clone + PartialEq> Leaf<L> {
    fn zeros() -> Self {
        Self { owners: Vec::new(), tags: [0; WINDOW_PAGES] }
    }

    pub fn owner(&self, slot: usize) -> Option<&L> {
        let place = usize::from(self.tags[slot]).checked_sub(1)?;
        self.owners[place].as_ref().map(|(owner, _)| owner)
    }

    /// Each owner with its number of pages.
    pub fn owners(&self) -> impl Iterator<Item = (&L, usize)> {
        self.owners.iter().flatten().map(|(owner, count)| (owner, *count))
    }

    /// The pages that `owner` holds, or the zero pages.
    pub fn pages_of(&self, owner: Option<&L>) -> Mask {
        let tag = owner.map_or(Some(0), |owner| self.place_of(owner).map(Self::tag));
        tag.map_or(Mask::EMPTY, |tag| Mask::from_fn(|slot| self.tags[slot] == tag))
    }

    /// The pages that have the same owner in `other`, or are zeros in both.
    pub fn agreement(&self, other: &Self) -> Mask {
        let their_tag = |(place, held): (usize, &Option<(L, usize)>)| {
            let (owner, _) = held.as_ref()?;
            let is_in_place = matches!(other.owners.get(place), Some(Some((same, _))) if same == owner);
            if is_in_place { Some(place) } else { other.place_of(owner) }.map(Self::tag)
        };
        let theirs = self.owners.iter().enumerate().map(|entry| their_tag(entry).unwrap_or(u16::MAX));
        let translated: Vec<u16> = std::iter::once(0).chain(theirs).collect();
        Mask::from_fn(|slot| translated[usize::from(self.tags[slot])] == other.tags[slot])
    }

    fn ends_of_extents(&self) -> Mask {
        let mut next = [u16::MAX; WINDOW_PAGES];
        next[..WINDOW_PAGES - 1].copy_from_slice(&self.tags[1..]);
        Mask::from_fn(|slot| self.tags[slot] != next[slot])
    }

    fn place_of(&self, owner: &L) -> Option<usize> {
        self.owners.iter().position(|held| held.as_ref().is_some_and(|(held, _)| held == owner))
    }

    fn tag(place: usize) -> u16 {
        u16::try_from(place + 1).expect("a window has no more owners than pages")
    }

    fn assign(&mut self, pages: Mask, owner: Option<&L>) {
        for slot in pages.slots() {
            if let Some(place) = usize::from(self.tags[slot]).checked_sub(1) {
                self.owners[place].take_if(|(_, count)| {
                    *count -= 1;
                    *count == 0
                });
            }
        }
        let tag = owner.map_or(0, |owner| {
            let place = self.place_of(owner).or_else(|| self.owners.iter().position(Option::is_none));
            let place = place.unwrap_or_else(|| {
                self.owners.push(None);
                self.owners.len() - 1
            });
            self.owners[place].get_or_insert_with(|| (owner.clone(), 0)).1 += pages.count();
            Self::tag(place)
        });
        pages.runs().for_each(|run| self.tags[run].fill(tag));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::page::{Page, PageSet, by_window};

    const WINDOWS: u32 = 4;
    const PAGES: usize = WINDOWS as usize * WINDOW_PAGES;

    fn assert_same(map: &ExtentMap<u8>, model: &[Option<u8>]) {
        for (window, model) in (0..WINDOWS).map(Window).zip(model.chunks(WINDOW_PAGES)) {
            let extents: Vec<_> = map.extents(window).collect();
            let pages: Vec<_> =
                extents.iter().flat_map(|(slots, owner)| slots.clone().map(|_| owner.copied())).collect();
            assert_eq!(pages, model);
            assert!(extents.windows(2).all(|pair| pair[0].1 != pair[1].1), "extents are as long as can be");

            let odd = Mask::from_fn(|slot| slot % 2 == 1);
            for (owner, pages) in map.by_owner(window, odd) {
                assert_eq!(pages, odd & Mask::from_fn(|slot| model[slot] == owner.copied()));
            }

            let Some(leaf) = map.leaf(window) else { continue };
            assert_eq!(leaf.pages_of(None), Mask::from_fn(|slot| model[slot].is_none()));
            assert_ne!(leaf.pages_of(None), Mask::FULL, "a window of zeros takes no room");
            for (owner, count) in leaf.owners() {
                let held = Mask::from_fn(|slot| model[slot] == Some(*owner));
                assert!(count > 0, "a layer with no page left is let go");
                assert_eq!((leaf.pages_of(Some(owner)), count), (held, held.count()));
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// Each step changes a copy of some earlier map, as a fork does, and no earlier map may notice.
        #[test]
        fn a_tree_of_maps_behaves_like_plain_arrays(steps in prop::collection::vec(
            (any::<prop::sample::Index>(), 0..WINDOWS * 512, prop_oneof![1..8usize, 1..PAGES],
             1..4usize, prop::option::weighted(0.7, 0..12u8)),
            1..40,
        )) {
            let mut tree = vec![(ExtentMap::default(), vec![None; PAGES])];
            for (parent, first, count, stride, owner) in steps {
                let (mut map, mut model) = parent.get(&tree).clone();
                for (window, slots) in by_window(Page(first), count.min(PAGES - first as usize)) {
                    let pages = Mask::of(slots.clone()) & Mask::from_fn(|slot| slot % stride == 0);
                    map.assign(window, pages, owner.as_ref());
                    for slot in slots.filter(|slot| slot % stride == 0) {
                        model[window.page(slot).0 as usize] = owner;
                    }
                }
                tree.push((map, model));
            }
            for (map, model) in &tree {
                assert_same(map, model);
            }
            for pair in tree.windows(2) {
                let [(one, one_model), (other, other_model)] = pair else { unreachable!() };
                let found = PageSet::from_iter(one.differences(other));
                let differs = |page: &u32| one_model[*page as usize] != other_model[*page as usize];
                assert!(found.pages().eq((0..WINDOWS * 512).filter(differs).map(Page)));
            }
        }
    }
}
