//! What a build needs done with the machine's own network and tools, which the emulated host lacks.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkling_sources::Digest;
use forkling_sources::registry::{self, Credentials, Download, MayReach};
use serde::{Deserialize, Serialize};

use super::Login;
use crate::{Cache, Egress, Error, Home, Progress, Project, Result, Route, format_size};

const BETWEEN_LINES: Duration = Duration::from_secs(3);

/// Work for which a build needs the machine's network or tools.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum HostTask {
    /// Into the home's downloads. The result is the image's digest.
    Pull {
        /// Whose downloads.
        project: Project,
        /// The image's reference.
        reference: String,
        /// The registry's login.
        login: Option<Login>,
        /// Whether a registry without TLS is allowed.
        plain_http: bool,
        /// As for a download. The default project pulls from anywhere.
        egress: Vec<String>,
    },
    /// Into the home's downloads. The result is the file's digest.
    Download {
        /// Whose downloads.
        project: Project,
        /// The file's address.
        url: String,
        /// What its contents must be.
        checksum: Option<Digest>,
        /// The most bytes that it may have.
        limit: u64,
        /// The daemon's egress, which says what may be reached besides public addresses.
        egress: Vec<String>,
    },
    /// The disk of this default template, or else the empty one.
    BuildDisk(Option<String>),
}

type Run = dyn Fn(HostTask, &dyn Fn(String)) -> Result<Option<Digest>> + Send + Sync;

/// Stands in for [`HostTask::run`].
#[derive(Clone, derive_more::Debug)]
#[debug("HostTaskRunner")]
pub struct HostTaskRunner(pub Arc<Run>);

impl HostTaskRunner {
    /// Runs each task in this process.
    pub(crate) fn here(home: Home, cache: Cache) -> Self {
        Self(Arc::new(move |task, say| task.run(&home, &cache, say)))
    }
}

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
            Self::Pull { project, reference, login, plain_http, egress } => {
                let folder = &home.downloads_of(&project);
                let credentials =
                    login.map(|Login { username, password }| Credentials { username, password });
                let progress = |registry::Progress { bytes, total_bytes }| {
                    now_and_then(format!("pulled {} of {}", format_size(bytes), format_size(total_bytes)));
                };
                let may_reach = (!project.is_default()).then(|| within(egress)).transpose()?;
                let options = registry::Options { credentials, plain_http, may_reach };
                let pulled =
                    registry::pull(&reference, &options, folder, &progress).map(|image| image.digest);
                or_last(pulled, || Some(registry::last_pulled(&reference, folder)?.digest), say)
            }
            Self::Download { project, url, checksum, limit, egress } => {
                let folder = &home.downloads_of(&project);
                let may_reach = within(egress)?;
                let download = Download { url: &url, checksum, limit, may_reach: &*may_reach };
                or_last(download.run(folder), || download.last(folder), say)
            }
            Self::BuildDisk(Some(template)) => cache.build_disk(&template, &building).map(|()| None),
            Self::BuildDisk(None) => cache.build_empty_disk(&building).map(|()| None),
        }
    }
}

/// Public addresses, and those that `egress` lists.
fn within(egress: Vec<String>) -> Result<Arc<MayReach>> {
    let egress = Egress::parse(egress).map_err(Error::invalid)?;
    let own = Route::own_addresses().map_err(Error::failed)?;
    Ok(Arc::new(move |name, address| egress.lets_builds_fetch(name, address, &own)))
}

/// While a server is unavailable, what it gave last stands in.
fn or_last(
    fetched: forkling_sources::Result<Digest>,
    last: impl FnOnce() -> Option<Digest>,
    say: &dyn Fn(String),
) -> Result<Option<Digest>> {
    if let Err(error @ forkling_sources::Error::Unavailable { .. }) = &fetched
        && let Some(digest) = last()
    {
        say(format!("{error}; using what it gave last"));
        return Ok(Some(digest));
    }
    Ok(Some(fetched?))
}
