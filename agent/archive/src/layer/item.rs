//! One entry of a tar, and how it is written.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

pub(super) const XATTR_PREFIX: &str = "SCHILY.xattr.";

/// A file, folder, link or device, without its contents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    /// From the archive's root, for which it is empty. One that was read has no `.` or `..`.
    pub path: PathBuf,
    /// Which of those it is.
    pub kind: Kind,
    /// The permissions, with the set-id and sticky bits.
    pub mode: u32,
    /// User and group.
    pub owner: (u32, u32),
    /// Seconds and nanoseconds.
    pub modified: (i64, u32),
    /// Extended attributes, by name.
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

/// The type of an [`Item`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A regular file.
    File {
        /// Its length.
        bytes: u64,
    },
    /// A directory.
    Folder,
    /// A symbolic link to this target.
    Symlink(PathBuf),
    /// Another name for this earlier item.
    HardLink(PathBuf),
    /// A device node.
    Device {
        /// Whether it is a block device, as opposed to a character device.
        block: bool,
        /// The driver's number.
        major: u32,
        /// The device's number for that driver.
        minor: u32,
    },
    /// A named pipe.
    Pipe,
}

impl Item {
    /// Root's, with the usual permissions.
    pub fn new(path: impl Into<PathBuf>, kind: Kind) -> Self {
        let mode = if kind == Kind::Folder { 0o755 } else { 0o644 };
        Self { path: path.into(), kind, mode, owner: (0, 0), modified: (0, 0), xattrs: BTreeMap::new() }
    }

    /// Appends it, with `contents` if it is a file.
    pub fn write(&self, tar: &mut Builder<impl Write>, contents: impl Read) -> io::Result<()> {
        let mut header = Header::new_gnu();
        let mut extensions = Vec::new();
        let mut set_name = |key: &str, field: &mut [u8; 100], name: &Path| {
            let name = name.as_os_str().as_bytes();
            let fitting = name.len().min(field.len());
            field[..fitting].copy_from_slice(&name[..fitting]);
            extensions.extend((fitting < name.len()).then(|| (key.to_owned(), name.to_vec())));
        };
        let path = if self.path.as_os_str().is_empty() { Path::new(".") } else { &self.path };
        set_name("path", &mut header.as_old_mut().name, path);
        if let Kind::Symlink(target) | Kind::HardLink(target) = &self.kind {
            set_name("linkpath", &mut header.as_old_mut().linkname, target);
        }
        let (kind, size) = match self.kind {
            Kind::File { bytes } => (EntryType::Regular, bytes),
            Kind::Folder => (EntryType::Directory, 0),
            Kind::Symlink(_) => (EntryType::Symlink, 0),
            Kind::HardLink(_) => (EntryType::Link, 0),
            Kind::Pipe => (EntryType::Fifo, 0),
            Kind::Device { block, major, minor } => {
                header.set_device_major(major)?;
                header.set_device_minor(minor)?;
                (if block { EntryType::Block } else { EntryType::Char }, 0)
            }
        };
        let (seconds, nanos) = self.modified;
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(self.mode);
        header.set_uid(self.owner.0.into());
        header.set_gid(self.owner.1.into());
        header.set_mtime(seconds.try_into().unwrap_or(0));
        header.set_cksum();
        extensions.extend((nanos > 0).then(|| ("mtime".to_owned(), format!("{seconds}.{nanos:09}").into())));
        let xattrs = self.xattrs.iter().map(|(name, value)| (format!("{XATTR_PREFIX}{name}"), value.clone()));
        extensions.extend(xattrs);
        tar.append_pax_extensions(extensions.iter().map(|(key, value)| (key.as_str(), value.as_slice())))?;

        let mut contents = contents.take(size);
        tar.append(&header, &mut contents)?;
        ensure!(contents.limit() == 0, "{} shrank while it was read", path.display());
        Ok(())
    }
}
