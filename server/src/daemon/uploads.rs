//! Files that clients hand over for builds, and which of the machine's paths a request may name.

use std::fs;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use axum::body::Body;
use forkling_engine::{Error, ErrorKind, Result, format_size};
use futures_util::TryStreamExt;
use tempfile::NamedTempFile;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::Daemon;
use super::builds::TIME_TO_START;
use crate::http::Need;

const MAX_UPLOAD: u64 = 10 << 30;
/// For all of one project's uploads.
const MAX_WAITING: u64 = 2 * MAX_UPLOAD;

/// A request's body, for a blocking thread.
pub(crate) fn blocking(body: Body) -> impl Read + Send + 'static {
    SyncIoBridge::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)))
}

impl Daemon {
    /// The folder of the caller's project.
    pub fn uploads(&self) -> PathBuf {
        self.home.incoming().join("projects").join(self.engine.project().as_str())
    }

    /// Stores a request's body there. It first deletes what no build has come for.
    pub async fn receive(&self, body: Body) -> Result<NamedTempFile> {
        let (folder, body) = (self.uploads(), blocking(body));
        self.call(move |_| {
            let mut waiting = 0;
            for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
                let Ok(found) = entry.metadata() else { continue };
                let age = found.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default();
                if age < 12 * TIME_TO_START || fs::remove_file(entry.path()).is_err() {
                    waiting += found.len();
                }
            }
            let room = MAX_WAITING.saturating_sub(waiting).min(MAX_UPLOAD);
            let store = || {
                fs::create_dir_all(&folder)?;
                let mut file = BufWriter::with_capacity(1 << 20, NamedTempFile::new_in(&folder)?);
                let len = io::copy(&mut body.take(room + 1), &mut file)?;
                file.flush()?;
                io::Result::Ok((file.into_inner()?, len))
            };
            let (file, len) = store().map_err(Error::on_file("write in", &folder))?;
            let [one, all] = [MAX_UPLOAD, MAX_WAITING].map(format_size);
            let too_large = format!("an upload may take {one}, and a project's unused uploads {all}");
            ensure!(len <= room, Error::new(ErrorKind::Invalid, too_large));
            Ok(file)
        })
        .await
    }

    pub fn is_upload(&self, path: &Path) -> bool {
        path.parent() == Some(&self.uploads()) && path.file_name().is_some()
    }

    /// Only the operator may have the daemon read the machine's own files.
    pub fn check_path(&self, path: &Path) -> Result<()> {
        if self.is_upload(path) {
            Ok(())
        } else {
            Need::Operator.check(&self.caller, "a path that is not an upload's")
        }
    }
}
