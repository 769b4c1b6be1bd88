//! Keeps the logs of each project's last builds, as `build-logs/PROJECT/ID.STATE` in the home.
//!
//! A file's first line is the template's name. A log that cannot be written never fails its build.

use std::fs::{self, DirBuilder, File};
use std::io::{BufRead, BufReader, Seek, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use forkling_engine::{BuildOptions, Cancel, Error, ErrorKind, LogLine, Result, TemplateInfo};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use utoipa::ToSchema;

use super::Daemon;

const KEPT: usize = 64;
const MAX_LOG: u64 = 4 << 20;
const BUILDING: &str = "building";

/// Describes one attempt to build a template.
#[derive(Serialize, ToSchema)]
pub(crate) struct BuildSummary {
    id: String,
    template: String,
    /// `building`, `ready`, `failed`, or `interrupted` by the daemon's end.
    state: String,
    /// RFC 3339, in UTC.
    started_at: String,
}

impl Daemon {
    /// Newest first.
    fn log_files(&self) -> Vec<PathBuf> {
        let entries =
            fs::read_dir(self.home.build_logs_of(self.engine.project())).into_iter().flatten().flatten();
        let mut files = Vec::from_iter(entries.map(|entry| entry.path()));
        files.sort_by(|a, b| b.cmp(a));
        files
    }

    /// The engine's call, with its log kept.
    pub fn build_template(
        &self,
        options: &BuildOptions,
        cancel: &Cancel,
        log: &(dyn Fn(LogLine) + Sync),
    ) -> Result<TemplateInfo> {
        let id = format!("{}-{:.8}", Timestamp::now().as_microsecond(), BuildOptions::new_id());
        let folder = self.home.build_logs_of(self.engine.project());
        let path = folder.join(&id).with_extension(BUILDING);
        self.open_logs.lock().insert(id.clone());
        let made =
            DirBuilder::new().recursive(true).mode(0o700).create(&folder).and_then(|()| File::create(&path));
        let file =
            Mutex::new(made.inspect_err(|error| tracing::warn!("cannot keep a build's log: {error}")).ok());
        let write = |text: &str, limit: u64| {
            if let Some(file) = &mut *file.lock()
                && file.stream_position().is_ok_and(|len| len < limit)
            {
                let _ = file.write_all(format!("{text}\n").as_bytes());
            }
        };
        write(&options.name, MAX_LOG);
        self.log_files().iter().skip(KEPT).for_each(|old| _ = fs::remove_file(old));
        let built = self.engine.build_template(options, cancel, &|line| {
            write(&line.text, MAX_LOG);
            log(line);
        });
        if let Err(error) = &built {
            write(&error.to_string(), u64::MAX);
        }
        let _ = fs::rename(&path, path.with_extension(if built.is_ok() { "ready" } else { "failed" }));
        self.open_logs.lock().remove(&id);
        built
    }

    pub fn recent_builds(&self) -> Vec<BuildSummary> {
        let summarise = |path: PathBuf| {
            let (id, state) = path.file_name()?.to_str()?.split_once('.')?;
            let started = Timestamp::from_microsecond(id.split_once('-')?.0.parse().ok()?).ok()?;
            let is_left_over = state == BUILDING && !self.open_logs.lock().contains(id);
            Some(BuildSummary {
                id: id.to_owned(),
                template: BufReader::new(File::open(&path).ok()?).lines().next()?.ok()?,
                state: if is_left_over { "interrupted" } else { state }.to_owned(),
                started_at: format!("{started:.3}"),
            })
        };
        self.log_files().into_iter().filter_map(summarise).collect()
    }

    pub fn build_log(&self, id: &str) -> Result<String> {
        let read = || {
            fs::read(self.log_files().into_iter().find(|path| path.file_stem() == Some(id.as_ref()))?).ok()
        };
        // The build may end, and its file be renamed, between the two steps.
        let bytes = read()
            .or_else(read)
            .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no build {id}")))?;
        Ok(String::from_utf8_lossy(&bytes).split_once('\n').unwrap_or_default().1.to_owned())
    }
}
