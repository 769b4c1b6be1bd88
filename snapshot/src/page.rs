//! Page numbers, the 2 MiB windows that group them, and sets of pages.

use std::collections::BTreeMap;
use std::ops::{BitAnd, BitOr, Not, Range};

use serde::{Deserialize, Serialize};

/// The size in bytes of a page of memory, and of a block of the disk.
pub const PAGE_SIZE: usize = 4096;
pub(crate) const WINDOW_PAGES: usize = 512;
/// The unit in which memory is mapped. Memory and disk sizes are multiples of it.
pub const WINDOW_SIZE: usize = WINDOW_PAGES * PAGE_SIZE;

/// The number of a page in a guest's memory (with the hole below 4 GiB closed up) or on its disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Page(pub u32);

/// The number of an aligned run of 512 pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Window(pub u32);

impl Page {
    pub(crate) fn window(self) -> Window {
        Window(self.0 / 512)
    }

    /// The page's position within its window.
    pub(crate) fn slot(self) -> usize {
        self.0 as usize % WINDOW_PAGES
    }

    pub(crate) fn offset(self) -> u64 {
        u64::from(self.0) * PAGE_SIZE as u64
    }
}

impl Window {
    /// One more than the highest window whose pages have numbers.
    pub(crate) const LIMIT: u32 = u32::MAX / 512;

    pub(crate) fn page(self, slot: usize) -> Page {
        Page(self.0 * 512 + u32::try_from(slot).expect("a slot is below 512"))
    }

    pub(crate) fn offset(self) -> u64 {
        self.page(0).offset()
    }
}

/// The numbers of the pages in a run of windows.
pub(crate) fn pages_in(windows: &Range<u32>) -> Range<u32> {
    Window(windows.start).page(0).0..Window(windows.end).page(0).0
}

/// The bytes that `slots` take up in a buffer holding one window.
pub(crate) fn bytes_of(slots: &Range<usize>) -> Range<usize> {
    slots.start * PAGE_SIZE..slots.end * PAGE_SIZE
}

pub(crate) static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];

pub(crate) fn is_zero(page: &[u8]) -> bool {
    page == ZEROS
}

/// The contents of adjacent pages, with the slot of the first.
pub(crate) type Piece<'a> = (usize, &'a [u8]);

/// Cuts a run of pages at window boundaries.
pub(crate) fn by_window(first: Page, count: usize) -> impl Iterator<Item = (Window, Range<usize>)> {
    let mut window = first.window();
    let mut start = first.slot();
    let mut left = count;
    std::iter::from_fn(move || {
        let taken = left.min(WINDOW_PAGES - start);
        let piece = (window, start..start + taken);
        window.0 += 1;
        start = 0;
        left -= taken;
        (taken > 0).then_some(piece)
    })
}

/// Some of one window's pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mask(pub [u64; 8]);

impl Mask {
    pub const EMPTY: Self = Self([0; 8]);
    pub const FULL: Self = Self([u64::MAX; 8]);

    pub fn of(slots: Range<usize>) -> Self {
        let mut mask = Self::EMPTY;
        mask.set_run(slots);
        mask
    }

    pub fn set_run(&mut self, slots: Range<usize>) {
        if slots.len() == 1 {
            return self.set(slots.start);
        }
        let below = |end: usize, word: usize| match end.saturating_sub(word * 64) {
            64.. => u64::MAX,
            bits => (1 << bits) - 1,
        };
        for word in slots.start / 64..slots.end.div_ceil(64).min(8) {
            self.0[word] |= below(slots.end, word) & !below(slots.start, word);
        }
    }

    /// How many of the pages come before `slot`.
    pub fn rank(&self, slot: usize) -> usize {
        let whole: u32 = self.0[..slot / 64].iter().map(|word| word.count_ones()).sum();
        (whole + (self.0[slot / 64] & ((1 << (slot % 64)) - 1)).count_ones()) as usize
    }

    pub fn from_fn(mut has: impl FnMut(usize) -> bool) -> Self {
        // Two plain loops, which the compiler vectorises. The multiplication gathers one bit from each of 8 bytes.
        let mut flags = [0_u8; WINDOW_PAGES];
        for (slot, flag) in flags.iter_mut().enumerate() {
            *flag = has(slot).into();
        }
        let mut bytes = [0_u8; WINDOW_PAGES / 8];
        for (byte, eight) in bytes.iter_mut().zip(flags.as_chunks().0) {
            *byte = (u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
        }
        Self(zerocopy::transmute!(bytes))
    }

    pub fn has(&self, slot: usize) -> bool {
        self.0[slot / 64] >> (slot % 64) & 1 == 1
    }

    pub fn set(&mut self, slot: usize) {
        self.0[slot / 64] |= 1 << (slot % 64);
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::EMPTY
    }

    fn first_from(&self, slot: usize) -> Option<usize> {
        (slot / 64..8).find_map(|word| {
            let bits = if word == slot / 64 { self.0[word] & u64::MAX << (slot % 64) } else { self.0[word] };
            (bits != 0).then(|| word * 64 + bits.trailing_zeros() as usize)
        })
    }

    /// The runs of adjacent pages, in order.
    pub fn runs(self) -> impl Iterator<Item = Range<usize>> {
        let gaps = !self;
        let mut from = 0;
        std::iter::from_fn(move || {
            let start = self.first_from(from)?;
            from = gaps.first_from(start).unwrap_or(WINDOW_PAGES);
            Some(start..from)
        })
    }

    pub fn slots(self) -> impl Iterator<Item = usize> {
        let mut word = 0;
        let mut bits = self.0[0];
        std::iter::from_fn(move || {
            while bits == 0 {
                word += 1;
                bits = *self.0.get(word)?;
            }
            let slot = word * 64 + bits.trailing_zeros() as usize;
            bits &= bits - 1;
            Some(slot)
        })
    }
}

impl BitAnd for Mask {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] & other.0[word]))
    }
}

impl BitOr for Mask {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }
}

impl Not for Mask {
    type Output = Self;
    fn not(self) -> Self {
        Self(self.0.map(|word| !word))
    }
}

/// A sparse set of pages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PageSet(BTreeMap<Window, Mask>);

impl PageSet {
    pub fn mask(&self, window: Window) -> Mask {
        self.0.get(&window).copied().unwrap_or_default()
    }

    pub fn add(&mut self, window: Window, mask: Mask) {
        if !mask.is_empty() {
            let held = self.0.entry(window).or_default();
            *held = *held | mask;
        }
    }

    pub fn extend(&mut self, other: &Self) {
        other.windows().for_each(|(window, mask)| self.add(window, mask));
    }

    pub fn add_run(&mut self, first: Page, count: usize) {
        by_window(first, count).for_each(|(window, slots)| self.0.entry(window).or_default().set_run(slots));
    }

    /// The pages that are also in `other`.
    pub fn within(&self, other: &Self) -> Self {
        self.windows().map(|(window, mask)| (window, mask & other.mask(window))).collect()
    }

    /// The pages that are not in `other`.
    pub fn without(&self, other: &Self) -> Self {
        self.windows().map(|(window, mask)| (window, mask & !other.mask(window))).collect()
    }

    /// The runs of adjacent page numbers within each window, in order.
    pub fn runs(&self) -> impl Iterator<Item = Range<u32>> + '_ {
        self.windows().flat_map(|(window, mask)| {
            mask.runs().map(move |run| window.page(run.start).0..window.page(run.end).0)
        })
    }

    pub fn remove(&mut self, window: Window, mask: Mask) {
        if let Some(held) = self.0.remove(&window) {
            self.add(window, held & !mask);
        }
    }

    pub fn windows(&self) -> impl Iterator<Item = (Window, Mask)> + '_ {
        self.0.iter().map(|(window, mask)| (*window, *mask))
    }

    pub fn pages(&self) -> impl Iterator<Item = Page> + '_ {
        self.windows().flat_map(|(window, mask)| mask.slots().map(move |slot| window.page(slot)))
    }

    pub fn count(&self) -> usize {
        self.0.values().map(Mask::count).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The bytes from page 0 to the end of the last window that has a page.
    pub fn span(&self) -> u64 {
        self.0.last_key_value().map_or(0, |(window, _)| window.offset() + WINDOW_SIZE as u64)
    }
}

/// Each window may come once.
impl FromIterator<(Window, Mask)> for PageSet {
    fn from_iter<I: IntoIterator<Item = (Window, Mask)>>(windows: I) -> Self {
        Self(windows.into_iter().filter(|(_, mask)| !mask.is_empty()).collect())
    }
}

/// Groups ascending pages into runs of adjacent ones, each with its position in `pages`.
pub(crate) fn adjacent(pages: &[Page]) -> impl Iterator<Item = (Page, Range<usize>)> + '_ {
    let mut start = 0;
    pages.chunk_by(|a, b| a.0 + 1 == b.0).map(move |run| {
        start += run.len();
        (run[0], start - run.len()..start)
    })
}

impl FromIterator<Page> for PageSet {
    fn from_iter<I: IntoIterator<Item = Page>>(pages: I) -> Self {
        let mut set = Self::default();
        pages.into_iter().for_each(|page| set.add_run(page, 1));
        set
    }
}
