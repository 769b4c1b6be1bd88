//! Remembers the builds that E2B's SDKs have requested, with their logs and their uploads.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkling_engine::{BuildOptions, Cancel, LogLine, Project};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::http::{Problem, Result};

/// Of the builds that have ended or not begun, this many are remembered.
const REMEMBERED: usize = 64;
/// For the uploads between a build's request and its start.
pub(crate) const TIME_TO_START: Duration = Duration::from_secs(2 * 3600);
/// The SDKs start most builds within this long.
const SOON: Duration = Duration::from_secs(30);
/// Later lines are dropped. A failure quotes the last ones all the same.
const MAX_LOG: usize = 4 << 20;

pub(crate) enum Stage {
    Waiting(Box<BuildOptions>),
    Building,
    Ready,
    Failed(String),
}

pub(crate) struct Build {
    id: String,
    /// With its project.
    name: String,
    requested: Instant,
    pub cancel: Cancel,
    pub progress: Mutex<Progress>,
}

pub(crate) struct Progress {
    pub stage: Stage,
    pub log: Vec<(Timestamp, LogLine)>,
    log_bytes: usize,
    pub step: usize,
}

impl Build {
    fn is_building(&self) -> bool {
        matches!(self.progress.lock().stage, Stage::Building)
    }

    fn is_unfinished(&self) -> bool {
        match self.progress.lock().stage {
            Stage::Waiting(_) => self.requested.elapsed() < TIME_TO_START,
            Stage::Building => true,
            Stage::Ready | Stage::Failed(_) => false,
        }
    }

    pub fn log(&self, mut line: LogLine) {
        let progress = &mut *self.progress.lock();
        progress.step = line.step;
        if progress.log_bytes < MAX_LOG {
            progress.log_bytes += line.text.len() + size_of::<(Timestamp, LogLine)>();
            if progress.log_bytes >= MAX_LOG {
                line.text = "the log is full; the rest is left out".to_owned();
            }
            progress.log.push((Timestamp::now(), line));
        }
    }
}

#[derive(Default)]
pub(crate) struct Builds {
    /// Oldest first.
    all: Mutex<Vec<Arc<Build>>>,
    /// Each archive, and when it came.
    pub uploads: Mutex<HashMap<PathBuf, Instant>>,
}

impl Builds {
    /// Notes a build that waits to be started.
    pub fn add(&self, id: String, name: String, options: BuildOptions) {
        let stage = Stage::Waiting(options.into());
        let progress = Progress { stage, log: Vec::new(), log_bytes: 0, step: 0 }.into();
        let build = Build { id, name, requested: Instant::now(), cancel: Cancel::default(), progress };
        self.all.lock().push(build.into());
    }

    pub fn has_unfinished(&self, name: &str) -> bool {
        self.all.lock().iter().any(|build| build.name == name && build.is_unfinished())
    }

    /// Whether a build runs, or is likely to soon.
    pub fn is_busy(&self) -> bool {
        let is_recent = |build: &Build| build.is_unfinished() && build.requested.elapsed() < SOON;
        self.all.lock().iter().any(|build| build.is_building() || is_recent(build))
    }

    /// How long ago that build was requested, or without an id the template's latest that is unfinished.
    pub fn age_of(&self, name: &str, id: Option<&str>) -> Option<Duration> {
        let is_it = |build: &&Arc<Build>| {
            build.name == name && id.map_or_else(|| build.is_unfinished(), |id| build.id == id)
        };
        self.all.lock().iter().rfind(is_it).map(|build| build.requested.elapsed())
    }

    pub fn find(&self, name: &str, id: &str) -> Option<Arc<Build>> {
        self.all.lock().iter().find(|build| build.id == id && build.name == name).cloned()
    }

    pub fn find_upload(&self, folder: &Path, hash: &str) -> Result<PathBuf> {
        let path = upload_path(folder, hash)?;
        let has_come = self.uploads.lock().contains_key(&path);
        ensure!(has_come, Problem::invalid(format!("the files with the hash {hash} have not been uploaded")));
        Ok(path)
    }

    /// Ends the template's builds, and says whether there were any.
    pub fn cancel(&self, name: &str) -> bool {
        let all = self.all.lock();
        let own = Vec::from_iter(all.iter().filter(|build| build.name == name && build.is_unfinished()));
        own.iter().for_each(|build| build.cancel.cancel());
        !own.is_empty()
    }

    /// Every build uploads its own archives, so one that came before all unfinished builds is needed by none.
    pub fn tidy(&self) {
        let mut all = self.all.lock();
        let mut resting = HashMap::<_, usize>::new();
        for build in all.iter().filter(|build| !build.is_building()) {
            *resting.entry(Project::split(&build.name).0).or_default() += 1;
        }
        for spare_waiting in [true, false] {
            all.retain(|build| {
                let count = resting.entry(Project::split(&build.name).0).or_default();
                let goes =
                    *count > REMEMBERED && !build.is_building() && !(spare_waiting && build.is_unfinished());
                *count -= usize::from(goes);
                !goes
            });
        }
        let oldest = all.iter().find(|build| build.is_unfinished()).map(|build| build.requested);
        self.uploads.lock().retain(|path, came| {
            oldest.is_some_and(|oldest| *came >= oldest) || fs::remove_file(path).is_err() && path.exists()
        });
    }
}

/// Where the archive with this hash is kept, in its project's folder.
pub(crate) fn upload_path(folder: &Path, hash: &str) -> Result<PathBuf> {
    let is_hash = (1..=128).contains(&hash.len()) && hash.bytes().all(|byte| byte.is_ascii_alphanumeric());
    ensure!(is_hash, Problem::invalid(format!("{hash:?} is not a hash of files")));
    Ok(folder.join(format!("{hash}.upload")))
}
