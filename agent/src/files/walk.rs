//! Lists what is beneath a folder.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use forkling_protocol::{FailureKind, Reply, frame};

use super::details::Describer;
use super::paths::{is_missing, require_folder};
use crate::connection::reply;
use crate::failure::{Context, Result, failure};

/// Bounds the names that a walk holds in order to sort them.
const MAX_WALKED: usize = 100_000;

pub fn walk(connection: &File, root: &Path, depth: u32) -> Result<()> {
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
