//! Puts a file in place only once all of it has arrived.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, fchmod, openat, renameat, statat, symlinkat, unlinkat};
use rustix::io::Errno;

const MAX_LINKS: usize = 40;

/// Writes the file at `path`, through a link if it is one. Without a `mode`, an old file's is kept.
pub fn write_file(
    path: &Path,
    mode: Option<u32>,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) || leads_into_the_kernel(path) {
        // Such as /dev/null, or /dev/stdout when it stands for an open file: never to be replaced.
        return fill(&mut File::options().write(true).truncate(true).open(path)?);
    }
    if path.as_os_str().as_bytes().ends_with(b"/") {
        return Err(Errno::NOTDIR.into());
    }
    let (folder, name) = if path.is_symlink() { split(&fs::canonicalize(path)?)? } else { split(path)? };
    replace_file(folder.as_fd(), &name, mode.or(old.map(|old| old.mode())).unwrap_or(0o644), fill)
}

/// Whether the path, or a link on the way to its file, lies in /proc or /sys.
fn leads_into_the_kernel(path: &Path) -> bool {
    let next = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path.to_owned()), next).take(MAX_LINKS).any(|step| {
        let folder = step.parent().and_then(|folder| fs::canonicalize(folder).ok());
        folder.is_some_and(|folder| folder.starts_with("/proc") || folder.starts_with("/sys"))
    })
}

/// Opens the folder that holds `path`, and returns it with the name inside it.
pub(super) fn split(path: &Path) -> io::Result<(OwnedFd, OsString)> {
    let name = path.file_name().ok_or(Errno::NOENT)?;
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    Ok((open_folder(parent.unwrap_or(Path::new(".")))?, name.to_owned()))
}

pub(super) fn open_folder(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

/// Replaces whatever `name` is, short of a folder, and never follows it.
pub(super) fn replace_file(
    folder: BorrowedFd<'_>,
    name: &OsStr,
    mode: u32,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let draft = Draft::new(folder);
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(openat(folder, &draft.name, flags, Mode::RUSR | Mode::WUSR)?);
    fill(&mut file)?;
    if let Ok(old) = statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)
        && FileType::from_raw_mode(old.st_mode) == FileType::RegularFile
    {
        // Only root may give a file away; for anyone else it becomes their own.
        let _ = fchown(&file, Some(old.st_uid), Some(old.st_gid));
    }
    fchmod(&file, Mode::from_raw_mode(mode & super::KEPT_MODE))?;
    match renameat(folder, &draft.name, folder, name) {
        // A mount point, such as a container's /etc/hosts, can only be rewritten in place.
        Err(Errno::BUSY) => {
            let flags = OFlags::WRONLY | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            file.rewind()?;
            io::copy(&mut file, &mut File::from(openat(folder, name, flags, Mode::empty())?)).map(drop)
        }
        result => Ok(result?),
    }
}

pub(super) fn replace_link(folder: BorrowedFd<'_>, name: &OsStr, target: &[u8]) -> io::Result<()> {
    let draft = Draft::new(folder);
    symlinkat(target, folder, &draft.name)?;
    Ok(renameat(folder, &draft.name, folder, name)?)
}

/// A temporary name, removed on drop if it is still there.
struct Draft<'a> {
    folder: BorrowedFd<'a>,
    name: String,
}

impl<'a> Draft<'a> {
    fn new(folder: BorrowedFd<'a>) -> Self {
        Self { folder, name: format!(".forkling-{:016x}", RandomState::new().hash_one(())) }
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        let _ = unlinkat(self.folder, &self.name, AtFlags::empty());
    }
}
