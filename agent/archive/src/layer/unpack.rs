//! Writes a layer or a selection into a tree.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::ErrorKind::{AlreadyExists, DirectoryNotEmpty, NotADirectory, NotFound, ResourceBusy};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use forkling_protocol::frame::CHUNK;
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags, lsetxattr, makedev, mknodat, utimensat,
};
use rustix::io::Errno;

use super::paths::resolve;
use super::{Chmod, Item, Kind, Reader, Tree};
use crate::error::{at, invalid};

const WHITEOUT: &[u8] = b".wh.";
/// Hides all that lower layers have in its folder.
const OPAQUE: &[u8] = b".wh..wh..opq";
/// The bookkeeping of AUFS, in old images.
const RESERVED: &[u8] = b".wh..wh.";

/// What replaces a selection's own owners and permissions.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// User and group.
    pub owner: Option<(u32, u32)>,
    /// The permissions.
    pub mode: Option<Chmod>,
}

/// Applies an image's layer. Whatever is in an item's way is removed, and whiteouts remove more.
pub fn apply(root: &Path, tar: impl Read) -> io::Result<()> {
    let mut unpacker = Unpacker::new(root, Overrides::default());
    let mut tar = Reader::new(tar);
    while let Some(item) = tar.next_item()? {
        unpacker.apply(&item, &mut tar).map_err(|error| at(&Path::new("/").join(&item.path), error))?;
    }
    unpacker.finish()
}

/// Puts a selection at its destination, as [`Placement`](forkling_protocol::Placement) describes it.
pub fn place(root: &Path, destination: &str, overrides: Overrides, tar: impl Read) -> io::Result<()> {
    let mut unpacker = Unpacker::new(root, overrides);
    let mut tar = Reader::new(tar);
    let base = resolve(root, Path::new(destination))?;
    let into_folder = destination.ends_with('/') || destination.ends_with("/.") || root.join(&base).is_dir();
    let mut first = true;
    while let Some(item) = tar.next_item()? {
        let is_destination = item.path.as_os_str().is_empty() || (first && !into_folder);
        let path = if is_destination { base.clone() } else { base.join(&item.path) };
        let placed = unpacker.place(&base, &path, &item, &mut tar);
        placed.map_err(|error| at(&Path::new("/").join(&path), error))?;
        first = false;
    }
    unpacker.finish()
}

/// Makes a folder and its missing parents, for `owner`.
pub fn make_folder(root: &Path, path: &Path, owner: (u32, u32)) -> io::Result<()> {
    Unpacker::new(root, Overrides { owner: Some(owner), mode: None }).folder(path).map(drop)
}

/// Its paths have no links in them, except perhaps as the last name.
struct Unpacker<'a> {
    root: &'a Path,
    overrides: Overrides,
    /// What this layer has brought, with all parents. Whiteouts only hide what lower layers have.
    brought: HashSet<PathBuf>,
    /// The latest folder that was asked for, and where it is. Items come folder by folder.
    latest: Option<(PathBuf, PathBuf)>,
    /// Filling a folder changes its time, so these are set last.
    folder_times: Vec<(PathBuf, (i64, u32))>,
}

impl<'a> Unpacker<'a> {
    fn new(root: &'a Path, overrides: Overrides) -> Self {
        Self { root, overrides, brought: HashSet::new(), latest: None, folder_times: Vec::new() }
    }

    fn apply(&mut self, item: &Item, contents: impl Read) -> io::Result<()> {
        let name = item.path.file_name().unwrap_or_default().as_bytes();
        if name != OPAQUE && item.path.iter().any(|part| part.as_bytes().starts_with(RESERVED)) {
            return Ok(());
        }
        let Some(hidden) = name.strip_prefix(WHITEOUT) else {
            let path = self.prepare(&item.path)?;
            self.create(Path::new(""), &path, item, contents)?;
            for ancestor in path.ancestors() {
                if !self.brought.insert(ancestor.to_owned()) {
                    break;
                }
            }
            return Ok(());
        };
        let folder = resolve(self.root, item.path.parent().unwrap_or(&item.path))?;
        let mut pending = match hidden {
            b"" | b"." | b".." => return Err(invalid("this whiteout names no file")),
            _ if name == OPAQUE => self.inside(&folder)?,
            _ => vec![folder.join(OsStr::from_bytes(hidden))],
        };
        while let Some(path) = pending.pop() {
            if self.brought.contains(&path) {
                pending.extend(self.inside(&path)?);
            } else {
                self.remove(&path)?;
            }
        }
        Ok(())
    }

    fn place(&mut self, base: &Path, path: &Path, item: &Item, contents: impl Read) -> io::Result<()> {
        let mut path = self.prepare(path)?;
        if item.kind == Kind::Folder {
            // The destination keeps its own owner and mode, and a link to a folder stays a link.
            let followed = resolve(self.root, &path)?;
            if self.is_folder(&followed) && (path == base || followed != path) {
                return Ok(());
            }
            let is_free = !self.root.has(&followed) || self.is_folder(&followed);
            ensure!(is_free, "a folder cannot be copied over this file");
            path = self.prepare(&followed)?;
        } else {
            ensure!(!self.is_folder(&path), "a file cannot be copied over this folder");
        }
        self.create(base, &path, item, contents)
    }

    fn is_folder(&self, path: &Path) -> bool {
        fs::symlink_metadata(self.root.join(path)).is_ok_and(|metadata| metadata.is_dir())
    }

    fn inside(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        let names = if self.is_folder(path) { self.root.names(path)? } else { Vec::new() };
        Ok(names.iter().map(|name| path.join(name)).collect())
    }

    /// Makes the parents, and returns the path with their links followed.
    fn prepare(&mut self, path: &Path) -> io::Result<PathBuf> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(PathBuf::new()) };
        Ok(self.folder(parent)?.join(name))
    }

    fn folder(&mut self, path: &Path) -> io::Result<PathBuf> {
        if let Some((_, found)) = self.latest.as_ref().filter(|(asked, _)| asked == path) {
            return Ok(found.clone());
        }
        let found = resolve(self.root, path)?;
        let missing: Vec<_> = found.ancestors().take_while(|folder| !self.is_folder(folder)).collect();
        for folder in missing.iter().rev().map(|folder| self.root.join(folder)) {
            fs::create_dir(&folder).map_err(|error| match error.kind() {
                AlreadyExists => invalid("a file is where a folder is needed"),
                _ => error,
            })?;
            self.overrides.owner.map_or(Ok(()), |(uid, gid)| lchown(&folder, Some(uid), Some(gid)))?;
            fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        }
        self.latest = Some((path.to_owned(), found.clone()));
        Ok(found)
    }

    /// Returns whether it is gone. What has something mounted on it, such as /etc/hosts, cannot go.
    fn remove(&mut self, path: &Path) -> io::Result<bool> {
        let full = self.root.join(path);
        let removed = match fs::symlink_metadata(&full) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(true),
            Ok(metadata) if metadata.is_dir() => {
                for child in self.inside(path)? {
                    self.remove(&child)?;
                }
                fs::remove_dir(&full)
            }
            _ => fs::remove_file(&full),
        };
        self.latest = None;
        match removed {
            Err(error) if matches!(error.kind(), ResourceBusy | DirectoryNotEmpty) => Ok(false),
            removed => removed.map(|()| true),
        }
    }

    /// Hard links name their targets from `base`.
    fn create(&mut self, base: &Path, path: &Path, item: &Item, mut contents: impl Read) -> io::Result<()> {
        let full = self.root.join(path);
        ensure!(!path.as_os_str().is_empty() || item.kind == Kind::Folder, "the root must be a folder");
        let original = match &item.kind {
            Kind::HardLink(target) => Some(self.prepare(&base.join(target))?),
            _ => None,
        };
        if original.as_deref() == Some(path) {
            return Ok(());
        }
        let merges = item.kind == Kind::Folder && self.is_folder(path);
        if !merges && !self.remove(path)? {
            // A file beneath a mount can be rewritten. The agent would undo any other change at boot.
            if !matches!(item.kind, Kind::File { .. }) || self.is_folder(path) {
                return Ok(());
            }
        }
        let node = |kind, device| mknodat(CWD, &full, kind, Mode::RUSR | Mode::WUSR, device);
        match &item.kind {
            Kind::Folder if merges => {}
            Kind::Folder => fs::create_dir(&full)?,
            Kind::File { .. } => {
                let mut file = BufWriter::with_capacity(CHUNK, File::create(&full)?);
                io::copy(&mut contents, &mut file)?;
                file.flush()?;
            }
            Kind::Symlink(target) => symlink(target, &full)?,
            Kind::HardLink(target) => {
                return fs::hard_link(self.root.join(original.unwrap_or_default()), &full).map_err(|error| {
                    io::Error::new(error.kind(), format!("cannot link it to {}: {error}", target.display()))
                });
            }
            Kind::Pipe => node(FileType::Fifo, 0)?,
            &Kind::Device { block, major, minor } => {
                let kind = if block { FileType::BlockDevice } else { FileType::CharacterDevice };
                node(kind, makedev(major, minor))?;
            }
        }
        self.describe(path, item)
    }

    /// In this order, because a change of owner clears set-user-id bits and capabilities.
    fn describe(&mut self, path: &Path, item: &Item) -> io::Result<()> {
        let full = self.root.join(path);
        let (uid, gid) = self.overrides.owner.unwrap_or(item.owner);
        lchown(&full, Some(uid), Some(gid))?;
        if !matches!(item.kind, Kind::Symlink(_)) {
            let changed =
                self.overrides.mode.as_ref().map(|chmod| chmod.apply(item.mode, item.kind == Kind::Folder));
            fs::set_permissions(&full, Permissions::from_mode(changed.unwrap_or(item.mode)))?;
        }
        for (name, value) in &item.xattrs {
            match lsetxattr(&full, name, value, XattrFlags::empty()) {
                // Another system's attribute, or one that links and devices cannot have.
                Ok(()) | Err(Errno::NOTSUP) => {}
                Err(Errno::PERM) if name.starts_with("user.") => {}
                Err(error) => return Err(invalid(format!("cannot set its attribute {name}: {error}"))),
            }
        }
        if item.kind == Kind::Folder {
            self.folder_times.push((path.to_owned(), item.modified));
            return Ok(());
        }
        set_time(&full, item.modified)
    }

    fn finish(self) -> io::Result<()> {
        for (path, time) in &self.folder_times {
            // A later item may have put a link in place of a parent.
            if resolve(self.root, path).is_ok_and(|found| found == *path) && self.is_folder(path) {
                set_time(&self.root.join(path), *time)?;
            }
        }
        Ok(())
    }
}

fn set_time(path: &Path, (seconds, nanos): (i64, u32)) -> io::Result<()> {
    let time = Timespec { tv_sec: seconds, tv_nsec: nanos.into() };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
