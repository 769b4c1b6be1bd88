//! Packs what `COPY --from` takes from a tree, leaving out nothing but sockets.

use std::collections::BTreeMap;
use std::collections::hash_map::{Entry, HashMap};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use forkling_protocol::Choice;
use rustix::buffer::spare_capacity;
use rustix::fs::{FileType, lgetxattr, llistxattr, major, minor};
use rustix::io::Errno;

use super::{Chosen, Item, Kind, Tree};
use crate::error::at;

/// Linux's limit on a value, and on a list of names.
const MAX_XATTR: usize = 64 << 10;

/// Writes a selection, as [`ImageRequest::Place`](forkling_protocol::ImageRequest::Place) describes it.
pub fn gather(root: &Path, choice: &Choice, out: impl Write) -> io::Result<()> {
    let chosen = Chosen::new(root, choice)?;
    let mut packer = Packer { root, tar: tar::Builder::new(out), first_names: HashMap::new() };
    if chosen.needs_folder(0) {
        Item::new("", Kind::Folder).write(&mut packer.tar, io::empty())?;
    }
    for source in &chosen.found {
        let name = chosen.name_of(source, root.join(&source.path).is_dir());
        let mut pending = vec![(source.path.clone(), name)];
        while let Some((path, name)) = pending.pop() {
            if chosen.excludes(&name) {
                continue;
            }
            let inside = packer.add(&path, &name).map_err(|error| at(&Path::new("/").join(&path), error))?;
            pending.extend(inside.iter().rev().map(|child| (path.join(child), name.join(child))));
        }
        // A later source may overwrite these names, so it must not link to them.
        packer.first_names.clear();
    }
    packer.tar.finish()
}

struct Packer<'a, W: Write> {
    root: &'a Path,
    tar: tar::Builder<W>,
    /// By device and inode, for files that have several.
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Packer<'_, W> {
    /// Returns the names inside it.
    fn add(&mut self, path: &Path, name: &Path) -> io::Result<Vec<std::ffi::OsString>> {
        let full = self.root.join(path);
        let metadata = fs::symlink_metadata(&full)?;
        let device =
            |block| Kind::Device { block, major: major(metadata.rdev()), minor: minor(metadata.rdev()) };
        let mut kind = match FileType::from_raw_mode(metadata.mode()) {
            FileType::RegularFile => Kind::File { bytes: metadata.len() },
            FileType::Directory => Kind::Folder,
            FileType::Symlink => Kind::Symlink(fs::read_link(&full)?),
            FileType::Fifo => Kind::Pipe,
            FileType::CharacterDevice => device(false),
            FileType::BlockDevice => device(true),
            FileType::Socket | FileType::Unknown => return Ok(Vec::new()),
        };
        if metadata.is_file() && metadata.nlink() > 1 {
            match self.first_names.entry((metadata.dev(), metadata.ino())) {
                Entry::Occupied(first) => kind = Kind::HardLink(first.get().clone()),
                Entry::Vacant(first) => _ = first.insert(name.to_owned()),
            }
        }
        let item = Item {
            path: name.to_owned(),
            kind,
            mode: metadata.mode() & 0o7777,
            owner: (metadata.uid(), metadata.gid()),
            modified: (metadata.mtime(), metadata.mtime_nsec().try_into().unwrap_or(0)),
            xattrs: xattrs(&full)?,
        };
        match item.kind {
            Kind::File { .. } => item.write(&mut self.tar, File::open(&full)?)?,
            _ => item.write(&mut self.tar, io::empty())?,
        }
        if metadata.is_dir() { self.root.names(path) } else { Ok(Vec::new()) }
    }
}

fn xattrs(path: &Path) -> io::Result<BTreeMap<String, Vec<u8>>> {
    let mut names = Vec::with_capacity(MAX_XATTR);
    match llistxattr(path, spare_capacity(&mut names)) {
        Ok(_) | Err(Errno::NOTSUP) => {}
        Err(error) => return Err(error.into()),
    }
    let read = |name: &[u8]| {
        let mut value = Vec::with_capacity(MAX_XATTR);
        lgetxattr(path, name, spare_capacity(&mut value))?;
        Ok((String::from_utf8_lossy(name).into(), value))
    };
    names.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(read).collect()
}
