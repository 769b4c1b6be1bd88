//! The benchmark. Every time runs from a request to the guest's answer, and every answer is checked.
//! `docs/performance.md` describes each row.

mod clock;
mod firecracker;
mod linux_rows;
mod minio;
mod network_rows;
mod ours;
mod plot;
mod probe_rows;
mod remote_rows;
mod row;
mod search_rows;
mod subject;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use forkling_engine::CreateOptions;
pub use minio::Minio;
pub use plot::plot;
pub use row::Row;
use serde::{Deserialize, Serialize};
use subject::{Blueprint, Subject};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guest {
    /// Runs on any KVM.
    Probe,
    /// Needs a KVM that can run Linux.
    Linux,
    /// Linux, with the user's template and command.
    Custom,
}

/// The one row that needs a bucket.
pub const REMOTE_ROW: &str = "resume-remote";

type Measure = fn(&Bench) -> Result<Vec<Row>>;

const ROWS: [(&str, Guest, Measure); 18] = [
    ("resume-hot", Guest::Probe, probe_rows::resume_hot),
    ("resume-cold", Guest::Probe, probe_rows::resume_cold),
    (REMOTE_ROW, Guest::Probe, remote_rows::resume_remote),
    ("fork", Guest::Probe, probe_rows::fork),
    ("fork-100", Guest::Probe, probe_rows::fork_100),
    ("checkpoint", Guest::Probe, search_rows::checkpoint),
    ("rollback", Guest::Probe, search_rows::rollback),
    ("pause-small", Guest::Probe, probe_rows::pause_small),
    ("pause-full", Guest::Probe, probe_rows::pause_full),
    ("fork-stop", Guest::Probe, probe_rows::fork_stop),
    ("fork-depth", Guest::Probe, probe_rows::fork_depth),
    ("resume-size", Guest::Probe, probe_rows::resume_size),
    ("density", Guest::Probe, probe_rows::density),
    ("linux-resume", Guest::Linux, linux_rows::resume),
    ("linux-fork", Guest::Linux, linux_rows::fork),
    ("network", Guest::Linux, network_rows::network),
    ("command-resume", Guest::Custom, linux_rows::command_resume),
    ("command-fork", Guest::Custom, linux_rows::command_fork),
];

/// Every row's name, and the guest it needs.
pub fn rows() -> impl Iterator<Item = (&'static str, Guest)> {
    ROWS.into_iter().map(|(name, guest, _)| (name, guest))
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Bench {
    pub cache: PathBuf,
    /// Where Forkling's homes go.
    pub scratch: PathBuf,
    /// Where the peer's files go.
    pub peer_scratch: PathBuf,
    /// Without it the peer is Forkling with eager restore.
    pub firecracker: Option<PathBuf>,
    /// How the rows name the host.
    pub host: String,
    /// Overrides each row's own number of samples.
    pub samples: Option<usize>,
    /// How much of the probe's memory holds data.
    pub filled_pages: u64,
    /// A bucket's URL, and the variables by which to reach it.
    pub store: Option<(String, BTreeMap<String, String>)>,
    /// For the `command-` rows.
    pub custom: CreateOptions,
    pub command: Vec<String>,
}

impl Bench {
    /// Measures the row `name`, which may come with variants.
    pub fn run(&self, name: &str) -> Result<Vec<Row>> {
        clock::listen_for_phases();
        let (.., measure) =
            ROWS.iter().find(|row| row.0 == name).ok_or_else(|| anyhow::anyhow!("there is no row {name}"))?;
        measure(self)
    }

    fn samples(&self, usual: usize) -> usize {
        self.samples.unwrap_or(usual)
    }

    fn ours(&self, blueprint: &Blueprint) -> Result<Box<dyn Subject>> {
        Ok(Box::new(ours::Ours::with(self, blueprint, |_| ())?))
    }

    /// Forkling, then its peer.
    fn both(&self, blueprint: &Blueprint) -> Result<[Box<dyn Subject>; 2]> {
        let peer: Box<dyn Subject> = match &self.firecracker {
            Some(program) => Box::new(firecracker::Firecracker::new(self, program, blueprint)?),
            // With no layer kept in RAM, each resume reads all of the guest's memory first.
            None => Box::new(ours::Ours::with(self, blueprint, |config| {
                (config.lazy, config.layer_cache_bytes) = (false, 0);
            })?),
        };
        Ok([self.ours(blueprint)?, peer])
    }
}
