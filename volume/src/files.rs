//! A folder's files by path, for callers other than guests.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use forkling_protocol::volume::{Attributes, NewNode, Owner, Update};
use rustix::fs::{FileType, OFlags, RenameFlags, fsync, readlinkat};
use rustix::io::Errno;

use crate::Result;
use crate::entry::{Entry, random};
use crate::folder::Folder;

const NOTHING_OPEN: (&str, &[u64]) = ("", &[]);
/// The account `user`, where only half of an owner is given.
const USUAL_OWNER: Owner = Owner { uid: 1000, gid: 1000 };
const MAX_LISTED: usize = 100_000;

/// Paths start at the top folder, with or without a slash. No link is followed.
#[derive(Clone)]
pub struct Files(pub Arc<Folder>);

/// Describes a file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// With a slash at its start.
    pub path: String,
    /// What `stat` gives.
    pub attributes: Attributes,
    /// Where a link leads.
    pub target: Option<String>,
}

/// What is left out stays as it is, or is the default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Permissions {
    /// The user's number.
    pub uid: Option<u32>,
    /// The group's.
    pub gid: Option<u32>,
    /// As `chmod` takes it.
    pub mode: Option<u32>,
}

impl Permissions {
    fn owner(self, old: Option<Owner>) -> Option<Owner> {
        let Owner { uid, gid } = old.unwrap_or(USUAL_OWNER);
        let owner = Owner { uid: self.uid.unwrap_or(uid), gid: self.gid.unwrap_or(gid) };
        self.uid.or(self.gid).map(|_| owner).or(old)
    }
}

/// A file on its way in. Nobody sees it until it is finished, and dropping it leaves nothing.
pub struct Upload {
    files: Files,
    /// Its folder among the unlinked files, which a crash leaves to be collected.
    holder: String,
    folder: Entry,
    file: OwnedFd,
    path: Vec<String>,
    force: bool,
}

const UPLOADED: &[u8] = b"upload";

/// `..` is taken by its spelling, and stops at the top.
fn components(path: &str) -> Vec<String> {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop(),
            name => parts.push(name.to_owned()),
        }
    }
    parts
}

fn sync(entry: &Entry) -> Result<()> {
    fsync(entry.open(OFlags::RDONLY)?)
}

impl Files {
    fn find(&self, path: &[String]) -> Result<Entry> {
        Entry::beneath(&self.0.top.fd, path.join("/").as_bytes())
    }

    fn description(&self, path: String, entry: &Entry) -> Result<Description> {
        let target = (entry.kind() == FileType::Symlink).then(|| readlinkat(&entry.fd, c"", Vec::new()));
        let target = target.transpose()?.map(|target| target.to_string_lossy().into_owned());
        Ok(Description { path: format!("/{path}"), attributes: self.0.attributes(entry), target })
    }

    /// Describes a file.
    pub fn describe(&self, path: &str) -> Result<Description> {
        let path = components(path);
        self.description(path.join("/"), &self.find(&path)?)
    }

    /// What is in a folder, down to `depth` levels, in the order of their paths. Over 100,000 give `E2BIG`.
    pub fn list(&self, path: &str, depth: usize) -> Result<Vec<Description>> {
        let path = components(path);
        let folder = self.find(&path)?;
        if folder.kind() != FileType::Directory {
            return Err(Errno::NOTDIR);
        }
        let mut found = Vec::new();
        folder.walk(|below, entry| {
            let below = String::from_utf8_lossy(below).into_owned();
            let level = below.split('/').count();
            found.push(self.description([&path[..], &[below]].concat().join("/"), entry)?);
            if found.len() > MAX_LISTED { Err(Errno::TOOBIG) } else { Ok(level < depth) }
        })?;
        found.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(found)
    }

    /// Opens a file for reading.
    pub fn read(&self, path: &str) -> Result<File> {
        let entry = self.find(&components(path))?;
        match entry.kind() {
            FileType::Directory => Err(Errno::ISDIR),
            FileType::Symlink => Err(Errno::LOOP),
            _ => entry.open(OFlags::RDONLY).map(File::from),
        }
    }

    /// Changes a file's owner or mode.
    pub fn set_permissions(&self, path: &str, permissions: Permissions) -> Result<Description> {
        let entry = self.find(&components(path))?;
        let owner = permissions.owner(self.0.note(&entry).owner);
        self.0.update(&entry, Update { mode: permissions.mode, owner, ..Update::default() })?;
        self.describe(path)
    }

    fn make_one(&self, above: &Entry, name: &str, permissions: Permissions) -> Result<Entry> {
        let mode = permissions.mode.unwrap_or(0o755);
        let (made, _) =
            self.0.create((above, name.as_bytes()), &NewNode::Folder, mode, permissions.owner(None))?;
        sync(above).map(|()| made)
    }

    fn make_all(&self, path: &[String], permissions: Permissions) -> Result<Entry> {
        path.iter().try_fold(self.0.top.again()?, |above, name| {
            match self.make_one(&above, name, permissions) {
                Err(Errno::EXIST | Errno::NOSPC) if above.child(name.as_bytes()).is_ok() => {
                    above.child(name.as_bytes())
                }
                made => made,
            }
        })
    }

    /// Makes a folder. With `force`, so are those above it, and it may exist.
    pub fn make_folder(&self, path: &str, permissions: Permissions, force: bool) -> Result<Description> {
        let parts = components(path);
        let made = match parts.split_last() {
            _ if force => self.make_all(&parts, permissions)?,
            Some((name, above)) => self.make_one(&self.find(above)?, name, permissions)?,
            None => return Err(Errno::EXIST),
        };
        if made.kind() == FileType::Directory { self.describe(path) } else { Err(Errno::EXIST) }
    }

    /// Removes a file, or a folder with all that is in it.
    pub fn remove(&self, path: &str) -> Result<()> {
        let path = components(path);
        let (name, above) = path.split_last().ok_or(Errno::INVAL)?;
        let above = self.find(above)?;
        let mut doomed = vec![(name.as_bytes().to_vec(), above.child(name.as_bytes())?.kind())];
        self.find(&path)?
            .walk(|below, entry| {
                doomed.push(([name.as_bytes(), below].join(&b'/'), entry.kind()));
                Ok(true)
            })
            .or_else(|error| if doomed[0].1 == FileType::Directory { Err(error) } else { Ok(()) })?;
        for (path, kind) in doomed.iter().rev() {
            let start = path.iter().rposition(|byte| *byte == b'/');
            let folder = Entry::beneath(&above.fd, &path[..start.unwrap_or(0)])?;
            let name = &path[start.map_or(0, |slash| slash + 1)..];
            self.0.remove((&folder, name), *kind == FileType::Directory, NOTHING_OPEN)?;
        }
        sync(&above)
    }

    /// Begins a new file in a volume. With `force`, it replaces what is there, and the folders above it are made.
    pub fn write(&self, path: &str, permissions: Permissions, force: bool) -> Result<Upload> {
        let path = components(path);
        let (name, above) = path.split_last().ok_or(Errno::ISDIR)?;
        let above = if force {
            self.make_all(above, Permissions { mode: None, ..permissions })?
        } else {
            self.find(above)?
        };
        match above.child(name.as_bytes()).map(|entry| entry.kind()) {
            Ok(FileType::Directory) => return Err(Errno::ISDIR),
            Ok(_) if !force => return Err(Errno::EXIST),
            Ok(_) | Err(Errno::NOENT) => {}
            Err(other) => return Err(other),
        }
        let unlinked = self.0.unlinked().ok_or(Errno::OPNOTSUPP)?;
        let holder = format!("upload-{:016x}", random()?);
        let folder = unlinked.make_folder(&holder, &mut unlinked.space.lock())?;
        let mode = permissions.mode.unwrap_or(0o644);
        let made = self.0.create((&folder, UPLOADED), &NewNode::File, mode, permissions.owner(None));
        let file =
            made.and_then(|(_, file)| file.ok_or(Errno::IO)).inspect_err(|_| _ = unlinked.forget(&holder))?;
        Ok(Upload { files: self.clone(), holder, folder, file, path, force })
    }
}

impl Upload {
    /// Puts the file in its place, durably.
    pub fn finish(self) -> Result<Description> {
        let (name, above) = self.path.split_last().expect("its path was checked");
        let above = self.files.find(above)?;
        fsync(&self.file)?;
        let (from, to) = ((&self.folder, UPLOADED), (&above, name.as_bytes()));
        let folder = &self.files.0;
        match folder.rename(
            from,
            to,
            if self.force { 0 } else { RenameFlags::NOREPLACE.bits() },
            NOTHING_OPEN,
        ) {
            // Network file systems lack the flag, and a link cannot replace either.
            Err(Errno::INVAL) => folder.link(from, to)?,
            moved => moved?,
        }
        sync(&above)?;
        self.files.describe(&self.path.join("/"))
    }
}

impl Write for Upload {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.files.0.write(&self.file, None, data)?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let _ = self.files.0.unlinked().map(|unlinked| unlinked.forget(&self.holder));
    }
}
