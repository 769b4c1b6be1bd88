//! Extracts a hostile tar stream.
//!
//! Every entry is made by one plain name inside a folder that this same run opened without
//! following links, so no name or link in the stream can lead outside the destination.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, Timespec, Timestamps, fchmod, futimens, mkdirat, openat, utimensat};
use rustix::io::Errno;
use tar::{Archive, EntryType, Header};

use super::replace::{open_folder, replace_file, replace_link, split, write_file};
use super::{KEPT_MODE, ROOT, is_plain_name};
use crate::error::{at, invalid};

const MAX_PATH: u64 = 4096;
const STRAY: &str = "the archive holds an entry outside the folder being copied";

/// Copies to `destination`, or if that is a folder, into it under `name`. Reads `stream` to its end.
pub fn unpack(stream: impl Read, destination: &Path, name: Option<&str>) -> io::Result<()> {
    let is_plain = name.is_none_or(|name| is_plain_name(name.as_bytes()));
    ensure!(is_plain, "the name of the copy is not a plain file name");
    let inside = destination.is_dir().then(|| name.unwrap_or("."));
    let mut tree = Tree { destination, inside, open: Vec::new(), started: false };
    let mut archive = Archive::new(stream);
    let mut long_name = None;
    let mut long_link = None;
    // Raw, because the library would read a long name of any size into memory.
    for entry in archive.entries()?.raw(true) {
        let mut entry = entry?;
        let header = entry.header().clone();
        match header.entry_type() {
            EntryType::GNULongName => long_name = Some(read_text(&mut entry)?),
            EntryType::GNULongLink => long_link = Some(read_text(&mut entry)?),
            _ => {
                let path = long_name.take().unwrap_or_else(|| header.path_bytes().into_owned());
                let link = long_link.take().or_else(|| header.link_name_bytes().map(Into::into));
                let added = tree.add(&path, &link.unwrap_or_default(), &header, &mut entry);
                added.map_err(|error| at(&tree.shown(&path), error))?;
            }
        }
    }
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    ensure!(tree.started, "the archive is empty");
    tree.open.into_iter().rev().try_for_each(Folder::close)
}

struct Tree<'a> {
    destination: &'a Path,
    /// The root's name inside the destination, if that is a folder.
    inside: Option<&'a str>,
    /// The folders from the root down to the latest entry.
    open: Vec<Folder>,
    started: bool,
}

impl Tree<'_> {
    fn add(&mut self, path: &[u8], link: &[u8], header: &Header, data: impl Read) -> io::Result<()> {
        let path = path.strip_suffix(b"/").unwrap_or(path);
        if !std::mem::replace(&mut self.started, true) {
            return self.add_root(path, header, data);
        }
        let cut = path.iter().rposition(|&byte| byte == b'/').ok_or_else(|| invalid(STRAY))?;
        let parent = &path[..cut];
        let name = &path[cut + 1..];
        while let Some(folder) = self.open.pop_if(|folder| folder.path != parent) {
            folder.close()?;
        }
        let folder =
            self.open.last().filter(|_| is_plain_name(name)).ok_or_else(|| invalid(STRAY))?.fd.as_fd();
        let name = OsStr::from_bytes(name);
        match header.entry_type() {
            EntryType::Regular => replace_file(folder, name, header.mode()?, |file| fill(file, header, data)),
            EntryType::Directory => Folder::enter(folder, name, path, header).map(|new| self.open.push(new)),
            EntryType::Symlink => {
                replace_link(folder, name, link)?;
                Ok(utimensat(folder, name, &times(header)?, AtFlags::SYMLINK_NOFOLLOW)?)
            }
            _ => Err(invalid("the archive holds something other than a file, a folder or a symbolic link")),
        }
    }

    fn add_root(&mut self, path: &[u8], header: &Header, data: impl Read) -> io::Result<()> {
        ensure!(path == ROOT.as_bytes(), "{STRAY}");
        let place = || match self.inside {
            Some(name) => Ok((open_folder(self.destination)?, name.into())),
            None => split(self.destination),
        };
        match header.entry_type() {
            // Only a path that the user spelled out in full may lead through a link.
            EntryType::Regular if self.inside.is_none() => {
                write_file(self.destination, Some(header.mode()?), |file| fill(file, header, data))
            }
            EntryType::Regular => {
                let (folder, name) = place()?;
                replace_file(folder.as_fd(), &name, header.mode()?, |file| fill(file, header, data))
            }
            EntryType::Directory => {
                let (folder, name) = place()?;
                Folder::enter(folder.as_fd(), &name, path, header).map(|new| self.open.push(new))
            }
            _ => Err(invalid("the archive starts with neither a file nor a folder")),
        }
    }

    /// Where an entry was meant to go, for messages only.
    fn shown(&self, path: &[u8]) -> PathBuf {
        let mut shown = self.destination.to_owned();
        shown.extend(self.inside);
        shown.as_mut_os_string().push(OsStr::from_bytes(path.strip_prefix(ROOT.as_bytes()).unwrap_or(b"")));
        shown
    }
}

struct Folder {
    fd: OwnedFd,
    path: Vec<u8>,
    /// Applied once the folder is filled. One that was already there keeps its own.
    attributes: Option<(Mode, Timestamps)>,
}

impl Folder {
    fn enter(parent: BorrowedFd<'_>, name: &OsStr, path: &[u8], header: &Header) -> io::Result<Self> {
        let attributes = (Mode::from_raw_mode(header.mode()? & KEPT_MODE), times(header)?);
        let attributes = match mkdirat(parent, name, Mode::RWXU) {
            Ok(()) => Some(attributes),
            Err(Errno::EXIST) => None,
            Err(error) => return Err(error.into()),
        };
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(Self { fd: openat(parent, name, flags, Mode::empty())?, path: path.to_owned(), attributes })
    }

    fn close(self) -> io::Result<()> {
        if let Some((mode, times)) = self.attributes {
            fchmod(&self.fd, mode)?;
            futimens(&self.fd, &times)?;
        }
        Ok(())
    }
}

fn fill(file: &mut File, header: &Header, data: impl Read) -> io::Result<()> {
    let mut data = io::BufReader::with_capacity(forkling_protocol::frame::CHUNK, data);
    ensure!(io::copy(&mut data, file)? == header.entry_size()?, "the archive ends inside this file");
    if file.metadata()?.is_file() {
        futimens(file, &times(header)?)?;
    }
    Ok(())
}

fn times(header: &Header) -> io::Result<Timestamps> {
    let time = Timespec { tv_sec: header.mtime()?.try_into().unwrap_or(0), tv_nsec: 0 };
    Ok(Timestamps { last_access: time, last_modification: time })
}

fn read_text(entry: impl Read) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    entry.take(MAX_PATH + 1).read_to_end(&mut text)?;
    ensure!(text.len() as u64 <= MAX_PATH, "a name in the archive is too long");
    text.pop_if(|last| *last == 0);
    Ok(text)
}
