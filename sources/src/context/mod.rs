//! Build contexts: a folder as one tar, and from that tar, what each COPY or ADD takes.

mod ignore;
mod select;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use forkling_archive::layer::{Item, Kind, Tree};
use percent_encoding::percent_decode_str;
use reqwest::Url;

use self::ignore::Ignore;
use crate::digest::Digest;
use crate::dockerfile::Copy;
use crate::error::{Context, Result};
use crate::stream::BUFFER;

/// Writes the folder as a plain tar, in a fixed order and owned by root. Links stay links. It leaves
/// out what `DOCKERFILE.dockerignore` names, or without that file, the folder's `.dockerignore`.
pub fn pack(folder: &Path, dockerfile: Option<&Path>, out: impl Write) -> Result<()> {
    ensure!(folder.is_dir(), "the build context {} is not a folder", folder.display());
    let ignore = Ignore::read(folder, dockerfile)?;
    let mut tar = tar::Builder::new(BufWriter::with_capacity(BUFFER, out));
    // Ignored folders on the way to the present path, written only if something in them is kept.
    let mut withheld: Vec<PathBuf> = Vec::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(path) = pending.pop() {
        let cannot = |path: &Path| format!("cannot pack {}", folder.join(path).display());
        withheld.retain(|parent| path.starts_with(parent));
        if !ignore.excludes(&path) {
            for kept in withheld.drain(..).chain([path.clone()]) {
                append(&mut tar, folder, &kept).context(cannot(&kept))?;
            }
        } else if ignore.may_keep_inside(&path) {
            withheld.push(path.clone());
        } else {
            continue;
        }
        if fs::symlink_metadata(folder.join(&path)).context(cannot(&path))?.is_dir() {
            pending
                .extend(folder.names(&path).context(cannot(&path))?.iter().rev().map(|name| path.join(name)));
        }
    }
    tar.into_inner().and_then(|mut out| out.flush()).context("cannot write the build context")
}

/// Leaves out devices, pipes and sockets.
fn append(tar: &mut tar::Builder<impl Write>, folder: &Path, path: &Path) -> io::Result<()> {
    let full = folder.join(path);
    let metadata = fs::symlink_metadata(&full)?;
    let mode = metadata.mode() & 0o7777;
    let modified = (metadata.mtime(), 0);
    let item = |kind| Item { mode, modified, ..Item::new(path, kind) };
    if metadata.is_file() {
        item(Kind::File { bytes: metadata.len() }).write(tar, File::open(&full)?)
    } else if metadata.is_dir() {
        item(Kind::Folder).write(tar, io::empty())
    } else if metadata.is_symlink() {
        item(Kind::Symlink(fs::read_link(&full)?)).write(tar, io::empty())
    } else {
        Ok(())
    }
}

/// Writes a context that holds only `file`, which came from `url`, and returns what `copy` comes to in that context.
pub fn pack_download(file: &Path, url: &str, copy: &Copy, out: impl Write) -> Result<Copy> {
    let last = Url::parse(url).ok().and_then(|url| Some(url.path_segments()?.next_back()?.to_owned()));
    let name = percent_decode_str(&last.unwrap_or_default()).decode_utf8_lossy().into_owned();
    let has_name = !name.contains(['/', '\0']) && !["", ".", ".."].contains(&&*name);
    ensure!(
        has_name || !copy.destination.ends_with('/'),
        "its address names no file, so the destination must"
    );
    let name = if has_name { name } else { "download".to_owned() };
    let write = || {
        let mut tar = tar::Builder::new(BufWriter::with_capacity(BUFFER, out));
        let contents = File::open(file)?;
        let item = Item::new(&name, Kind::File { bytes: contents.metadata()?.len() });
        Item { mode: 0o600, ..item }.write(&mut tar, contents)?;
        tar.into_inner()?.flush()
    };
    write().context("cannot pack the download")?;
    Ok(Copy {
        sources: vec![name],
        inline: Vec::new(),
        unpack: Some(copy.unpack == Some(true)),
        ..copy.clone()
    })
}

/// Writes what an expanded COPY or ADD takes from a context, as the selection that the agent places.
/// The context is a tar, perhaps compressed; it and the result may each unpack to `limit` bytes.
///
/// The digest covers names, contents, links and permissions, but not times. Write to
/// [`std::io::sink`] to get the digest alone.
pub fn select(context: &Path, copy: &Copy, limit: u64, out: impl Write) -> Result<Digest> {
    select::select(context, copy, limit, out).context("cannot copy from the build context")
}
