//! What the probe writes and how it sums it, compiled into both the probe and its model.

pub const PAGE_WORDS: u64 = 512;

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// Visits scattered pages: those at positions `start`, `start + 1`, … of a permutation of the
/// arena's first `span` pages. Equal seeds and spans give equal permutations, so ranges of positions
/// overlap exactly as their pages do. Positions wrap around at `span`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Touch {
    pub seed: u64,
    pub span: u64,
    pub start: u64,
    /// How many pages, from `start`, have their first word read.
    pub reads: u64,
    /// How many pages, also from `start`, then have their first word changed.
    pub writes: u64,
}

impl Touch {
    /// The page `step` positions after `start`. `span` must not be zero.
    pub fn page(&self, step: u64) -> u64 {
        let bits = self.span.ilog2() + 1;
        let mask = u64::MAX >> (64 - bits);
        let mut page = self.start.wrapping_add(step) % self.span;
        // Each round permutes the numbers of that many bits, so repeating it comes back into the span.
        loop {
            for round in 0..3 {
                page = page.wrapping_add(mix(self.seed, round)).wrapping_mul(GOLDEN_RATIO) & mask;
                page ^= page >> bits.div_ceil(2);
            }
            if page < self.span {
                return page;
            }
        }
    }

    /// What a write makes of a page's first word. It depends on the old one, so no write is lost
    /// unnoticed behind a later one.
    pub fn rewrite(&self, page: u64, old: u64) -> u64 {
        mix(mix(self.seed, page), old)
    }
}

/// Word `index` of the arena after a fill: never zero, and about as compressible as a real heap.
pub fn fill_word(index: u64) -> u64 {
    (index.wrapping_mul(GOLDEN_RATIO) >> 40) + 1
}

/// Word `index` of the arena after a write with `seed`: incompressible.
pub fn seeded_word(seed: u64, index: u64) -> u64 {
    mix(mix(0, seed), index)
}

/// A weighted sum of a page's words. The weights are odd, so a change to any one word shows, and
/// the first is 1, so the model can follow a change to the first word without the others.
pub fn page_sum(word: impl Fn(u64) -> u64) -> u64 {
    let weight = |index: u64| index.wrapping_mul(GOLDEN_RATIO << 1) | 1;
    (0..PAGE_WORDS).fold(0, |sum, index| sum.wrapping_add(word(index).wrapping_mul(weight(index))))
}

/// Folds `value` into `state`, so that order matters.
pub fn mix(state: u64, value: u64) -> u64 {
    let once = (state ^ value).wrapping_add(1).wrapping_mul(GOLDEN_RATIO);
    let twice = (once ^ once >> 32).wrapping_mul(GOLDEN_RATIO);
    twice ^ twice >> 29
}
