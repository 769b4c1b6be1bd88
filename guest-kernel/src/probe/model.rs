//! Predicts a probe's answers from 16 bytes for each page that it has written.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::pattern::{self, PAGE_WORDS, Touch};

const CHUNK_LEN: usize = 256;
const CHUNK_PAGES: u64 = CHUNK_LEN as u64;

/// A probe's state. Give it every command that the probe gets, through the method of the same name,
/// and clone it where the probe is forked: clones share what neither has changed.
#[derive(Clone, Debug, Default)]
pub struct Model {
    chunks: BTreeMap<u64, Arc<[Page; CHUNK_LEN]>>,
    disk: Arc<BTreeMap<u64, Page>>,
    commands: u8,
    vector: u128,
}

/// The default describes a page of zeros.
#[derive(Clone, Copy, Debug, Default)]
struct Page {
    first_word: u64,
    sum_of_rest: u64,
}

impl Model {
    /// A probe that has just booted.
    pub fn new() -> Self {
        Self::default()
    }

    /// The same probe after it has booted anew on its disk.
    pub fn rebooted(&self) -> Self {
        Self { disk: self.disk.clone(), ..Self::default() }
    }

    /// Also stands for the commands that change nothing but the count: `pages`, `turn_interrupts_on` and refused ones.
    pub fn ping(&mut self) -> u8 {
        self.commands = self.commands.wrapping_add(1);
        self.commands
    }

    /// Records a [`Probe::fill`](super::Probe::fill).
    pub fn fill(&mut self, first: u64, count: u64) {
        self.store(first, count, pattern::fill_word);
    }

    /// Records a [`Probe::write`](super::Probe::write).
    pub fn write(&mut self, first: u64, count: u64, seed: u64) {
        self.store(first, count, |index| pattern::seeded_word(seed, index));
    }

    /// Records a [`Probe::zero`](super::Probe::zero).
    pub fn zero(&mut self, first: u64, count: u64) {
        self.store(first, count, |_| 0);
    }

    /// Records a [`Probe::touch`](super::Probe::touch), and predicts its checksum.
    pub fn touch(&mut self, touch: Touch) -> u64 {
        self.ping();
        let sum = (0..touch.reads).map(|step| self.page(touch.page(step)).first_word).fold(0, pattern::mix);
        for number in (0..touch.writes).map(|step| touch.page(step)) {
            let page = self.page_mut(number);
            page.first_word = touch.rewrite(number, page.first_word);
        }
        sum
    }

    /// Predicts the answer to [`Probe::checksum`](super::Probe::checksum).
    pub fn checksum(&mut self, first: u64, count: u64) -> u64 {
        self.ping();
        let pages = (first..first + count).map(|number| self.page(number));
        pages.map(|page| page.sum_of_rest.wrapping_add(page.first_word)).fold(0, pattern::mix)
    }

    /// Records a [`Probe::save`](super::Probe::save).
    pub fn save(&mut self, first: u64, count: u64, on_disk: u64) {
        self.ping();
        let pages: Vec<_> = (0..count).map(|step| (on_disk + step, self.page(first + step))).collect();
        Arc::make_mut(&mut self.disk).extend(pages);
    }

    /// Records a [`Probe::load`](super::Probe::load).
    pub fn load(&mut self, first: u64, count: u64, on_disk: u64) {
        self.ping();
        for step in 0..count {
            *self.page_mut(first + step) = self.disk.get(&(on_disk + step)).copied().unwrap_or_default();
        }
    }

    /// Records a [`Probe::set_vector`](super::Probe::set_vector).
    pub fn set_vector(&mut self, value: u128) {
        self.ping();
        self.vector = value;
    }

    /// Predicts the answer to [`Probe::vector`](super::Probe::vector).
    pub fn vector(&mut self) -> u128 {
        self.ping();
        self.vector
    }

    fn store(&mut self, first: u64, count: u64, word: impl Fn(u64) -> u64) {
        self.ping();
        for number in first..first + count {
            let word = |index| word(number * PAGE_WORDS + index);
            *self.page_mut(number) =
                Page { first_word: word(0), sum_of_rest: pattern::page_sum(word).wrapping_sub(word(0)) };
        }
    }

    fn page(&self, number: u64) -> Page {
        self.chunks
            .get(&(number / CHUNK_PAGES))
            .map_or_else(Page::default, |chunk| chunk[(number % CHUNK_PAGES) as usize])
    }

    fn page_mut(&mut self, number: u64) -> &mut Page {
        let chunk = self.chunks.entry(number / CHUNK_PAGES).or_insert_with(|| Arc::new([Page::default(); _]));
        &mut Arc::make_mut(chunk)[(number % CHUNK_PAGES) as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_touch_visits_each_page_of_its_span_once() {
        for span in [1, 2, 3, 255, 256, 257, 10_000] {
            let touch = Touch { seed: span * 7, span, start: 5, reads: 0, writes: 0 };
            let mut pages: Vec<u64> = (0..span).map(|step| touch.page(step)).collect();
            pages.sort_unstable();
            assert_eq!(pages, (0..span).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_clone_does_not_see_later_writes() {
        let mut parent = Model::new();
        parent.fill(0, 1000);
        let before = parent.checksum(0, 1000);
        let mut child = parent.clone();
        parent.touch(Touch { seed: 1, span: 1000, start: 0, reads: 0, writes: 1 });
        assert_ne!(parent.checksum(0, 1000), before);
        assert_eq!(child.checksum(0, 1000), before);
    }

    #[test]
    fn zeroed_pages_sum_like_untouched_ones() {
        let mut model = Model::new();
        model.write(10, 300, 42);
        model.zero(10, 300);
        assert_eq!(model.checksum(0, 400), Model::new().checksum(0, 400));
    }
}
