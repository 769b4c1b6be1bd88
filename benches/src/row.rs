//! One line of results. People script against its JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Bench;
use crate::clock::Sample;
use crate::subject::Blueprint;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    pub host: String,
    pub guest: String,
    /// `ms`, `ms/MiB`, `MiB` or `ratio`.
    pub unit: String,
    pub p50: f64,
    pub p99: f64,
    pub samples: usize,
    /// Each phase's median in ms. Phases nest and overlap, so they do not add up.
    pub phases: BTreeMap<String, f64>,
    #[serde(flatten)]
    pub peer: Option<Peer>,
    /// Further figures, each with its unit in its name.
    pub details: BTreeMap<String, f64>,
}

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

fn phases(samples: &[Sample]) -> BTreeMap<String, f64> {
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
        }
    }

    pub(crate) fn against_peer(
        bench: &Bench,
        name: &str,
        guest: &Blueprint,
        [ours, peer]: &[Vec<Sample>; 2],
    ) -> Self {
        let values: Vec<_> = ours.iter().map(|sample| millis(sample.total)).collect();
        let row = Self::of_values(bench, name, guest, "ms", &values);
        let [peer_p50, peer_p99] = times(peer);
        let name = if bench.firecracker.is_some() { "Firecracker" } else { "Forkling with eager restore" }
            .to_owned();
        let peer =
            Peer { peer: name, peer_p50, peer_p99, peer_phases: phases(peer), ratio: peer_p50 / row.p50 };
        Self { phases: phases(ours), peer: Some(peer), ..row }
    }

    /// The `hard` case's times over the `easy` case's median. The labels name the two medians.
    pub(crate) fn of_ratio(
        bench: &Bench,
        name: &str,
        guest: &Blueprint,
        [easy, hard]: &[Vec<Sample>; 2],
        labels: [&str; 2],
    ) -> Self {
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
