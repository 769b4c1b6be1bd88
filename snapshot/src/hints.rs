//! Which pages a guest is likely to use, learnt from the guests before it. A wrong hint costs only time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use smart_default::SmartDefault;

use crate::{Mask, PageSet};

/// The most pages that one forecast names: 32 MiB.
const MAX_LIKELY: usize = 8192;
/// A forecast forgets its pages in this many groups, at least one at each observation.
const GROUPS: usize = 64;
/// How many of its ancestors an image knows.
const ANCESTORS: usize = 8;

/// The pages that are likely to be used next time: those that were used twice in close succession.
///
/// A page that was made ready cannot be seen to be needed. So a few are dropped at each observation, and
/// those that are needed come back with the next. The more the forecast missed, the more it drops.
#[derive(Clone, Debug, Default)]
pub(crate) struct Forecast {
    pub likely: PageSet,
    /// Pages that were used or dropped at the last observation, and at the one before.
    candidates: [PageSet; 2],
    next_group: usize,
}

impl Forecast {
    /// Takes note of the pages that are known to have been used.
    pub fn observe(&mut self, used: &PageSet) {
        let again = PageSet::from_iter(used.windows().map(|(window, pages)| {
            (window, pages & (self.candidates[0].mask(window) | self.candidates[1].mask(window)))
        }));
        let missed = used.without(&self.likely).count();
        let groups = (GROUPS * missed / (2 * self.likely.count() + 1)).clamp(1, GROUPS / 2);
        let mut dropped = self.take_groups(groups).without(used);
        self.likely = self.likely.without(&dropped);
        self.likely.extend(&again);
        if self.likely.count() > MAX_LIKELY {
            self.likely = self.likely.pages().take(MAX_LIKELY).collect();
        }
        dropped.extend(used);
        self.candidates = [dropped, std::mem::take(&mut self.candidates[0])];
    }

    /// The likely pages in the next `count` groups. A group is every 64th run of 8 pages.
    fn take_groups(&mut self, count: usize) -> PageSet {
        let first = self.next_group;
        self.next_group = (first + count) % GROUPS;
        let chosen = Mask::from_fn(|slot| (slot / 8 + GROUPS - first) % GROUPS < count);
        self.likely.windows().map(|(window, pages)| (window, pages & chosen)).collect()
    }

    /// The pages that are likely, or were used lately.
    pub fn possible(&self) -> PageSet {
        let mut pages = self.likely.clone();
        self.candidates.iter().for_each(|candidates| pages.extend(candidates));
        pages
    }
}

/// What a guest uses from its start to its first answer.
#[derive(Clone, Debug, Default)]
pub(crate) struct StartForecast {
    pub touched: Forecast,
    pub written: Forecast,
    /// Counts the observations. Of the guests that started between two, only one is observed.
    pub round: u64,
}

/// An image's hints. Each seal makes new ones from those of the image before.
#[derive(Debug, SmartDefault)]
pub(crate) struct Hints {
    /// A number for the image, then those of its nearest ancestors.
    #[default(vec![new_number()])]
    lineage: Vec<u64>,
    /// Every guest that starts from the image may improve it.
    pub start: Mutex<StartForecast>,
    /// What is written from one seal to the next.
    pub rewritten: Forecast,
    /// Each worker that was first given the image holds a clone.
    pub workers: Arc<()>,
}

fn new_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Hints {
    /// The hints for the image that a seal has made of this one, having found `written`.
    pub fn after_seal(&self, written: &PageSet) -> Self {
        let mut rewritten = self.rewritten.clone();
        rewritten.observe(written);
        let ancestors = self.lineage.iter().copied().take(ANCESTORS);
        let lineage = std::iter::once(new_number()).chain(ancestors).collect();
        Self { lineage, start: self.start.lock().clone().into(), rewritten, workers: Arc::default() }
    }

    pub fn seals_since(&self, earlier: &Self) -> Option<usize> {
        self.lineage.iter().position(|number| *number == earlier.lineage[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Page;

    fn pages(numbers: std::ops::Range<u32>) -> PageSet {
        numbers.map(Page).collect()
    }

    /// Observes a guest that needs `needed`, and returns how many of those the forecast missed.
    fn start(forecast: &mut Forecast, needed: &PageSet) -> usize {
        let missed = needed.without(&forecast.likely);
        forecast.observe(&missed);
        missed.count()
    }

    #[test]
    fn what_two_starts_needed_is_ready_for_the_third_and_stays_so() {
        let mut forecast = Forecast::default();
        start(&mut forecast, &pages(0..3000));
        start(&mut forecast, &pages(0..1024));
        assert_eq!(forecast.likely, pages(0..1024));
        for _ in 0..200 {
            assert!(start(&mut forecast, &pages(0..1024)) <= 1024 / GROUPS);
        }
    }

    #[test]
    fn pages_that_are_needed_no_more_are_forgotten() {
        let mut forecast = Forecast::default();
        (0..3).for_each(|_| _ = start(&mut forecast, &pages(0..1024)));
        (0..GROUPS).for_each(|_| _ = start(&mut forecast, &pages(2048..3072)));
        assert!(forecast.likely.without(&pages(2048..3072)).is_empty());
        assert!(start(&mut forecast, &pages(2048..3072)) <= 1024 / GROUPS);
    }

    #[test]
    fn a_forecast_is_bounded() {
        let mut forecast = Forecast::default();
        (0..3).for_each(|_| _ = start(&mut forecast, &pages(0..100_000)));
        assert_eq!(forecast.likely.count(), MAX_LIKELY);
    }

    #[test]
    fn an_image_knows_its_near_ancestors_and_no_siblings() {
        let root = Hints::default();
        let [child, sibling] = [(); 2].map(|()| root.after_seal(&PageSet::default()));
        assert_eq!([&child, &root, &sibling].map(|other| child.seals_since(other)), [Some(0), Some(1), None]);
        assert_eq!(root.seals_since(&child), None);
    }
}
