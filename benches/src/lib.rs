//! The benchmark. Every time runs from a request to the guest's answer, and every answer is checked.
//! `docs/performance.md` describes each row.
//!
//! ```no_run
//! # fn example(bench: &forkling_bench::Bench) -> anyhow::Result<()> {
//! for row in forkling_bench::measure(bench, "resume-hot")? {
//!     println!("{}: {} {}", row.name, row.p50, row.unit);
//! }
//! # Ok(())
//! # }
//! ```
#![warn(missing_docs)]

mod clock;
mod daemon;
mod files;
mod firecracker;
mod fleet;
mod linux;
mod minio;
mod network_rows;
mod ours;
mod plot;
mod probe_firecracker;
mod probe_rows;
mod remote_rows;
mod row;
mod settings;
mod subject;
mod volume_rows;

use anyhow::{Context, Result};
pub use clock::Clock;
pub use linux::search::{PYTHON, SEARCH_ROW};
pub use minio::Minio;
pub use network_rows::base_guest;
pub use plot::plot;
pub use row::Row;
pub use settings::Bench;

/// What a row runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guest {
    /// Runs on any KVM.
    Probe,
    /// Needs a KVM that can run Linux.
    Linux,
    /// Linux, with the user's template and command.
    Custom,
}

/// The rows that need a bucket.
pub const REMOTE_ROWS: [&str; 6] =
    ["resume-remote", "fleet-forward", "fleet-hand-over", "fleet-forks", LARGE_ROWS[0], LARGE_ROWS[1]];
/// They write 100,000 objects and start 50 daemons, so they run only when they are named.
pub const LARGE_ROWS: [&str; 2] = ["fleet-scale", "fleet-size"];

/// The rows that run [`base_guest`].
pub const BASE_ROWS: [&str; 2] = ["network", "volume"];

type Measure = fn(&Bench) -> Result<Vec<Row>>;

const ROWS: [(&str, Guest, Measure); 34] = [
    ("resume-hot", Guest::Probe, probe_rows::resume_hot),
    ("resume-cold", Guest::Probe, probe_rows::resume_cold),
    ("resume-cold-first", Guest::Probe, probe_rows::resume_cold_first),
    (REMOTE_ROWS[0], Guest::Probe, remote_rows::resume_remote),
    ("fork", Guest::Probe, probe_rows::fork),
    ("fork-100", Guest::Probe, probe_rows::fork_100),
    ("checkpoint", Guest::Probe, probe_rows::checkpoint),
    ("rollback", Guest::Probe, probe_rows::rollback),
    ("pause-small", Guest::Probe, probe_rows::pause_small),
    ("pause-full", Guest::Probe, probe_rows::pause_full),
    ("fork-stop", Guest::Probe, probe_rows::fork_stop),
    ("fork-depth", Guest::Probe, probe_rows::fork_depth),
    ("resume-size", Guest::Probe, probe_rows::resume_size),
    ("density", Guest::Probe, probe_rows::density),
    (REMOTE_ROWS[1], Guest::Probe, fleet::rows::forward),
    (REMOTE_ROWS[2], Guest::Probe, fleet::rows::hand_over),
    (REMOTE_ROWS[3], Guest::Probe, fleet::rows::forks),
    (LARGE_ROWS[0], Guest::Probe, fleet::scale::scale),
    (LARGE_ROWS[1], Guest::Probe, fleet::size::size),
    ("linux-resume", Guest::Linux, linux::rows::resume),
    ("linux-resume-mapped", Guest::Linux, linux::rows::resume_mapped),
    ("linux-create", Guest::Linux, linux::rows::create),
    ("linux-fork", Guest::Linux, linux::rows::fork),
    ("linux-fork-checkpoint", Guest::Linux, linux::rows::fork_checkpoint),
    ("linux-rollback", Guest::Linux, linux::rows::rollback),
    ("linux-cycle", Guest::Linux, linux::rows::cycle),
    ("linux-work", Guest::Linux, linux::rows::work),
    ("linux-fsync", Guest::Linux, linux::rows::fsync),
    ("linux-density", Guest::Linux, linux::rows::density),
    (SEARCH_ROW, Guest::Linux, linux::search::search),
    (BASE_ROWS[0], Guest::Linux, network_rows::network),
    (BASE_ROWS[1], Guest::Linux, volume_rows::volume),
    ("command-resume", Guest::Custom, linux::rows::command_resume),
    ("command-fork", Guest::Custom, linux::rows::command_fork),
];

/// Every row's name, and the guest it needs.
pub fn rows() -> impl Iterator<Item = (&'static str, Guest)> {
    ROWS.into_iter().map(|(name, guest, _)| (name, guest))
}

/// Measures the row `name`, which may come with variants.
pub fn measure(bench: &Bench, name: &str) -> Result<Vec<Row>> {
    clock::listen_for_phases();
    let row = ROWS.iter().find(|row| row.0 == name);
    let (.., measure) = row.with_context(|| format!("there is no row {name}"))?;
    measure(bench).with_context(|| format!("the row {name} failed"))
}
