//! Compares what two hidden copies have.

use std::collections::{BTreeSet, HashSet};
use std::io::Read;
use std::time::{Duration, UNIX_EPOCH};

use forkling_protocol::{Process, Surveyed};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::files::{Files, kind, unescape};
use super::patch::{Blob, LINK, as_text, git_patch, hunks};
use super::{Selection, View};
use crate::{Result, format_size};

const MAX_TEXT: u64 = 1 << 20;
const MAX_PATCHES: usize = 16 << 20;
/// For the files of a patch for Git, before and after.
const MAX_BLOBS: u64 = 128 << 20;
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
    /// Patterns as in a `.gitignore`. One with a slash starts at one of `paths`, or at `/`.
    pub exclude: Vec<String>,
    /// Leaves out `.git`, and the untracked files that `.gitignore` and `.git/info/exclude` name.
    pub gitignore: bool,
    /// Gives paths from the one folder in `paths`. The patches then come as [`Diff::patch`].
    pub relative: bool,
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
    /// With `patches` and `relative`, the whole change as `git apply` takes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patch: Option<String>,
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
    pub(crate) fn selection(&self) -> Result<Selection> {
        let has_base = !self.relative || self.paths.len() == 1;
        ensure!(has_base, invalid!("for relative paths, name the one folder to compare"));
        Selection::new(&self.paths, &self.exclude, self.gitignore)
    }
}

/// One path on both sides.
struct Pair<'a> {
    path: &'a str,
    sides: [(&'a dyn Files, Option<&'a Surveyed>); 2],
}

pub(crate) fn compare(old: &View, new: &View, options: &DiffOptions, selection: &Selection) -> Result<Diff> {
    Ok(Diff {
        started: only_in(new, old),
        ended: only_in(old, new),
        ..compare_files(old, new, options, selection)?
    })
}

pub(super) fn compare_files(
    old: &dyn Files,
    new: &dyn Files,
    options: &DiffOptions,
    selection: &Selection,
) -> Result<Diff> {
    let base = options.relative.then(|| selection.roots[0].as_str());
    if let Some(base) = base {
        let is_folder = [old, new].iter().flat_map(|side| side.all().get(base)).all(|it| kind(it).is_dir());
        ensure!(is_folder, invalid!("for relative paths, {base} must be a folder"));
    }
    let [before, after] = selection.apply(old, new)?;
    let (mut files, mut for_git) = (Vec::new(), Vec::new());
    let mut room = if options.patches && base.is_none() { MAX_PATCHES } else { 0 };
    for &path in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
        let shown = match base.map(|base| path.strip_prefix(base).unwrap_or_default().trim_start_matches('/'))
        {
            Some("") => continue,
            relative => relative.unwrap_or(path),
        };
        let pair = Pair { path, sides: [(old, before.get(path).copied()), (new, after.get(path).copied())] };
        let (change, file) = match pair.sides.map(|(_, file)| file) {
            [None, Some(file)] => (ChangeKind::Added, file),
            [Some(file), None] => (ChangeKind::Removed, file),
            [Some(a), Some(b)] if pair.differs(a, b)? => (ChangeKind::Changed, b),
            _ => continue,
        };
        let patch = if room > 0 { pair.text_patch()? } else { None };
        room = room.saturating_sub(patch.as_ref().map_or(0, String::len));
        files.push(FileChange { path: shown.to_owned(), change, folder: kind(file).is_dir(), patch });
        for_git.push((pair, shown));
    }
    let patch = (options.patches && base.is_some()).then(|| patch_for_git(&for_git)).transpose()?;
    Ok(Diff { files, patch, ..Diff::default() })
}

/// It is whole or refused, since one that lacks a file would apply all the same.
fn patch_for_git(changes: &[(Pair<'_>, &str)]) -> Result<String> {
    let files = changes.iter().flat_map(|(pair, _)| pair.sides).filter_map(|(_, file)| file);
    let size =
        files.filter(|file| !kind(file).is_dir()).fold(0_u64, |sum, file| sum.saturating_add(file.size));
    let [shown, most] = [size, MAX_BLOBS].map(format_size);
    ensure!(
        size <= MAX_BLOBS,
        invalid!("the changed files have {shown}, and a patch takes {most}; exclude some")
    );
    let blobs = |(pair, name): &(Pair<'_>, &str)| {
        let [old, new] = pair.sides.map(|(side, file)| -> Result<_> {
            let (mode, bytes) = match file.map(|file| (kind(file), file)) {
                Some((FileType::RegularFile, file)) => (
                    if file.mode & 0o100 == 0 { 0o100_644 } else { 0o100_755 },
                    side.contents(pair.path, file.size)?,
                ),
                Some((_, Surveyed { target: Some(target), .. })) => {
                    (LINK, unescape(target).into_os_string().into_encoded_bytes())
                }
                // Git knows no other kind.
                _ => return Ok(None),
            };
            Ok(Some(Blob { path: unescape(name), mode, bytes }))
        });
        Ok([old?, new?])
    };
    Ok(git_patch(changes.iter().map(blobs).collect::<Result<_>>()?))
}

impl Pair<'_> {
    fn differs(&self, a: &Surveyed, b: &Surveyed) -> Result<bool> {
        let [(old, _), (new, _)] = self.sides;
        let is_file = kind(a).is_file();
        if (a.mode, a.owner, &a.target) != (b.mode, b.owner, &b.target) || is_file && a.size != b.size {
            return Ok(true);
        }
        let changed = UNIX_EPOCH + Duration::from_nanos(a.changed.try_into().unwrap_or(0));
        let is_settled = changed + CLOCK_GRAIN < old.sealed_at().min(new.sealed_at());
        if !is_file || a.size == 0 || is_settled && (a.inode, a.changed) == (b.inode, b.changed) {
            return Ok(false);
        }
        let digest = |side: &dyn Files| {
            let mut hasher = blake3::Hasher::new();
            let read = hasher.update_reader(side.open(self.path)?.take(a.size));
            read.map(|hasher| hasher.finalize())
                .map_err(|error| failed!("cannot compare {:?}: {error}", self.path))
        };
        Ok(digest(old)? != digest(new)?)
    }

    fn text_patch(&self) -> Result<Option<String>> {
        let mut sides = Vec::new();
        for ((side, file), prefix) in self.sides.into_iter().zip(["a", "b"]) {
            sides.push(match file {
                None => ("/dev/null".to_owned(), Vec::new()),
                Some(file) if kind(file).is_file() && file.size <= MAX_TEXT => (
                    format!("{prefix}{}", self.path.replace('\n', r"\x0a")),
                    side.contents(self.path, MAX_TEXT)?,
                ),
                Some(_) => return Ok(None),
            });
        }
        let texts = as_text(&sides[0].1).zip(as_text(&sides[1].1)).filter(|(old, new)| old != new);
        Ok(texts.map(|(old, new)| format!("--- {}\n+++ {}\n{}", sides[0].0, sides[1].0, hunks(old, new))))
    }
}

/// Two forks give out the same pids, so those alone do not tell.
fn only_in(view: &View, other: &View) -> Vec<ProcessInfo> {
    let identity = |process: &Process| (process.pid, process.started_ms, process.command.clone());
    let is_alive = |process: &&Process| process.state != "Z" && process.pid != 1;
    let known: HashSet<_> = other.processes.iter().filter(is_alive).map(identity).collect();
    let own = view.processes.iter().filter(is_alive).filter(|process| !known.contains(&identity(process)));
    own.cloned().map(|Process { pid, user, command, .. }| ProcessInfo { pid, user, command }).collect()
}
