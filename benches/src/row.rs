//! One line of results. People script against its JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Bench;
use crate::clock::Sample;
use crate::subject::Blueprint;

pub(crate) const MIB: f64 = (1 << 20) as f64;
pub(crate) const FIRECRACKER: &str = "Firecracker";

/// Figures by name.
pub(crate) type Figures = BTreeMap<String, f64>;

/// The result of one measurement.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Row {
    /// As in `docs/performance.md`.
    pub name: String,
    /// The machine, its KVM and its clock.
    pub host: String,
    /// The guest, its size and what it holds.
    pub guest: String,
    /// `ms`, `ms/MiB`, `MiB` or `ratio`. Under the counted clock, `Minstr` stands in place of `ms`.
    pub unit: String,
    /// The median.
    pub p50: f64,
    /// With under 100 samples, the largest.
    pub p99: f64,
    /// How many were kept.
    pub samples: usize,
    /// Each phase's median in the clock's unit. Phases nest and overlap, so they do not add up.
    pub phases: BTreeMap<String, f64>,
    /// What the row is compared with, if anything.
    #[serde(flatten)]
    pub peer: Option<Peer>,
    /// Further figures, each with its unit in its name. The peer's start with `peer_`.
    pub details: BTreeMap<String, f64>,
    /// What is missing from the row, or makes it less exact.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// The figures of what a row is compared with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    pub peer: String,
    pub peer_p50: f64,
    pub peer_p99: f64,
    pub peer_phases: BTreeMap<String, f64>,
    /// The peer's median over ours.
    pub ratio: f64,
}

/// The nearest-rank 50th and 99th percentiles. With under 100 values the latter is the largest.
pub(crate) fn percentiles(values: impl IntoIterator<Item = f64>) -> [f64; 2] {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    [50, 99].map(|percent| values[(values.len() * percent).div_ceil(100) - 1])
}

pub(crate) fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

pub(crate) fn times(samples: &[Sample]) -> [f64; 2] {
    percentiles(samples.iter().map(|sample| millis(sample.total)))
}

pub(crate) fn phases(samples: &[Sample]) -> BTreeMap<String, f64> {
    let median = |name| {
        percentiles(samples.iter().map(|sample| sample.phases.get(name).copied().map_or(0.0, millis)))[0]
    };
    let names = BTreeSet::from_iter(samples.iter().flat_map(|sample| sample.phases.keys()));
    names.into_iter().map(|name| ((*name).to_owned(), median(name))).filter(|(_, time)| *time > 0.0).collect()
}

impl Bench {
    pub(crate) fn row(&self, name: &str, guest: &Blueprint, unit: &str, values: &[f64]) -> Row {
        let [p50, p99] = percentiles(values.iter().copied());
        let [name, host, guest, unit] = [name, &self.host, &guest.label, unit].map(str::to_owned);
        Row { name, host, guest, unit, p50, p99, samples: values.len(), ..Row::default() }
    }

    /// `samples` holds Forkling's, and then Firecracker's if it took part.
    pub(crate) fn timed_row(&self, name: &str, guest: &Blueprint, samples: &[Vec<Sample>]) -> Row {
        let values: Vec<_> = samples[0].iter().map(|sample| millis(sample.total)).collect();
        let mut row = self.row(name, guest, self.clock.unit(), &values);
        row.phases = phases(&samples[0]);
        if let Some(peer) = samples.get(1) {
            row.compare_with(FIRECRACKER, times(peer), phases(peer));
        }
        row
    }

    /// The second, hard case's times over the first, easy case's median. Each case has a label for its median.
    pub(crate) fn ratio_row(&self, name: &str, guest: &Blueprint, cases: [(&str, &[Sample]); 2]) -> Row {
        let [(_, easy), (_, hard)] = cases;
        let [easy_median, _] = times(easy);
        let ratios: Vec<_> = hard.iter().map(|sample| millis(sample.total) / easy_median).collect();
        let details = cases.map(|(label, samples)| (label.to_owned(), times(samples)[0])).into();
        Row { phases: phases(hard), details, ..self.row(name, guest, "ratio", &ratios) }
    }
}

impl Row {
    pub(crate) fn compare_with(&mut self, peer: &str, [peer_p50, peer_p99]: [f64; 2], peer_phases: Figures) {
        let ratio = peer_p50 / self.p50;
        self.peer = Some(Peer { peer: peer.to_owned(), peer_p50, peer_p99, peer_phases, ratio });
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn percentiles_are_values_that_were_measured() {
        assert_eq!(super::percentiles([7.0]), [7.0, 7.0]);
        assert_eq!(super::percentiles([9.0, 1.0, 5.0]), [5.0, 9.0]);
        assert_eq!(super::percentiles((1..=200).rev().map(f64::from)), [100.0, 198.0]);
    }
}
