//! One file of a folder: finding it without leaving the folder, and what is noted of it.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use forkling_protocol::volume::{Attributes, Owner};
use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags, StatxTimestamp, XattrFlags, chmod,
    getxattr, open, openat2, setxattr, statx,
};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::Result;

/// Holds a [`Note`]. Its postcard is part of the home's format.
const ATTRIBUTE: &str = "user.forkling";
pub(crate) const PERMISSIONS: u32 = 0o7777;

/// What a volume says of a file or folder in place of the host's own attributes, which need privileges to set.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Note {
    pub id: u64,
    pub mode: u32,
    pub owner: Option<Owner>,
}

/// A file of any type, as it was when it was found.
pub(crate) struct Entry {
    pub fd: OwnedFd,
    pub status: Statx,
}

/// Refuses what is not one name in a folder.
pub(crate) fn check_name(name: &[u8]) -> Result<&[u8]> {
    let is_name = !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/');
    if is_name { Ok(name) } else { Err(Errno::INVAL) }
}

pub(crate) fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes))
}

impl Entry {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        let status = statx(&fd, c"", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        Ok(Self { fd, status })
    }

    /// What is at `path` beneath `folder`. A link is found only at the end, and as itself.
    pub fn beneath(folder: impl AsFd, path: &[u8]) -> Result<Self> {
        let path = if path.is_empty() { b"." } else { path };
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Self::new(openat2(
            folder,
            path,
            flags,
            Mode::empty(),
            ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
        )?)
    }

    pub fn child(&self, name: &[u8]) -> Result<Self> {
        Self::beneath(&self.fd, check_name(name)?)
    }

    /// The file that `fd` has open.
    pub fn of(fd: impl AsFd) -> Result<Self> {
        Self::new(rustix::io::fcntl_dupfd_cloexec(fd, 0)?)
    }

    /// The same file as it is now.
    pub fn again(&self) -> Result<Self> {
        Self::of(&self.fd)
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.status.stx_mode.into())
    }

    /// A path that leads to this very file. It must not be used for a link, which would be followed.
    pub fn alias(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }

    pub fn is_plain(&self) -> bool {
        matches!(self.kind(), FileType::RegularFile | FileType::Directory)
    }

    /// Opens a file or a folder. A device, a pipe or a socket would lead into the host.
    pub fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        if !self.is_plain() {
            return Err(Errno::PERM);
        }
        open(self.alias(), flags | OFlags::CLOEXEC, Mode::empty())
    }

    /// A folder's names, in order.
    pub fn names(&self) -> Result<Vec<Vec<u8>>> {
        let mut names = Vec::new();
        for entry in Dir::new(self.open(OFlags::RDONLY | OFlags::DIRECTORY)?)? {
            names.extend(check_name(entry?.file_name().to_bytes()).map(<[u8]>::to_vec));
        }
        names.sort_unstable();
        Ok(names)
    }

    /// Inode numbers are reused at once, and the time of birth tells their files apart.
    fn host_id(&self) -> u64 {
        let Statx { stx_ino, stx_btime: born, .. } = self.status;
        let bytes = [stx_ino, born.tv_sec.cast_unsigned(), born.tv_nsec.into()].map(u64::to_le_bytes);
        let hash = blake3::hash(bytes.as_flattened());
        u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
    }

    /// The id for a file that was made just now.
    pub fn new_id(&self) -> Result<u64> {
        let has_birth = StatxFlags::from_bits_retain(self.status.stx_mask).contains(StatxFlags::BTIME);
        if has_birth { Ok(self.host_id()) } else { random() }
    }

    /// What the host itself says.
    pub fn host_note(&self) -> Note {
        Note { id: self.host_id(), mode: u32::from(self.status.stx_mode) & PERMISSIONS, owner: None }
    }

    /// A link, and a file that was put there from outside, have only the host's.
    pub fn note(&self) -> Note {
        let mut bytes = [0; 64];
        let len = if self.is_plain() { getxattr(self.alias(), ATTRIBUTE, &mut bytes).ok() } else { None };
        len.and_then(|len| postcard::from_bytes(&bytes[..len]).ok()).unwrap_or_else(|| self.host_note())
    }

    /// The host's own permissions follow as far as they safely can, for file systems without extended attributes.
    pub fn set_note(&self, note: Note) -> Result<()> {
        chmod(self.alias(), self.mode_for_volume(note.mode))?;
        let bytes = postcard::to_stdvec(&note).expect("plain data always encodes");
        match setxattr(self.alias(), ATTRIBUTE, &bytes, XattrFlags::empty()) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            other => other,
        }
    }

    fn mode_for_volume(&self, mode: u32) -> Mode {
        let own = if self.kind() == FileType::Directory { 0o700 } else { 0o600 };
        Mode::from_raw_mode(mode & 0o777 | own)
    }

    pub fn attributes(&self, Note { id, mode, owner }: Note) -> Attributes {
        let status = &self.status;
        let time = |time: StatxTimestamp| (time.tv_sec, time.tv_nsec);
        Attributes {
            id,
            mode: u32::from(status.stx_mode) & !PERMISSIONS | mode & PERMISSIONS,
            owner,
            size: status.stx_size,
            links: status.stx_nlink,
            times: [status.stx_atime, status.stx_mtime, status.stx_ctime].map(time),
        }
    }

    /// Gives `visit` all that is beneath this folder, with its path, and folders before their contents. It enters those
    /// for which `visit` says so. What goes or moves meanwhile is passed over, as is what lies too deep for a path.
    pub fn walk(&self, mut visit: impl FnMut(&[u8], &Self) -> Result<bool>) -> Result<()> {
        let unless_gone = |found: Result<Self>| match found {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => Ok(None),
            other => other.map(Some),
        };
        let mut waiting = vec![Vec::new()];
        while let Some(path) = waiting.pop() {
            let folder = unless_gone(Self::beneath(&self.fd, &path))?;
            let Some(folder) = folder.filter(|found| found.kind() == FileType::Directory) else { continue };
            for name in folder.names()? {
                let Some(entry) = unless_gone(folder.child(&name))? else { continue };
                let path = if path.is_empty() { name } else { [&path[..], &name].join(&b'/') };
                if visit(&path, &entry)? && entry.kind() == FileType::Directory {
                    waiting.push(path);
                }
            }
        }
        Ok(())
    }
}
