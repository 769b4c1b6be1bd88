//! The table of contents of a tar, so that its members can be read by name without unpacking it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use forkling_archive::invalid;
use forkling_archive::layer::{Item, Kind, Reader, Tree};

use crate::stream::Stream;

/// Roughly the memory that a table may take: enough for over a million members.
const MAX_TABLE_BYTES: usize = 512 << 20;

#[derive(Clone)]
pub struct Member {
    /// A hard link becomes a copy of its target, if the tar has that.
    pub item: Item,
    /// Of the contents, in the plain tar.
    pub offset: u64,
}

pub struct Archive {
    pub path: PathBuf,
    pub limit: u64,
    /// With every parent, even if the tar leaves it out.
    members: BTreeMap<PathBuf, Member>,
}

impl Archive {
    /// The table ends early with the first item for which `is_enough`.
    pub fn open(path: &Path, limit: u64, is_enough: impl Fn(&Item) -> bool) -> io::Result<Self> {
        let mut tar = Reader::skipping(Stream::open(path, limit)?, Stream::skip);
        let mut archive = Self { path: path.to_owned(), limit, members: BTreeMap::new() };
        let mut footprint = 0;
        while let Some(item) = tar.next_item()? {
            let last = is_enough(&item);
            let mut member = Member { item, offset: tar.position() };
            if let Kind::HardLink(target) = &member.item.kind
                && let Some(Member { item, offset }) = archive.members.get(target).cloned()
            {
                member = Member { item: Item { path: member.item.path, ..item }, offset };
            }
            let missing = member.item.path.ancestors().skip(1).take_while(|parent| !archive.has(parent));
            let parents: Vec<_> =
                missing.map(|path| Member { item: Item::new(path, Kind::Folder), offset: 0 }).collect();
            for member in parents.into_iter().chain([member]) {
                footprint += member.footprint();
                archive.members.insert(member.item.path.clone(), member);
            }
            if footprint > MAX_TABLE_BYTES {
                return Err(invalid("the archive has too many entries"));
            }
            if last {
                break;
            }
        }
        Ok(archive)
    }

    pub fn get(&self, path: &Path) -> Option<&Member> {
        self.members.get(path)
    }

    /// The member and all that is inside it, each folder before its contents.
    pub fn under<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Member> {
        let members = self.members.range(path.to_owned()..).map(|(_, member)| member);
        members.take_while(move |member| member.item.path.starts_with(path))
    }
}

impl Member {
    fn footprint(&self) -> usize {
        let xattrs: usize = self.item.xattrs.iter().map(|(name, value)| 64 + name.len() + value.len()).sum();
        let target = match &self.item.kind {
            Kind::Symlink(target) | Kind::HardLink(target) => target.as_os_str().len(),
            _ => 0,
        };
        size_of::<(PathBuf, Self)>() + 2 * self.item.path.as_os_str().len() + target + xattrs
    }
}

impl Tree for Archive {
    fn has(&self, path: &Path) -> bool {
        self.members.contains_key(path)
    }

    fn link_target(&self, path: &Path) -> Option<PathBuf> {
        match &self.get(path)?.item.kind {
            Kind::Symlink(target) => Some(target.clone()),
            _ => None,
        }
    }

    fn names(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let children =
            self.under(path).map(|member| &member.item.path).filter(|child| child.parent() == Some(path));
        Ok(children.filter_map(|child| Some(child.file_name()?.to_owned())).collect())
    }
}

/// Reads members, quickest in the order of their offsets: going back means opening the tar anew.
pub struct Cursor<'a> {
    archive: &'a Archive,
    stream: Stream,
    position: u64,
}

impl<'a> Cursor<'a> {
    pub fn new(archive: &'a Archive) -> io::Result<Self> {
        Ok(Self { archive, stream: Stream::open(&archive.path, archive.limit)?, position: 0 })
    }

    pub fn contents(&mut self, member: &Member) -> io::Result<impl Read + Send> {
        let Kind::File { bytes } = member.item.kind else { return Ok(self.take(0)) };
        if member.offset < self.position {
            *self = Self::new(self.archive)?;
        }
        self.stream.skip(member.offset - self.position)?;
        self.position = member.offset;
        Ok(self.take(bytes))
    }
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        self.position += length as u64;
        Ok(length)
    }
}
