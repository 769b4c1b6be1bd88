//! The fixed header that every stored file opens with, and the checksummed table that follows it.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::Path;

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::error::{Doing, Error, Result};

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
    pub version: u32,
}

impl Format {
    pub fn write(&self, file: &File, path: &Path, id: [u8; 16], table: &[u8]) -> Result<()> {
        let header = Header {
            magic: self.magic,
            version: self.version.into(),
            table_len: u32::try_from(table.len())
                .ok()
                .filter(|len| *len <= MAX_TABLE)
                .ok_or_else(|| std::io::Error::other(format!("the {} is too large", self.name)))
                .on_file("write", path)?
                .into(),
            id,
            checksum: blake3::hash(table).into(),
        };
        file.write_all_at(&[header.as_bytes(), table].concat(), 0).on_file("write", path)
    }

    /// Returns the table once it is known to be whole, of this format, and about `id`.
    pub fn read(&self, file: &File, path: &Path, id: [u8; 16]) -> Result<Vec<u8>> {
        let mut header = Header::new_zeroed();
        read_at(file, path, header.as_mut_bytes(), 0)?;
        if header.magic != self.magic {
            return Err(Error::damaged(path, format!("it does not start like a {}", self.name)));
        }
        if header.version.get() != self.version {
            let (found, known) = (header.version.get(), self.version);
            return Err(Error::UnknownVersion { path: path.to_owned(), found, known });
        }
        if header.id != id {
            return Err(Error::damaged(path, format!("it holds another {}", self.name)));
        }
        if header.table_len.get() > MAX_TABLE {
            return Err(Error::damaged(path, "its table is too large"));
        }
        if u64::from(header.table_len.get()) > file.metadata().on_file("read", path)?.len() {
            return Err(Error::damaged(path, "it is cut short"));
        }
        let mut table = vec![0; header.table_len.get() as usize];
        read_at(file, path, &mut table, HEADER_LEN as u64)?;
        if blake3::hash(&table) != header.checksum {
            return Err(Error::damaged(path, "its table does not match its checksum"));
        }
        Ok(table)
    }
}

pub(crate) fn read_at(file: &File, path: &Path, bytes: &mut [u8], offset: u64) -> Result<()> {
    match file.read_exact_at(bytes, offset) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            Err(Error::damaged(path, "it is cut short"))
        }
        other => other.on_file("read", path),
    }
}
