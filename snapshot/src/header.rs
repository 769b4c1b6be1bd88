//! The fixed header that every stored file opens with, and the checksummed table that follows it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::path::Path;

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Doing, Error, Result};

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    table_len: U32,
    id: [u8; 16],
    /// BLAKE3 of the table.
    checksum: [u8; 32],
}

pub(crate) const HEADER_LEN: usize = size_of::<Header>();

/// Over twice the index of a 1 TiB layer. A file's length is no limit, since holes cost nothing.
const MAX_TABLE: u32 = 1 << 30;

pub(crate) struct Format {
    pub name: &'static str,
    pub magic: [u8; 8],
    /// Those that are read. The last is written.
    pub versions: RangeInclusive<u32>,
}

impl Format {
    pub fn encode(&self, id: [u8; 16], table: &[u8]) -> io::Result<Vec<u8>> {
        let len = u32::try_from(table.len()).ok().filter(|len| *len <= MAX_TABLE);
        let table_len =
            len.ok_or_else(|| io::Error::other(format!("the {} is too large", self.name)))?.into();
        let checksum = blake3::hash(table).into();
        let version = U32::new(*self.versions.end());
        let header = Header { magic: self.magic, version, table_len, id, checksum };
        Ok([header.as_bytes(), table].concat())
    }

    pub fn write(&self, file: &File, path: &Path, id: [u8; 16], table: &[u8]) -> Result<()> {
        self.encode(id, table).and_then(|bytes| file.write_all_at(&bytes, 0)).on_file("write", path)
    }

    fn header(&self, bytes: &[u8], path: &Path, id: [u8; 16]) -> Result<Header> {
        let (header, _) = Header::read_from_prefix(bytes).map_err(|_| Error::cut_short(path))?;
        let has_magic = header.magic == self.magic;
        ensure!(has_magic, Error::damaged(path, format!("it does not start like a {}", self.name)));
        let found = header.version.get();
        if !self.versions.contains(&found) {
            return Err(Error::UnknownVersion { path: path.to_owned(), found, known: *self.versions.end() });
        }
        ensure!(header.id == id, Error::damaged(path, format!("it holds another {}", self.name)));
        ensure!(header.table_len.get() <= MAX_TABLE, Error::damaged(path, "its table is too large"));
        Ok(header)
    }

    /// The file's header and table, for [`Self::decode`].
    pub fn read(&self, file: &File, path: &Path, id: [u8; 16]) -> Result<Vec<u8>> {
        let mut start = [0; HEADER_LEN];
        read_at(file, path, &mut start, 0)?;
        let len = self.header(&start, path, id)?.table_len.get();
        ensure!(u64::from(len) <= file.metadata().on_file("read", path)?.len(), Error::cut_short(path));
        let mut bytes = vec![0; HEADER_LEN + len as usize];
        read_at(file, path, &mut bytes, 0)?;
        Ok(bytes)
    }

    /// Returns the version and the table, once that is known to be whole, of this format, and about `id`.
    pub fn decode<'a>(&self, bytes: &'a [u8], path: &Path, id: [u8; 16]) -> Result<(u32, &'a [u8])> {
        let header = self.header(bytes, path, id)?;
        let table = bytes[HEADER_LEN..].get(..header.table_len.get() as usize);
        let table = table.ok_or_else(|| Error::cut_short(path))?;
        let is_sound = blake3::hash(table) == header.checksum;
        ensure!(is_sound, Error::damaged(path, "its table does not match its checksum"));
        Ok((header.version.get(), table))
    }
}

pub(crate) fn read_at(file: &File, path: &Path, bytes: &mut [u8], offset: u64) -> Result<()> {
    match file.read_exact_at(bytes, offset) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(Error::cut_short(path)),
        other => other.on_file("read", path),
    }
}
