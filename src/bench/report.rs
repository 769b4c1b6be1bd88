//! The benchmark's rows as text.

use std::collections::BTreeMap;

use forkling_bench::Row;

use crate::output::{or_dash, table_with};

fn figure(value: f64, unit: &str) -> String {
    format!("{value:.2} {}", unit.replace("ratio", "×"))
}

/// Counts have no decimals.
fn list(figures: &BTreeMap<String, f64>) -> String {
    let entry = |(name, value): (&String, &f64)| {
        let decimals = if value.fract() == 0.0 { 0 } else { 2 };
        format!("{name} {value:.decimals$}")
    };
    figures.iter().map(entry).collect::<Vec<_>>().join(", ")
}

fn describe_side(heading: &str, phases: &BTreeMap<String, f64>, details: &BTreeMap<String, f64>) -> String {
    let mut text = format!("  {heading}\n");
    for (label, figures) in [("phases", phases), ("also", details)] {
        if !figures.is_empty() {
            text += &format!("    {label}: {}\n", list(figures));
        }
    }
    text
}

/// All that a row says.
pub fn describe(row: &Row) -> String {
    let mut own_details = BTreeMap::new();
    let mut peer_details = BTreeMap::new();
    for (name, value) in &row.details {
        match name.strip_prefix("peer_") {
            Some(name) => peer_details.insert(name.to_owned(), *value),
            None => own_details.insert(name.clone(), *value),
        };
    }
    let mut text = format!("{}: {}, on {}\n", row.name, row.guest, row.host);
    text += &describe_side(&format!("Forkling: {}", figure(row.p50, &row.unit)), &row.phases, &own_details);
    if let Some(peer) = &row.peer {
        let heading = format!("{}: {}, ratio {:.2}", peer.peer, figure(peer.peer_p50, &row.unit), peer.ratio);
        text += &describe_side(&heading, &peer.peer_phases, &peer_details);
    }
    for note in &row.notes {
        text += &format!("  note: {note}\n");
    }
    text
}

/// A table with a line for each row.
pub fn summarise(rows: &[Row]) -> String {
    let line = |row: &Row| {
        let peer = or_dash(row.peer.as_ref().map(|peer| figure(peer.peer_p50, &row.unit)));
        let ratio = or_dash(row.peer.as_ref().map(|peer| figure(peer.ratio, "ratio")));
        let [p50, p99] = [row.p50, row.p99].map(|value| figure(value, &row.unit));
        [row.name.clone(), p50, p99, peer, ratio, row.samples.to_string()]
    };
    table_with(["ROW", "P50", "P99", "PEER P50", "RATIO", "SAMPLES"], rows.iter().map(line))
}
