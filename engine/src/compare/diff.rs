//! Compares what two hidden copies have.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, Read};
use std::time::{Duration, UNIX_EPOCH};

use forkling_protocol::{Process, Surveyed};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::View;
use crate::Result;

const MAX_TEXT: u64 = 1 << 20;
const MAX_PATCHES: usize = 16 << 20;
/// After this, a patch is still right but no longer the shortest.
const PATCH_TIME: Duration = Duration::from_secs(2);
/// A file's times are coarse, so one that changed this close before a seal may have changed again unseen.
const CLOCK_GRAIN: Duration = Duration::from_secs(1);

/// What to compare.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DiffOptions {
    /// Absolute paths. By default the whole disk.
    pub paths: Vec<String>,
    /// Whether changed text files come with unified diffs.
    pub patches: bool,
}

/// What differs between two states.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Diff {
    /// In the order of their paths.
    pub files: Vec<FileChange>,
    /// The processes that only the second has.
    pub started: Vec<ProcessInfo>,
    /// The processes that only the first has.
    pub ended: Vec<ProcessInfo>,
}

/// One file or folder that differs.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct FileChange {
    /// `\` and each byte that is not UTF-8 are written as `\xNN`.
    pub path: String,
    /// How it differs.
    pub change: ChangeKind,
    /// Whether it is a folder, on the second side if it is there.
    pub folder: bool,
    /// A unified diff, if that was asked for and the contents are text of up to 1 MiB and differ.
    pub patch: Option<String>,
}

/// The ways in which a file can differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeKind {
    /// Only the second state has it.
    Added,
    /// Its contents, type, permissions or owner. Times do not count.
    Changed,
    /// Only the first state has it.
    Removed,
}

/// A process in a guest.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ProcessInfo {
    /// Its id.
    pub pid: u32,
    /// Its user's name or number.
    pub user: String,
    /// Its command line.
    pub command: String,
}

impl DiffOptions {
    pub(crate) fn roots(&self) -> Result<Vec<String>> {
        if let Some(path) = self.paths.iter().find(|path| !path.starts_with('/')) {
            return Err(invalid!("{path:?} is not an absolute path"));
        }
        let tidy =
            |path: &String| std::path::PathBuf::from_iter(std::path::Path::new(path)).display().to_string();
        Ok(if self.paths.is_empty() { vec!["/".to_owned()] } else { self.paths.iter().map(tidy).collect() })
    }
}

fn kind(file: &Surveyed) -> FileType {
    FileType::from_raw_mode(file.mode)
}

pub(crate) fn compare(old: &View, new: &View, patches: bool) -> Result<Diff> {
    let mut files = Vec::new();
    let mut room = if patches { MAX_PATCHES } else { 0 };
    for path in old.files.keys().chain(new.files.keys()).collect::<BTreeSet<_>>() {
        let failed = |error| failed!("cannot compare {path:?}: {error}");
        let (change, file) = match (old.files.get(path), new.files.get(path)) {
            (None, Some(file)) => (ChangeKind::Added, file),
            (Some(file), None) => (ChangeKind::Removed, file),
            (Some(_), Some(file)) if differs(old, new, path).map_err(failed)? => (ChangeKind::Changed, file),
            _ => continue,
        };
        let patch = if room > 0 { patch(old, new, path).map_err(failed)? } else { None };
        room = room.saturating_sub(patch.as_ref().map_or(0, String::len));
        let folder = kind(file) == FileType::Directory;
        files.push(FileChange { path: path.clone(), change, folder, patch });
    }
    Ok(Diff { files, started: only_in(new, old), ended: only_in(old, new) })
}

fn differs(old: &View, new: &View, path: &str) -> io::Result<bool> {
    let a = &old.files[path];
    let b = &new.files[path];
    let is_file = kind(a) == FileType::RegularFile;
    if (a.mode, a.owner, &a.target) != (b.mode, b.owner, &b.target) || is_file && a.size != b.size {
        return Ok(true);
    }
    let changed = UNIX_EPOCH + Duration::from_nanos(a.changed.try_into().unwrap_or(0));
    let is_settled = changed + CLOCK_GRAIN < old.sealed_at.min(new.sealed_at);
    if !is_file || a.size == 0 || is_settled && (a.inode, a.changed) == (b.inode, b.changed) {
        return Ok(false);
    }
    let digest = |view: &View| {
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(view.read(path).map_err(io::Error::other)?.take(a.size))?;
        io::Result::Ok(hasher.finalize())
    };
    Ok(digest(old)? != digest(new)?)
}

fn patch(old: &View, new: &View, path: &str) -> io::Result<Option<String>> {
    let mut sides = Vec::new();
    for (view, prefix) in [(old, "a"), (new, "b")] {
        let mut bytes = Vec::new();
        let name = match view.files.get(path) {
            None => "/dev/null".to_owned(),
            Some(file) if kind(file) == FileType::RegularFile && file.size <= MAX_TEXT => {
                view.read(path).map_err(io::Error::other)?.take(MAX_TEXT).read_to_end(&mut bytes)?;
                format!("{prefix}{}", path.replace('\n', r"\x0a"))
            }
            Some(_) => return Ok(None),
        };
        let Some(text) = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')) else {
            return Ok(None);
        };
        sides.push((name, text));
    }
    let diff = similar::TextDiff::configure().timeout(PATCH_TIME).diff_lines(&sides[0].1, &sides[1].1);
    Ok(Some(diff.unified_diff().header(&sides[0].0, &sides[1].0).to_string())
        .filter(|patch| !patch.is_empty()))
}

/// Two forks give out the same pids, so those alone do not tell.
fn only_in(view: &View, other: &View) -> Vec<ProcessInfo> {
    let identity = |process: &Process| (process.pid, process.started_ms, process.command.clone());
    let is_alive = |process: &&Process| process.state != "Z" && process.pid != 1;
    let known: HashSet<_> = other.processes.iter().filter(is_alive).map(identity).collect();
    let own = view.processes.iter().filter(is_alive).filter(|process| !known.contains(&identity(process)));
    own.cloned().map(|Process { pid, user, command, .. }| ProcessInfo { pid, user, command }).collect()
}
