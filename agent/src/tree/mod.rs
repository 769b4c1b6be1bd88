//! File operations with root's rights on behalf of a user, who owns what they make.

mod details;
mod transfer;
mod watch;
mod watchers;

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use forkling_protocol::{FailureKind, Reply, TreeOperation, TreeRequest, frame};

use self::details::Describer;
pub use self::watchers::Watchers;
use crate::failure::{Context, Result, failure};
use crate::server::{Agent, reply, unsupported};
use crate::users::{self, User};

/// Bounds the names that a walk holds in order to sort them.
const MAX_WALKED: usize = 100_000;

pub fn handle(agent: &'static Agent, connection: &File, request: TreeRequest) -> Result<()> {
    let TreeRequest { path, owner, operation } = request;
    // An empty path stands for the home folder, which a forgotten argument must not cost.
    if path.is_empty() && matches!(operation, TreeOperation::Remove | TreeOperation::Move { .. }) {
        return Err(failure(FailureKind::Invalid, "the path is empty"));
    }
    let owner = users::find_or_default(owner.as_deref())?;
    let mut path = owner.locate(&path);
    let cannot = |verb| format!("cannot {verb} {}", path.display());
    match operation {
        TreeOperation::Describe => {}
        TreeOperation::Walk { depth } => return walk(connection, &path, depth),
        TreeOperation::Download => return transfer::download(connection, &path, 0),
        TreeOperation::DownloadFrom { offset } => return transfer::download(connection, &path, offset),
        TreeOperation::Upload { metadata } => transfer::upload(connection, &path, &owner, &metadata)?,
        TreeOperation::MakeDir if path.is_dir() => return reply(connection, &Reply::Done),
        TreeOperation::MakeDir => make_folders(&path, &owner).context(cannot("create"))?,
        TreeOperation::Move { to } => {
            let to = owner.locate(&to);
            fs::symlink_metadata(&path)
                .and_then(|_| make_parents(&to, &owner))
                .and_then(|()| fs::rename(&path, &to))
                .context(format_args!("{} to {}", cannot("move"), to.display()))?;
            path = to;
        }
        TreeOperation::Remove => {
            match crate::files::remove(&path, true) {
                Err(error) if is_missing(&error) => {}
                outcome => outcome.context(cannot("remove"))?,
            }
            return reply(connection, &Reply::Done);
        }
        TreeOperation::Watch(options) => return watchers::stream(connection, path, options),
        TreeOperation::CreateWatcher(options) => {
            return reply(
                connection,
                &Reply::Watcher { id: agent.watchers.create(&agent.pool, path, options)? },
            );
        }
        TreeOperation::Unknown => return Err(unsupported()),
    }
    let details = Describer::new().describe(&path).map_err(|error| not_found(error, &path))?;
    reply(connection, &Reply::Details(details))
}

fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn not_found(error: io::Error, path: &Path) -> forkling_protocol::Error {
    let kind = if is_missing(&error) { FailureKind::NotFound } else { FailureKind::Other };
    failure(kind, format!("cannot find {}: {error}", path.display()))
}

fn require_folder(path: &Path) -> Result<()> {
    if fs::metadata(path).map_err(|error| not_found(error, path))?.is_dir() {
        return Ok(());
    }
    Err(failure(FailureKind::Invalid, format!("{} is not a directory", path.display())))
}

fn make_parents(path: &Path, owner: &User) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| make_folders(parent, owner))
}

fn make_folders(path: &Path, owner: &User) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.is_dir()).collect();
    for folder in missing.into_iter().rev() {
        match fs::create_dir(folder) {
            Ok(()) => {
                chown(folder, Some(owner.credentials.uid.as_raw()), Some(owner.credentials.gid.as_raw()))?
            }
            // Another request was quicker.
            Err(_) if folder.is_dir() => {}
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let message = format!("{} is not a directory", folder.display());
                return Err(io::Error::new(ErrorKind::InvalidInput, message));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn walk(connection: &File, root: &Path, depth: u32) -> Result<()> {
    require_folder(root)?;
    let describer = Describer::new();
    let mut out = BufWriter::with_capacity(frame::CHUNK, connection);
    let mut room = MAX_WALKED;
    let mut stack = vec![(root.to_owned(), 0, true)];
    while let Some((path, level, is_folder)) = stack.pop() {
        // An entry may vanish at any moment, and then is just not listed.
        if level > 0
            && let Ok(details) = describer.describe(&path)
        {
            out.write_all(&frame::encode_message(&Reply::Details(details))?)?;
        }
        if is_folder && level < depth {
            let mut entries = match list(&path, room + 1) {
                Err(error) if level > 0 && is_missing(&error) => continue,
                entries => entries.context(format_args!("cannot list {}", path.display()))?,
            };
            room = room.checked_sub(entries.len()).ok_or_else(|| {
                failure(FailureKind::Exhausted, format!("a listing can have at most {MAX_WALKED} entries"))
            })?;
            entries.sort_unstable();
            stack.extend(entries.into_iter().rev().map(|(path, is_folder)| (path, level + 1, is_folder)));
        }
    }
    out.flush()?;
    reply(connection, &Reply::Done)
}

/// Each entry, and whether it is a folder. A link to one is not.
fn list(folder: &Path, most: usize) -> io::Result<Vec<(PathBuf, bool)>> {
    let entry = |entry: fs::DirEntry| (entry.path(), entry.file_type().is_ok_and(|kind| kind.is_dir()));
    fs::read_dir(folder)?.take(most).map(|found| found.map(entry)).collect()
}
