//! One line of results. People script against its JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Bench;
use crate::clock::Sample;
use crate::subject::Blueprint;

pub(crate) const MIB: f64 = (1 << 20) as f64;
pub(crate) const FIRECRACKER: &str = "Firecracker";

/// The result of one measurement.
#[derive(Clone, Debug, Serialize, Deserialize)]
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
    let names: std::collections::BTreeSet<_> =
        samples.iter().flat_map(|sample| sample.phases.keys()).collect();
    names.into_iter().map(|name| ((*name).to_owned(), median(name))).filter(|(_, time)| *time > 0.0).collect()
}

impl Row {
    pub(crate) fn of_values(
        bench: &Bench,
        name: &str,
        guest: &Blueprint,
        unit: &str,
        values: &[f64],
    ) -> Self {
        let [p50, p99] = percentiles(values.iter().copied());
        Self {
            name: name.to_owned(),
            host: bench.host.clone(),
            guest: guest.label.clone(),
            unit: unit.to_owned(),
            p50,
            p99,
            samples: values.len(),
            phases: BTreeMap::new(),
            peer: None,
            details: BTreeMap::new(),
            notes: Vec::new(),
        }
    }

    /// `samples` holds Forkling's, and then Firecracker's if it took part.
    pub(crate) fn against_peer(
        bench: &Bench,
        name: &str,
        guest: &Blueprint,
        samples: &[Vec<Sample>],
    ) -> Self {
        let values: Vec<_> = samples[0].iter().map(|sample| millis(sample.total)).collect();
        let mut row = Self::of_values(bench, name, guest, bench.clock.unit(), &values);
        row.phases = phases(&samples[0]);
        if let Some(peer) = samples.get(1) {
            row.compare_with(FIRECRACKER, times(peer), phases(peer));
        }
        row
    }

    pub(crate) fn compare_with(
        &mut self,
        peer: &str,
        [peer_p50, peer_p99]: [f64; 2],
        peer_phases: BTreeMap<String, f64>,
    ) {
        let ratio = peer_p50 / self.p50;
        self.peer = Some(Peer { peer: peer.to_owned(), peer_p50, peer_p99, peer_phases, ratio });
    }

    /// The second, hard case's times over the first, easy case's median. The labels name the two medians.
    pub(crate) fn of_ratio(
        bench: &Bench,
        name: &str,
        guest: &Blueprint,
        samples: &[Vec<Sample>],
        labels: [&str; 2],
    ) -> Self {
        let easy = &samples[0];
        let hard = &samples[1];
        let medians = [times(easy)[0], times(hard)[0]];
        let ratios: Vec<_> = hard.iter().map(|sample| millis(sample.total) / medians[0]).collect();
        let details = labels.map(str::to_owned).into_iter().zip(medians).collect();
        Self { phases: phases(hard), details, ..Self::of_values(bench, name, guest, "ratio", &ratios) }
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
