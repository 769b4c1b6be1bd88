//! What all rows of a run share.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Context;
use forkling_engine::{CreateOptions, StoreAddress};
use serde::{Deserialize, Serialize};

use crate::clock::Clock;

/// The settings of a run. Its folders must exist, and whoever made them removes them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bench {
    /// Where the kernel and the default disks are.
    pub cache: PathBuf,
    /// Where Forkling's homes go.
    pub scratch: PathBuf,
    /// Where the peer's files go.
    pub peer_scratch: PathBuf,
    /// Where the peer's sockets go. Its path must be short.
    pub sockets: PathBuf,
    /// Where booted Linux templates are saved, and looked for before one is booted.
    pub keep: PathBuf,
    /// Without it, rows have only Forkling's figures.
    pub firecracker: Option<PathBuf>,
    /// How the rows name the host.
    pub host: String,
    /// What the host's clock measures.
    pub clock: Clock,
    /// The steps that the parent in `linux-fork` has behind it.
    pub history: u64,
    /// How many paused sandboxes the larger bucket of `fleet-scale` has.
    pub paused: usize,
    /// How many daemons `fleet-size` starts.
    pub daemons: usize,
    /// Overrides each row's own number of samples.
    pub samples: Option<usize>,
    /// How much of the probe's memory holds data.
    pub filled_pages: u64,
    /// A bucket's URL, and the variables by which to reach it.
    pub store: Option<(String, BTreeMap<String, String>)>,
    /// The guest of the `command-` rows. Its kernel is also that of the `linux-` rows.
    pub custom: CreateOptions,
    /// What those rows run in it.
    pub command: Vec<String>,
}

impl Bench {
    pub(crate) fn bucket(&self) -> anyhow::Result<StoreAddress> {
        let (url, variables) = self.store.clone().context("it needs a bucket")?;
        let mut store: StoreAddress = url.parse()?;
        store.variables = variables;
        Ok(store)
    }

    pub(crate) fn samples(&self, usual: usize) -> usize {
        self.samples.unwrap_or(usual)
    }
}
