//! What a build needs done with the machine's own network and tools, which the emulated host lacks.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkling_sources::Digest;
use forkling_sources::registry::{self, Credentials};
use serde::{Deserialize, Serialize};

use super::Login;
use crate::{Cache, Home, Progress, Result, format_size};

const BETWEEN_LINES: Duration = Duration::from_secs(3);

/// Work for which a build needs the machine's network or tools.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum HostTask {
    /// Into the home's downloads. The result is the image's digest.
    Pull {
        /// The image's reference.
        reference: String,
        /// The registry's login.
        login: Option<Login>,
        /// Whether a registry without TLS is allowed.
        plain_http: bool,
    },
    /// The disk of this default template, or else the empty one.
    BuildDisk(Option<String>),
}

type Run = dyn Fn(HostTask, &dyn Fn(String)) -> Result<Option<Digest>> + Send + Sync;

/// Stands in for [`HostTask::run`].
#[derive(Clone, derive_more::Debug)]
#[debug("HostTaskRunner")]
pub struct HostTaskRunner(pub Arc<Run>);

impl HostTask {
    /// Does it in this process. `say` gets a line of progress every few seconds.
    pub fn run(self, home: &Home, cache: &Cache, say: &dyn Fn(String)) -> Result<Option<Digest>> {
        let last = Cell::new(Instant::now());
        let now_and_then = |line: String| {
            if last.get().elapsed() > BETWEEN_LINES {
                last.set(Instant::now());
                say(line);
            }
        };
        let building =
            |Progress { step, fraction }| now_and_then(format!("{step}, {:.0}%", fraction * 100.0));
        match self {
            Self::Pull { reference, login, plain_http } => {
                let credentials =
                    login.map(|Login { username, password }| Credentials { username, password });
                let progress = |registry::Progress { bytes, total_bytes }| {
                    now_and_then(format!("pulled {} of {}", format_size(bytes), format_size(total_bytes)));
                };
                let options = registry::Options { credentials, plain_http };
                Ok(Some(registry::pull(&reference, &options, &home.downloads(), &progress)?.digest))
            }
            Self::BuildDisk(Some(template)) => cache.build_disk(&template, &building).map(|()| None),
            Self::BuildDisk(None) => cache.build_empty_disk(&building).map(|()| None),
        }
    }
}
